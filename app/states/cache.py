"""The state cache: which state is in which slot, on the device or in host memory. It touches no tensor."""

import time
from collections import Counter, OrderedDict
from collections.abc import Iterable
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from rwkv7.states.state_ref import StateKey, StateRef

WRITE_DELAY = 2.0  # seconds. A quick conversation's states replace each other before any is written.
_WRITES_AT_ONCE = 2


class Direction(Enum):
    ON_DEVICE = auto()
    TO_HOST = auto()
    FROM_HOST = auto()


class StateCopy(NamedTuple):
    direction: Direction
    source: int
    target: int


class Tier:
    def __init__(self, slots: Iterable[int]) -> None:
        self.free = list(slots)[::-1]
        self.size = len(self.free)
        self.slots: OrderedDict[StateKey, int] = OrderedDict()  # the next to be evicted comes first
        self.replaced: dict[StateKey, None] = {}  # by a later durable state. These go before any other, with no copy.


class StateCache:
    """Evicts the least recently used state, but none that is due for a file before that is written.

    Methods that take `copies` append the copies that the caller has to make, in order.
    """

    def __init__(self, device_slots: Iterable[int], host_slots: int, has_files: bool) -> None:
        self.device, self.host = Tier(device_slots), Tier(range(host_slots))
        self.has_files = has_files
        self._groups: dict[str, set[StateKey]] = {}
        self._unwritten: dict[StateKey, float] = {}  # when each is due, earliest first
        self._writing: Counter[int] = Counter()  # host slots
        self._flushing = False

    def __contains__(self, state_ref: StateRef) -> bool:
        key = state_ref.key
        return key in self.device.slots or key in self.host.slots

    @property
    def all_written(self) -> bool:
        return not (self._unwritten or self._writing)

    def restore(self, state_ref: StateRef, slot: int, copies: list[StateCopy]) -> None:
        """Copy a cached state into a sequence's slot."""
        key = state_ref.key
        self._mark_used(key)
        if key in self.device.slots:
            copies.append(StateCopy(Direction.ON_DEVICE, self.device.slots[key], slot))
            if state_ref.durable:  # the turn that starts from it will most likely replace it
                self.device.slots.move_to_end(key, last=False)
        else:
            copies.append(StateCopy(Direction.FROM_HOST, self.host.slots[key], slot))

    def save(self, state_ref: StateRef, slot: int, copies: list[StateCopy]) -> bool:
        """Cache the state in a sequence's slot. False if there is no room until a file has been written."""
        key = state_ref.key
        if state_ref.durable:  # first, so that a state which this one replaces gives up its slot, at no copy
            for other in self._groups.get(state_ref.group, set()) - {key}:
                self._mark_replaced(other)
        if state_ref not in self:
            if not (self.device.free or self._evict_from_device(copies)):
                return False
            self._insert(self.device, key, self.device.free.pop())
            copies.append(StateCopy(Direction.ON_DEVICE, slot, self.device.slots[key]))
        self._mark_used(key)
        if state_ref.durable and self.has_files:
            self._unwritten.setdefault(key, time.monotonic() + WRITE_DELAY)
        return True

    def discard(self, key: StateKey) -> None:
        for tier in (self.device, self.host):
            if key in tier.slots:
                self._remove(tier, key)

    def forget(self, group: str) -> None:
        for key in list(self._groups.get(group, ())):
            self.discard(key)

    def take_host_slot(self) -> int | None:
        """Lend a host slot, evicting a state if need be. None if each has a write to wait for."""
        if not self.host.free:
            for key in chain(self.host.replaced, self.host.slots):
                if self.host.slots[key] not in self._writing and key not in self._unwritten:
                    self._remove(self.host, key)
                    break
            else:
                self.flush()
                return None
        return self.host.free.pop()

    def return_host_slot(self, slot: int, state_ref: StateRef | None) -> None:
        """Take back a lent slot, with the state that it holds, if any."""
        if state_ref is None or state_ref in self:
            self.host.free.append(slot)
        else:
            self._insert(self.host, state_ref.key, slot)

    def flush(self) -> None:
        """Write what waits for its file without further delay."""
        self._flushing = bool(self._unwritten)

    def seconds_to_next_write(self) -> float | None:
        """None if no write is waiting, or if one under way has to finish first."""
        if not self._unwritten or self._writing.total() >= _WRITES_AT_ONCE:
            return None
        return 0 if self._flushing else max(next(iter(self._unwritten.values())) - time.monotonic(), 0)

    def start_writes(self, copies: list[StateCopy]) -> list[tuple[StateRef, int]]:
        """Return the states to write now, with their host slots, each of which stays as it is until `finish_write`."""
        writes = []
        while self.seconds_to_next_write() == 0:
            key = next(iter(self._unwritten))
            if not self._copy_to_host(key, copies):
                # The host is full of unwritten states, so one of those has to go first.
                other = next((key for key in self._unwritten if key in self.host.slots), None)
                if other is None:
                    break
                key = other
            del self._unwritten[key]
            self._writing[self.host.slots[key]] += 1
            writes.append((StateRef(*key, durable=True), self.host.slots[key]))
        self._flushing &= bool(self._unwritten)
        return writes

    def finish_write(self, slot: int) -> None:
        self._writing -= Counter([slot])
        if slot not in self._writing and slot not in self.host.slots.values():  # it was dropped meanwhile
            self.host.free.append(slot)

    def _evict_from_device(self, copies: list[StateCopy]) -> bool:
        key = next(iter(self.device.replaced or self.device.slots))
        if key not in self.device.replaced and not self._copy_to_host(key, copies) and key in self._unwritten:
            return False
        self._remove(self.device, key)
        return True

    def _copy_to_host(self, key: StateKey, copies: list[StateCopy]) -> bool:
        if key not in self.host.slots:
            slot = self.take_host_slot()
            if slot is None:
                return False
            self._insert(self.host, key, slot)
            copies.append(StateCopy(Direction.TO_HOST, self.device.slots[key], slot))
        return True

    def _mark_used(self, key: StateKey) -> None:
        for tier in (self.device, self.host):
            if key in tier.slots:
                tier.slots.move_to_end(key)
                tier.replaced.pop(key, None)

    def _mark_replaced(self, key: StateKey) -> None:
        for tier in (self.device, self.host):
            if key in tier.slots:
                tier.replaced[key] = None
        self._unwritten.pop(key, None)

    def _insert(self, tier: Tier, key: StateKey, slot: int) -> None:
        tier.slots[key] = slot
        self._groups.setdefault(key[1], set()).add(key)

    def _remove(self, tier: Tier, key: StateKey) -> None:
        slot = tier.slots.pop(key)
        tier.replaced.pop(key, None)
        if tier is self.device or slot not in self._writing:
            tier.free.append(slot)
        if key not in self.device.slots and key not in self.host.slots:
            self._unwritten.pop(key, None)
            self._groups[key[1]].remove(key)
            if not self._groups[key[1]]:
                del self._groups[key[1]]

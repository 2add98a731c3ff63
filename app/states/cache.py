"""Which cached state lies where: in a slot on the device, a slot in host memory, or both. It only keeps the books."""

import time
from collections import Counter, OrderedDict
from collections.abc import Iterable
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from rwkv7.states.snapshot import Snapshot, StateKey

WRITE_DELAY = 2.0  # seconds. A quick conversation's states replace each other before any is written.
_WRITES_AT_ONCE = 2


class Route(Enum):
    ON_DEVICE = auto()
    TO_HOST = auto()
    FROM_HOST = auto()


class Move(NamedTuple):
    route: Route
    source: int
    target: int


class Tier:
    def __init__(self, slots: Iterable[int]) -> None:
        self.free = list(slots)[::-1]
        self.size = len(self.free)
        self.slots: OrderedDict[StateKey, int] = OrderedDict()  # the next to be evicted comes first
        self.replaced: dict[StateKey, None] = {}  # by a later durable state. These go before any other, with no copy.


class StateCache:
    """The state that was used longest ago gives up its slot. One that is due for a file first waits for that.

    Methods that take `moves` add the copies that make their bookkeeping true.
    """

    def __init__(self, device_slots: Iterable[int], host_slots: int, has_files: bool) -> None:
        self.device, self.host = Tier(device_slots), Tier(range(host_slots))
        self.has_files = has_files
        self._groups: dict[str, set[StateKey]] = {}
        self._unwritten: dict[StateKey, float] = {}  # when each is due, earliest first
        self._writing: Counter[int] = Counter()  # host slots
        self._hurried = False

    def __contains__(self, snapshot: Snapshot) -> bool:
        return snapshot.key in self.device.slots or snapshot.key in self.host.slots

    @property
    def all_written(self) -> bool:
        return not (self._unwritten or self._writing)

    def restore(self, snapshot: Snapshot, slot: int, moves: list[Move]) -> None:
        self._touch(key := snapshot.key)
        if key in self.device.slots:
            moves.append(Move(Route.ON_DEVICE, self.device.slots[key], slot))
            if snapshot.durable:  # the turn that starts from it will most likely replace it
                self.device.slots.move_to_end(key, last=False)
        else:
            moves.append(Move(Route.FROM_HOST, self.host.slots[key], slot))

    def save(self, snapshot: Snapshot, slot: int, moves: list[Move]) -> bool:
        """False if there is no room until a file has been written."""
        key = snapshot.key
        if snapshot.durable:  # first, so that a state which this one replaces gives up its slot, at no copy
            for other in self._groups.get(snapshot.group, set()) - {key}:
                self._retire(other)
        if snapshot not in self:
            if not (self.device.free or self._evict_from_device(moves)):
                return False
            self._enter(self.device, key, target := self.device.free.pop())
            moves.append(Move(Route.ON_DEVICE, slot, target))
        self._touch(key)
        if snapshot.durable and self.has_files:
            self._unwritten.setdefault(key, time.monotonic() + WRITE_DELAY)
        return True

    def discard(self, snapshot: Snapshot) -> None:
        self._drop(snapshot.key)

    def forget(self, group: str) -> None:
        for key in list(self._groups.get(group, ())):
            self._drop(key)

    def take_host_slot(self) -> int | None:
        """A slot for the caller to fill, and to hand back with `fill`."""
        if not self.host.free:
            for key in chain(self.host.replaced, self.host.slots):
                if self.host.slots[key] not in self._writing and key not in self._unwritten:
                    self._leave(self.host, key)
                    break
            else:
                self.hurry()
                return None
        return self.host.free.pop()

    def fill(self, slot: int, snapshot: Snapshot | None) -> None:
        if snapshot is None or snapshot in self:
            self.host.free.append(slot)
        else:
            self._enter(self.host, snapshot.key, slot)

    def hurry(self) -> None:
        """Write what waits for its file without further delay."""
        self._hurried = bool(self._unwritten)

    def seconds_to_next_write(self) -> float | None:
        """None if it takes an event to bring one about."""
        if not self._unwritten or self._writing.total() >= _WRITES_AT_ONCE:
            return None
        return 0 if self._hurried else max(next(iter(self._unwritten.values())) - time.monotonic(), 0)

    def start_writes(self, moves: list[Move]) -> list[tuple[Snapshot, int]]:
        """States to write now, with their host slots, each of which stays as it is until `finish_write`."""
        writes = []
        while self.seconds_to_next_write() == 0:
            key = next(iter(self._unwritten))
            if not self._copy_to_host(key, moves):
                # The host is full of unwritten states, so one of those has to go first.
                if (other := next((key for key in self._unwritten if key in self.host.slots), None)) is None:
                    break
                key = other
            del self._unwritten[key]
            self._writing[slot := self.host.slots[key]] += 1
            writes.append((Snapshot(*key, durable=True), slot))
        self._hurried &= bool(self._unwritten)
        return writes

    def finish_write(self, slot: int) -> None:
        self._writing -= Counter([slot])
        if slot not in self._writing and slot not in self.host.slots.values():  # it was dropped meanwhile
            self.host.free.append(slot)

    def _evict_from_device(self, moves: list[Move]) -> bool:
        key = next(iter(self.device.replaced or self.device.slots))
        if key not in self.device.replaced and not self._copy_to_host(key, moves) and key in self._unwritten:
            return False
        self._leave(self.device, key)
        return True

    def _copy_to_host(self, key: StateKey, moves: list[Move]) -> bool:
        if key not in self.host.slots:
            if (slot := self.take_host_slot()) is None:
                return False
            self._enter(self.host, key, slot)
            moves.append(Move(Route.TO_HOST, self.device.slots[key], slot))
        return True

    def _touch(self, key: StateKey) -> None:
        for tier in (self.device, self.host):
            if key in tier.slots:
                tier.slots.move_to_end(key)
                tier.replaced.pop(key, None)

    def _retire(self, key: StateKey) -> None:
        for tier in (self.device, self.host):
            if key in tier.slots:
                tier.replaced[key] = None
        self._unwritten.pop(key, None)

    def _enter(self, tier: Tier, key: StateKey, slot: int) -> None:
        tier.slots[key] = slot
        self._groups.setdefault(key[1], set()).add(key)

    def _drop(self, key: StateKey) -> None:
        for tier in (self.device, self.host):
            if key in tier.slots:
                self._leave(tier, key)

    def _leave(self, tier: Tier, key: StateKey) -> None:
        slot = tier.slots.pop(key)
        tier.replaced.pop(key, None)
        if tier is self.device or slot not in self._writing:
            tier.free.append(slot)
        if key not in self.device.slots and key not in self.host.slots:
            self._unwritten.pop(key, None)
            self._groups[key[1]].remove(key)
            if not self._groups[key[1]]:
                del self._groups[key[1]]

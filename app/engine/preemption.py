"""Preemption: a sequence gives up its slot for a while, and its state is parked in host memory."""

from collections.abc import Callable, Iterator
from itertools import chain

from rwkv7.engine.fair_queue import FairQueue
from rwkv7.engine.sequence import Sequence
from rwkv7.engine.step import Step
from rwkv7.states.cache import Direction, StateCache, StateCopy

_MAX_TIME_SLICED = 64  # parked to take turns, which bounds the copies that a long queue costs each second


class Parking:
    """Chooses whom to park. Past its own host slots, it borrows up to three quarters of the state cache's."""

    def __init__(self, cache: StateCache, queue: FairQueue, own_slots: int) -> None:
        self._cache, self._queue = cache, queue
        self._own_slots = list(range(cache.host.size, cache.host.size + own_slots))
        self._capacity = own_slots + cache.host.size * 3 // 4
        self.host_slots: dict[Sequence, int] = {}  # the longest parked first

    def claimants(self, is_ready: Callable[[Sequence], bool]) -> Iterator[Sequence]:
        """Yield each owner's next sequence, and then its longest parked one, which needs no further room."""
        yield from self._queue.next_of_each_owner(is_ready)
        owners = set()
        for sequence in self.host_slots:
            if sequence.owner not in owners and not self._queue.call_slots(sequence) and is_ready(sequence):
                owners.add(sequence.owner)
                yield sequence

    def park_for(self, claimant: Sequence, step: Step, now: float) -> Sequence | None:
        """Park a sequence that owes the claimant its slot, and return it. None if there is none, or no room."""
        limit, time_slice_limit = self._limits(claimant)
        if len(self.host_slots) >= limit:
            return None
        victims = self._queue.over_share(claimant)
        if len(self.host_slots) < time_slice_limit:
            victims = chain(victims, self._queue.out_of_time(claimant, now))
        victim = next((s for s in victims if _has_work_left(s) and s.id not in step.admitted), None)
        if victim is None:
            return None
        slot = self._own_slots.pop() if self._own_slots else self._cache.take_host_slot()
        if slot is None:
            return None
        self.host_slots[victim] = slot
        step.parked.append(victim)
        step.copies_before.append(StateCopy(Direction.TO_HOST, victim.slot, slot))
        return victim

    def resume(self, sequence: Sequence, step: Step) -> None:
        """Copy a parked state into its sequence's new slot."""
        step.copies_before.append(StateCopy(Direction.FROM_HOST, self.host_slots[sequence], sequence.slot))
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        if sequence not in self.host_slots:
            return
        slot = self.host_slots.pop(sequence)
        if slot < self._cache.host.size:
            self._cache.return_host_slot(slot, None)
        else:
            self._own_slots.append(slot)

    def _limits(self, claimant: Sequence) -> tuple[int, int]:
        """Return how many may be parked for a claimant, and how many for its time slice.

        The less it has, the more of the room it may use, so that some is left for a newcomer.
        """
        if claimant in self.host_slots:
            return self._capacity, self._capacity
        if not self._queue.owner_slots(claimant):
            return self._capacity - 1, self._capacity  # to swap a parked state for a running one takes a spare slot
        if not self._queue.call_slots(claimant):
            return self._capacity * 3 // 4, _MAX_TIME_SLICED
        return self._capacity // 2, 0


def _has_work_left(sequence: Sequence) -> bool:
    """False for one that is about to end anyway, or that only waits for room to save its state."""
    return sequence.prefill_left > 0 or 0 < sequence.scheduled < sequence.sampling.max_tokens

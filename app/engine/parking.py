"""Host memory for the states of sequences that have given up their slot for a while."""

from rwkv7.engine.sequence import Job
from rwkv7.states.cache import Move, Route, StateCache

RESERVED_SLOTS = 8  # of host memory, after those of the state cache, so that no cache budget rules out parking


class Parking:
    """Keeps the books of parked states. Past its own host slots it borrows up to three quarters of the state cache's.

    Methods that take `moves` add the copies that make their bookkeeping true.
    """

    def __init__(self, cache: StateCache) -> None:
        self._cache = cache
        self._reserved = list(range(cache.host.size, cache.host.size + RESERVED_SLOTS))
        self.capacity = RESERVED_SLOTS + cache.host.size * 3 // 4
        self.parked: dict[Job, int] = {}  # each one's host slot, the longest parked first

    def park(self, job: Job, moves: list[Move]) -> bool:
        """Copy the state out of the sequence's slot. False if the cache has no slot to lend just now."""
        slot = self._reserved.pop() if self._reserved else self._cache.take_host_slot()
        if slot is None:
            return False
        self.parked[job] = slot
        moves.append(Move(Route.TO_HOST, job.slot, slot))
        return True

    def resume(self, job: Job, moves: list[Move]) -> None:
        """Copy the state into the sequence's new slot."""
        moves.append(Move(Route.FROM_HOST, self.parked[job], job.slot))
        self.discard(job)

    def discard(self, job: Job) -> None:
        slot = self.parked.pop(job)
        if slot < self._cache.host.size:
            self._cache.fill(slot, None)
        else:
            self._reserved.append(slot)

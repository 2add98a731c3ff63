"""Whose turn it is: slots are shared evenly between owners, and then between the calls of each owner."""

import heapq
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from rwkv7.engine.sequence import Job

# A call without a slot takes one from an equal after waiting this long, if that has had its slot for as long.
TIME_SLICE = 0.5  # seconds

Key = TypeVar("Key", bound=Hashable)
_Calls = dict[Hashable, OrderedDict[int, Job]]  # each call's sequences, by id


class FairQueue:
    """The sequences that wait for a slot, and those that hold one, by owner and call."""

    def __init__(self) -> None:
        self._waiting: defaultdict[str, _Calls] = defaultdict(dict)
        self._holding: defaultdict[str, _Calls] = defaultdict(dict)
        self._owner_slots: dict[str, int] = {}
        self._call_slots: dict[Hashable, int] = {}

    def enqueue(self, job: Job, *, first: bool = False) -> None:
        """Add a waiting sequence: the last of its call, or the `first`."""
        _add(self._waiting, job)
        self._waiting[job.owner][job.call].move_to_end(job.id, last=not first)

    def dequeue(self, job: Job) -> None:
        _remove(self._waiting, job)

    def hold(self, job: Job) -> None:
        """Count a slot towards the sequence's owner and call."""
        _add(self._holding, job)
        self._count(job, 1)

    def release(self, job: Job) -> None:
        _remove(self._holding, job)
        self._count(job, -1)

    def owner_slots(self, job: Job) -> int:
        return self._owner_slots.get(job.owner, 0)

    def call_slots(self, job: Job) -> int:
        return self._call_slots.get(job.call, 0)

    def in_turn(self) -> Iterator[Job]:
        """Yield the waiting sequences, the most deserving first.

        The order follows the calls of `hold` that are made meanwhile. Enqueue and dequeue only afterwards.
        """
        owners = ((owner, self._in_turn_within(calls)) for owner, calls in self._waiting.items())
        return _fewest_slots_first(owners, self._owner_slots)

    def over_share(self, claimant: Job) -> Iterator[Job]:
        """Yield the sequences of an owner, or else of a fellow call, that has two slots more than the claimant's."""
        owner = max(self._owner_slots, key=self._owner_slots.__getitem__)
        if self._owner_slots[owner] >= self.owner_slots(claimant) + 2:
            yield from reversed(max(self._holding[owner].values(), key=len).values())
        elif self.owner_slots(claimant):
            largest = max(self._holding[claimant.owner].values(), key=len)
            if len(largest) >= self.call_slots(claimant) + 2:
                yield from reversed(largest.values())

    def out_of_time(self, claimant: Job, now: float) -> Iterator[Job]:
        """Yield the sequences that owe a turn to the claimant, if its call has waited a time slice without any slot."""
        if self.call_slots(claimant) or now - claimant.since < TIME_SLICE:
            return
        owners = [claimant.owner] if self.owner_slots(claimant) else self._holding
        holders = [job for owner in owners for call in self._holding[owner].values() for job in call.values()]
        yield from sorted((job for job in holders if now - job.since >= TIME_SLICE), key=lambda job: job.since)

    def _in_turn_within(self, calls: _Calls) -> Iterator[Job]:
        return _fewest_slots_first(((call, iter(jobs.values())) for call, jobs in calls.items()), self._call_slots)

    def _count(self, job: Job, change: int) -> None:
        _change(self._owner_slots, job.owner, change)
        _change(self._call_slots, job.call, change)


def _fewest_slots_first(queues: Iterable[tuple[Key, Iterator[Job]]], slots: Mapping[Key, int]) -> Iterator[Job]:
    """Merge queues, always drawing from the one whose key has the fewest slots. Ties go to the earlier."""
    heap = []
    for order, (key, queue) in enumerate(queues):
        # Nothing can come before a queue without slots, so a long line is not looked at to its end.
        if key not in slots:
            for job in queue:
                yield job
                if key in slots:
                    break
        heap.append((slots.get(key, 0), order, key, queue))
    heapq.heapify(heap)
    while heap:
        _, order, key, queue = heapq.heappop(heap)
        following = next(queue, None)
        if following:
            yield following
            heapq.heappush(heap, (slots.get(key, 0), order, key, queue))


def _add(owners: defaultdict[str, _Calls], job: Job) -> None:
    owners[job.owner].setdefault(job.call, OrderedDict())[job.id] = job


def _remove(owners: defaultdict[str, _Calls], job: Job) -> None:
    calls = owners[job.owner]
    del calls[job.call][job.id]
    if not calls[job.call]:
        del calls[job.call]
    if not calls:
        del owners[job.owner]


def _change(counts: dict[Key, int], key: Key, change: int) -> None:
    counts[key] = counts.get(key, 0) + change
    if not counts[key]:
        del counts[key]

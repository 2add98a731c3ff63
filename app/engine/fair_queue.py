"""Fair sharing: slots are shared evenly between owners, and then between the calls of each owner."""

import heapq
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain, islice, takewhile

from rwkv7.engine.sequence import Sequence

# A call without a slot takes one from an equal after waiting this long, if that has had its slot for as long.
TIME_SLICE = 0.5  # seconds

_ById = dict[int, Sequence]


class FairQueue:
    """The waiting and the running sequences, by owner and call. Between equals, the longest without a slot is first."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[str, OrderedDict[Hashable, OrderedDict[int, Sequence]]] = OrderedDict()
        self._running: defaultdict[str, _ById] = defaultdict(dict)  # the longest running first
        self._running_calls: defaultdict[str, dict[Hashable, _ById]] = defaultdict(dict)
        self._largest_owner: str | None = None  # found when it is needed

    def enqueue(self, sequence: Sequence, *, first: bool = False) -> None:
        """Add a waiting sequence, as the last of its call or as the `first`."""
        call = self._waiting.setdefault(sequence.owner, OrderedDict()).setdefault(sequence.call, OrderedDict())
        call[sequence.id] = sequence
        if first:
            call.move_to_end(sequence.id, last=False)

    def dequeue(self, sequence: Sequence) -> None:
        calls = self._waiting[sequence.owner]
        del calls[sequence.call][sequence.id]
        if not calls[sequence.call]:
            del calls[sequence.call]
        if not calls:
            del self._waiting[sequence.owner]

    def add_running(self, sequence: Sequence) -> None:
        self._running[sequence.owner][sequence.id] = sequence
        self._running_calls[sequence.owner].setdefault(sequence.call, {})[sequence.id] = sequence
        self._largest_owner = None

    def remove_running(self, sequence: Sequence) -> None:
        """Take a slot off a sequence's owner and call, and put both behind their equals: they have had their turn."""
        owner, call = sequence.owner, sequence.call
        calls = self._running_calls[owner]
        del self._running[owner][sequence.id], calls[call][sequence.id]
        if not calls[call]:
            del calls[call]
        if not calls:
            del self._running[owner], self._running_calls[owner]
        self._largest_owner = None
        if owner in self._waiting:
            self._waiting.move_to_end(owner)
            if call in self._waiting[owner]:
                self._waiting[owner].move_to_end(call)

    def owner_slots(self, sequence: Sequence) -> int:
        return len(self._running.get(sequence.owner, ()))

    def call_slots(self, sequence: Sequence) -> int:
        return len(self._running_calls.get(sequence.owner, {}).get(sequence.call, ()))

    def in_fair_order(self) -> Iterator[Sequence]:
        """Yield the waiting sequences. The order follows `add_running` meanwhile; all other changes have to wait."""
        owners = (
            _fewest_slots_first((iter(call.values()) for call in calls.values()), self.call_slots)
            for calls in self._waiting.values()
        )
        return _fewest_slots_first(owners, self.owner_slots)

    def next_of_each_owner(self, is_ready: Callable[[Sequence], bool]) -> list[Sequence]:
        """Return each owner's first ready sequence, fewest slots first. Only the head of each call is looked at."""
        found: list[Sequence] = []
        for calls in self._waiting.values():
            heads = _fewest_slots_first((islice(call.values(), 1) for call in calls.values()), self.call_slots)
            found += islice(filter(is_ready, heads), 1)
        return sorted(found, key=self.owner_slots)

    def over_share(self, claimant: Sequence) -> Iterator[Sequence]:
        """Yield the sequences of an owner, or else of a fellow call, that has two slots more than the claimant's."""
        if self._largest_owner is None:
            self._largest_owner = max(self._running, key=lambda owner: len(self._running[owner]))
        if len(self._running[self._largest_owner]) >= self.owner_slots(claimant) + 2:
            yield from reversed(max(self._running_calls[self._largest_owner].values(), key=len).values())
        elif self.owner_slots(claimant):
            largest_call = max(self._running_calls[claimant.owner].values(), key=len)
            if len(largest_call) >= self.call_slots(claimant) + 2:
                yield from reversed(largest_call.values())

    def out_of_time(self, claimant: Sequence, now: float) -> Iterator[Sequence]:
        """Yield the sequences that owe a turn to the claimant, if its call has waited a time slice without any slot."""
        if self.call_slots(claimant) or now - claimant.since < TIME_SLICE:
            return iter(())
        # An owner without a slot takes turns with the other owners. They are in order too, if each has one slot.
        owners = [self._running[claimant.owner]] if self.owner_slots(claimant) else self._running.values()
        running = chain.from_iterable(sequences.values() for sequences in owners)
        return takewhile(lambda sequence: now - sequence.since >= TIME_SLICE, running)


def _fewest_slots_first(queues: Iterable[Iterator[Sequence]], slots: Callable[[Sequence], int]) -> Iterator[Sequence]:
    """Merge queues, always drawing from the one with the fewest slots. Ties go to the earlier."""
    served = []
    for queue in queues:
        for sequence in queue:
            if slots(sequence):
                served.append(chain([sequence], queue))
                break
            yield sequence  # nothing comes before a queue without slots, so a long line is not looked at to its end
    yield from heapq.merge(*served, key=slots)

"""Which cached state lies in which slot. A state is named by the exact tokens that it has read."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple


class Prefix(NamedTuple):
    length: int
    digest: bytes


def name_prefixes(tokens: "array[int]", lengths: Iterable[int]) -> list[Prefix]:
    """Shortest first, in one pass over the tokens."""
    digest, hashed, found = hashlib.sha256(), 0, []
    for length in sorted(set(lengths)):
        digest.update(tokens[hashed:length])
        found.append(Prefix(length, digest.digest()))
        hashed = length
    return found


class StateCache:
    """When it is full, the state that was used longest ago gives up its slot."""

    def __init__(self, slots: Iterable[int]) -> None:
        self._free = list(slots)[::-1]
        self._slots: OrderedDict[Prefix, int] = OrderedDict()

    def __contains__(self, prefix: Prefix) -> bool:
        return prefix in self._slots

    def use(self, prefix: Prefix) -> int:
        self._slots.move_to_end(prefix)
        return self._slots[prefix]

    def add(self, prefix: Prefix) -> int | None:
        """The slot to copy the state to, or None if it is cached already or the cache has no slots at all."""
        if prefix in self._slots:
            self.use(prefix)
        elif self._free or self._slots:
            slot = self._free.pop() if self._free else self._slots.popitem(last=False)[1]
            self._slots[prefix] = slot
            return slot
        return None

    def discard(self, prefix: Prefix) -> None:
        if prefix in self._slots:
            self._free.append(self._slots.pop(prefix))

"""The name of a cached state, and the room that a tier has for states."""

from typing import NamedTuple

StateKey = tuple[int, str, str]


class StateRef(NamedTuple):
    """A state that has read `position` tokens, named by the caller.

    Attributes:
        group: Lower-case hex. States that are erased together.
        name: Lower-case hex. A hash of the starting state and the exact tokens, so that a hit never changes the answer.
        durable: It also goes to a file, in the background. It replaces the group's earlier file, and makes the group's
            other states the first to be evicted.
    """

    position: int
    group: str
    name: str
    durable: bool = False

    @property
    def key(self) -> StateKey:
        return self[:3]


class TierUsage(NamedTuple):
    used: int  # bytes
    budget: int

"""Starting states that come with a request, where others are loaded with the model."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from numpy.typing import NDArray

from rwkv7.states.names import digest
from rwkv7.states.state_ref import StateRef

_GROUP = digest("initial states")
_RECENT_BYTES = 2**28


@dataclass(frozen=True, eq=False)
class InitialState:
    tensors: Mapping[str, NDArray[Any]]  # in float32, by their names in the state's layout; the others are zeros
    digest: str = ""  # names it in the caches; "" keeps it out of them
    position: int = 0  # the tokens that it has read, if it has rings. That is then its request's `offset`.

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def state_ref(self) -> StateRef:
        return StateRef(0, _GROUP, self.digest)


class RecentStates:
    """Keeps the initial states that were used last, and sees that one still in use is never held twice."""

    def __init__(self, budget: int = _RECENT_BYTES) -> None:
        self._room = budget
        self._recent: OrderedDict[str, InitialState] = OrderedDict()
        self._alive: WeakValueDictionary[str, InitialState] = WeakValueDictionary()
        self._lock = threading.Lock()

    def __contains__(self, digest: str) -> bool:
        """Whether a state is within the budget. Two instances that have had the same calls of `use` agree on that."""
        return digest in self._recent

    def find(self, digest: str) -> InitialState | None:
        return self._alive.get(digest)

    def use(self, state: InitialState) -> InitialState:
        """Note a use, and return the one copy of the state. That of a known digest need not have its tensors."""
        with self._lock:
            state = self._alive.setdefault(state.digest, state)
            if not self._recent.pop(state.digest, None):
                self._room -= state.nbytes
            while self._room < 0 and self._recent:
                self._room += self._recent.popitem(last=False)[1].nbytes
            self._recent[state.digest] = state
            return state

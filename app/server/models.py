"""The names that a request may give as its model or its state."""

import time
from collections.abc import Sequence

from rwkv7.engine.client import Engine
from rwkv7.errors import RequestError
from rwkv7.server.errors import UnknownModel

ALIASES = ("rwkv", "rwkv7")
_AI00_NO_STATE = "00000000-0000-0000-0000-000000000000"


class ModelNames:
    """The served model under each of its `names`, and the tuned states, which can be named as models too."""

    def __init__(self, names: Sequence[str], engine: Engine) -> None:
        self.name = names[0]
        self._served_names = list(dict.fromkeys(names))
        self._names = frozenset([*names, *ALIASES])
        self._engine = engine
        self._created = int(time.time())

    @property
    def listed(self) -> list[str]:
        return self._served_names + self._states

    @property
    def _states(self) -> list[str]:
        """The tuned states that can be named as models. The one named "" came merged into the checkpoint."""
        return [state for state in self._engine.states if state and state not in self._names]

    def describe(self, name: str) -> dict[str, object]:
        """Return OpenAI's `model` object."""
        self._check(name)
        fields = {"id": name, "object": "model", "created": self._created, "owned_by": "rwkv7"}
        return fields if name in self._names else fields | {"parent": self.name}

    def state_for(self, model: str | None, state: str | None, stand_ins: tuple[str, ...] = ()) -> str | None:
        """Return the tuned state that a request's `model` and `state` ask for, if any.

        An unknown model that begins with one of `stand_ins` is taken for the served one.
        """
        state = named_state(state)
        if not model or model in self._names:
            return state
        if model not in self._states and model.startswith(stand_ins):
            return state
        self._check(model)
        if state not in (None, model):
            raise RequestError("model and state name different states", "state")
        return model

    def _check(self, name: str) -> None:
        if name not in self._names and name not in self._states:
            known = " or ".join(map(repr, self.listed))
            raise UnknownModel(f"model {name!r:.100} is not served here; use {known}", "model")


def named_state(state: str | None) -> str | None:
    """Read a request's `state`. Ai00's clients send an id of zeros when they have chosen none."""
    return None if state == _AI00_NO_STATE else state

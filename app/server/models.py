"""The names that a request may give as its model or its state."""

import contextlib
import time
from collections.abc import Sequence

from rwkv7.errors import RequestError
from rwkv7.server.errors import UnknownModel
from rwkv7.service.service import Service
from rwkv7.sessions.errors import StoreError

ALIASES = ("rwkv", "rwkv7")
_AI00_NO_STATE = "00000000-0000-0000-0000-000000000000"


class ModelNames:
    """The served model under each of its `names`, and the tuned states, which can be named as models too.

    A method that takes an owner may ask the store for its uploads. In an event loop, use `thread_offload.run`.
    """

    def __init__(self, names: Sequence[str], service: Service) -> None:
        self.name = names[0]
        self._served_names = list(dict.fromkeys(names))
        self._names = frozenset([*names, *ALIASES])
        self._engine, self._uploads = service.engine, service.tuned_states
        self._created = int(time.time())

    def describe_all(self, owner: str) -> list[dict[str, object]]:
        return [self._describe(name) for name in self._listed(owner)]

    def describe(self, owner: str, name: str) -> dict[str, object]:
        """Return OpenAI's `model` object."""
        self._check(owner, name)
        return self._describe(name)

    def state_for(
        self, owner: str, model: str | None, state: str | None, stand_ins: tuple[str, ...] = ()
    ) -> str | None:
        """Return the tuned state that a request's `model` and `state` ask for, if any.

        A model that begins with one of `stand_ins` is taken for the served one, unless a state of that name was loaded
        with it. So the clients that send such names do not depend on the store.
        """
        state = named_state(state)
        if not model or model in self._names:
            return state
        if model.startswith(stand_ins) and model not in self._engine.states:
            return state
        self._check(owner, model)
        if state not in (None, model):
            raise RequestError("model and state name different states", "state")
        return model

    def _describe(self, name: str) -> dict[str, object]:
        info = self._engine.info
        fields = {"id": name, "object": "model", "created": self._created, "owned_by": "rwkv7"}
        fields |= {"checkpoint": info.origin, "precision": info.precision, "device": info.device}
        if limit := info.shape.context_length:  # under vLLM's name, and OpenRouter's
            fields |= {"max_model_len": limit, "context_length": limit}
        return fields if name in self._names else fields | {"parent": self.name}

    def _listed(self, owner: str) -> list[str]:
        states = list(self._engine.states)  # the one named "" came merged into the checkpoint
        with contextlib.suppress(StoreError):  # clients need the list even to use the plain model
            states += [record.name for record in self._uploads.records(owner)]
        return self._served_names + [name for name in dict.fromkeys(states) if name and name not in self._names]

    def _check(self, owner: str, name: str) -> None:
        is_loaded = name in self._names or (name and name in self._engine.states)
        if not (is_loaded or self._uploads.find(owner, name)):
            known = " or ".join(map(repr, self._listed(owner)))
            raise UnknownModel(f"model {name!r:.100} is not served here; use {known}", "model")


def named_state(state: str | None) -> str | None:
    """Read a request's `state`. Ai00's clients send an id of zeros when they have chosen none."""
    return None if state == _AI00_NO_STATE else state

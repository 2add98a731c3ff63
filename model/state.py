"""The recurrent states of all sequences, one slot each."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from rwkv7.kernels.wkv.rounding import LARGEST
from rwkv7.model.deferred_updates import DeferredUpdates
from rwkv7.model.transfer import to_device
from rwkv7.weights.shape import ModelShape

if TYPE_CHECKING:
    from rwkv7.model.backends.base import Backend


class StateTensor(NamedTuple):
    """One named part of a state. A pool holds it as (*outer, slots, *inner), so a layer's slots lie together."""

    name: str
    outer: tuple[int, ...]
    inner: tuple[int, ...]
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outer + self.inner

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class StateLayout(NamedTuple):
    """The tensors that make up one sequence's state."""

    tensors: tuple[StateTensor, ...]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class StatePool:
    """The states on the device. A slot holds nothing meaningful until it is cleared or copied to.

    Part of a state may wait in the log of `deferred`, so read it through `views` or `copy`, which complete it.
    """

    def __init__(self, shape: ModelShape, backend: Backend, slots: int, logged: int | None = None) -> None:
        """The first `logged` slots get a log. By default all do, if the backend would use one."""
        self.layout, self.device, self.slots = backend.state_layout(shape), backend.device, slots
        self.tensors = {
            name: torch.empty(*outer, slots, *inner, dtype=dtype, device=self.device)
            for name, outer, inner, dtype in self.layout.tensors
        }
        self.sampled = torch.zeros(slots, dtype=torch.int32, device=self.device)  # each slot's token, not read yet
        self.deferred = DeferredUpdates(self.tensors["wkv"], backend.logged_slots(slots) if logged is None else logged)
        self._backend = backend
        self._flat = [self.tensors[each.name].view(math.prod(each.outer), slots, -1) for each in self.layout.tensors]

    def clear(self, slots: Sequence[int]) -> None:
        self.deferred.drop(slots)
        index = to_device(slots, torch.int64, self.device)
        for tensor in self._flat:
            tensor.index_fill_(1, index, 0)

    def views(self, slot: int) -> dict[str, torch.Tensor]:
        """Return one slot's tensors by name, in the layout's order."""
        self.deferred.merge([slot])
        return {each.name: self.tensors[each.name].select(len(each.outer), slot) for each in self.layout.tensors}

    def start_from(self, slot: int, tensors: Mapping[str, torch.Tensor]) -> None:
        """Give a slot these tensors, and zeros for the others."""
        self.clear([slot])
        views = self.views(slot)
        for name, tensor in tensors.items():
            views[name].copy_(tensor.clamp(-LARGEST, LARGEST))

    def copy(self, sources: Mapping[int, int]) -> None:
        """Give each slot the state of its source, which is not among them."""
        self.deferred.merge(list(set(sources.values())))
        self.deferred.drop(list(sources))
        pairs = to_device([(source, target) for target, source in sources.items()], torch.int64, self.device)
        for tensor in self._flat:
            self._backend.copy_slots(tensor, pairs)

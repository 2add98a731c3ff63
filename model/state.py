"""The states of all sequences, one slot each."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from rwkv7.kernels.sequence_feed import Feed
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
    is_ring: bool = False  # its last axis but one gets an entry for each token, until that is full and wraps around

    def after(self, tokens: int) -> StateTensor:
        """Return the part that is in use after so many tokens."""
        if not self.is_ring:
            return self
        *heads, capacity, size = self.inner
        return self._replace(inner=(*heads, min(tokens, capacity), size))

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

    @property
    def rings(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.tensors if tensor.is_ring)

    def after(self, tokens: int) -> StateLayout:
        return StateLayout(tuple(tensor.after(tokens) for tensor in self.tensors))

    def ring_length(self, state: Mapping[str, Any]) -> int:
        """Return how many entries the rings among these tensors or arrays have."""
        return next((state[name].shape[-2] for name in self.rings if name in state), 0)


class StatePool:
    """The states on the device. A slot holds nothing meaningful until it is cleared or copied to.

    A ring may take hundreds of megabytes, so only its entries in use are ever read or written. `lengths` has each
    slot's number of them. It also counts wrong guesses, and may pass the capacity.

    Part of a state may wait in the log of `deferred`, so read it through `views` or `copy`, which complete it.

    The `extra` tensors, (slots, …), go wherever their slot goes in memory, but are in no stored state. So they can
    only hold what a sequence can do without, such as a drafter's history.
    """

    def __init__(
        self,
        shape: ModelShape,
        backend: Backend,
        slots: int,
        logged: int | None = None,
        extra: StateLayout | None = None,
    ) -> None:
        """The first `logged` slots get a log. By default all do, if the backend would use one."""
        self.layout, self.device, self.slots = backend.state_layout(shape), backend.device, slots
        self.tensors = {
            name: torch.empty(*outer, slots, *inner, dtype=dtype, device=self.device)
            for name, outer, inner, dtype, _ in self.layout.tensors
        }
        self.sampled = torch.zeros(slots, dtype=torch.int32, device=self.device)  # each slot's token, not read yet
        self.deferred = DeferredUpdates(self.tensors["wkv"], backend.logged_slots(slots) if logged is None else logged)
        self.lengths = [0] * slots
        self._backend, self._rings = backend, self.layout.rings
        recurrent = [each for each in self.layout.tensors if not each.is_ring]
        self._flat = [self.tensors[each.name].view(math.prod(each.outer), slots, -1) for each in recurrent]
        self.extra = {
            each.name: torch.zeros(slots, *each.shape, dtype=each.dtype, device=self.device)
            for each in (extra.tensors if extra else ())
        }
        self._flat += [tensor.view(1, slots, -1) for tensor in self.extra.values()]

    def lengthen(self, feeds: Sequence[Feed]) -> None:
        """Note the entries that these feeds add to the rings."""
        if self._rings:
            for feed in feeds:
                self.lengths[feed.slot] = feed.position + len(feed.tokens)

    def clear(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.lengths[slot] = 0
        self.deferred.drop(slots)
        index = to_device(slots, torch.int64, self.device)
        for tensor in self._flat:
            tensor.index_fill_(1, index, 0)

    def views(self, slot: int) -> dict[str, torch.Tensor]:
        """Return what is in use of one slot's tensors, by name and in the layout's order."""
        self.deferred.merge([slot])
        views = {each.name: self.tensors[each.name].select(len(each.outer), slot) for each in self.layout.tensors}
        return views | {name: views[name][..., : self.lengths[slot], :] for name in self._rings}

    def start_from(self, slot: int, tensors: Mapping[str, torch.Tensor]) -> None:
        """Give a slot these tensors, and zeros for the others."""
        self.clear([slot])
        self.lengths[slot] = self.layout.ring_length(tensors)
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
        if self._rings:
            for target, source in sources.items():
                self._copy_rings(source, target)

    def _copy_rings(self, source: int, target: int) -> None:
        self.lengths[target] = self.lengths[source]
        sources, targets = self.views(source), self.views(target)
        for name in self._rings:
            targets[name].copy_(sources[name])

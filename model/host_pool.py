"""States parked in host memory. On a GPU it is pinned, and copies to it run beside the model."""

from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rwkv7.kernels.wkv.rounding import LARGEST
from rwkv7.model.state import StatePool

_SLAB = 2**28
_MOST_STAGES = 4  # copies to the host that can be under way before the model waits for one


def staging_slots(state_bytes: int) -> int:
    """Return how many states a GPU has room for on their way: one from the host, and the rest to it."""
    return 1 + min(max(_SLAB // state_bytes, 1), _MOST_STAGES)


class HostPool:
    """`park` and `fetch` only queue work. `read` and `write` wait for it, and may be called from any thread."""

    def __init__(self, pool: StatePool, slots: int) -> None:
        self._pool, device = pool, pool.device
        self._on_gpu = device.type == "cuda"
        self.state_bytes = size = pool.layout.nbytes
        self._slots: list[torch.Tensor] = []
        while len(self._slots) < slots:
            count = slots - len(self._slots)
            if self._on_gpu:  # torch rounds pinned memory up to a power of two, so ask for just under one
                slab = min(2 ** ((count * size).bit_length() - 1), _SLAB)
                count = max(slab // size, 1)
            self._slots += torch.empty(count, size, dtype=torch.uint8, pin_memory=self._on_gpu).unbind()
        self._lengths = [0] * len(self._slots)  # as in the pool. A state takes only the start of its slot.
        self._extra = _HostExtra(pool, len(self._slots))
        self._settled: dict[int, torch.cuda.Event] = {}  # after each slot's last copy
        if self._on_gpu:
            self._stream = torch.cuda.Stream()
            self._arrival, *stages = torch.empty(staging_slots(size), size, dtype=torch.uint8, device=device)
            self._stages = cycle([(stage, torch.cuda.Event()) for stage in stages])

    def park(self, source: int, slot: int) -> None:
        """Copy from a slot of the device, which is free again at once."""
        self._extra.park(source, slot)
        self._lengths[slot] = self._pool.lengths[source]
        memory = self._used(slot)
        if not self._on_gpu:
            _copy(self._pool.views(source).values(), self._views(memory, slot))
            return
        stage, emptied = next(self._stages)
        emptied.wait()
        stage = stage[: len(memory)]
        _copy(self._pool.views(source).values(), self._views(stage, slot))
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            memory.copy_(stage, non_blocking=True)
            emptied.record()
            self._settled[slot] = self._stream.record_event()

    def fetch(self, slot: int, target: int) -> None:
        """Copy to a slot of the device."""
        self._extra.fetch(slot, target)
        self._pool.lengths[target] = self._lengths[slot]
        memory = self._used(slot)
        if self._on_gpu:
            if settled := self._settled.get(slot):
                settled.wait()
            memory = self._arrival[: len(memory)].copy_(memory, non_blocking=True)
            self._settled[slot] = torch.cuda.current_stream().record_event()
        _copy(self._views(memory, slot), self._pool.views(target).values())

    def read(self, slot: int) -> list[NDArray[Any]]:
        """Return views of a state's tensors, in the layout's order."""
        if settled := self._settled.get(slot):
            settled.synchronize()
        return [part.numpy() for part in self._views(self._used(slot), slot)]

    def write(self, slot: int, state: Mapping[str, NDArray[Any]]) -> None:
        layout = self._pool.layout
        self._extra.parked.discard(slot)
        self._lengths[slot] = layout.ring_length(state)
        arrays = [state[tensor.name] for tensor in layout.tensors]
        for target, array in zip(self.read(slot), arrays, strict=True):
            target[...] = np.clip(array, -LARGEST, LARGEST) if array.itemsize > target.itemsize else array

    def _used(self, slot: int) -> torch.Tensor:
        return self._slots[slot][: self._pool.layout.after(self._lengths[slot]).nbytes]

    def _views(self, memory: torch.Tensor, slot: int) -> list[torch.Tensor]:
        """Return the tensors in a slot's used bytes, or in a copy of them."""
        tensors = self._pool.layout.after(self._lengths[slot]).tensors
        pieces = memory.split([tensor.nbytes for tensor in tensors])
        return [piece.view(tensor.dtype).view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


class _HostExtra:
    """The pool's `extra` tensors. They are small, so their copies need no stream of their own."""

    def __init__(self, pool: StatePool, slots: int) -> None:
        self._pairs = [
            (tensor, torch.empty(slots, *tensor.shape[1:], dtype=tensor.dtype, pin_memory=tensor.is_cuda))
            for tensor in pool.extra.values()
        ]
        self.parked: set[int] = set()  # the other slots' states come from files, and get zeros

    def park(self, source: int, slot: int) -> None:
        self.parked.add(slot)
        for on_device, on_host in self._pairs:
            on_host[slot].copy_(on_device[source], non_blocking=True)

    def fetch(self, slot: int, target: int) -> None:
        for on_device, on_host in self._pairs:
            if slot in self.parked:
                on_device[target].copy_(on_host[slot], non_blocking=True)
            else:
                on_device[target].zero_()


def _copy(sources: Iterable[torch.Tensor], targets: Iterable[torch.Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)

"""States parked in host memory. On a GPU it is pinned, and copies to it run beside the model."""

from itertools import cycle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rwkv7.kernels.rounding import LARGEST
from rwkv7.model.state import StatePool

_SLAB = 2**28
_STAGES = 4  # copies to the host that can be under way before the model waits for one


class HostPool:
    """`park` and `fetch` only queue work. `read` and `write` wait for it, and may be called from any thread."""

    def __init__(self, pool: StatePool, budget: int) -> None:
        self._pool, device = pool, pool.wkv.device
        self._on_gpu = device.type == "cuda"
        self.state_bytes = size = pool.state_bytes
        self._slots: list[torch.Tensor] = []
        while not self._slots or budget >= size:
            # torch rounds pinned memory up to a power of two, so that is what is asked for.
            slab = min(1 << max(budget, 1).bit_length() - 1, _SLAB) if self._on_gpu else budget
            if slab < size and self._slots:
                break
            memory = torch.empty(max(slab // size, 1), size, dtype=torch.uint8, pin_memory=self._on_gpu)
            self._slots += memory.unbind()
            budget -= max(slab, size)
        self.slots = len(self._slots)
        self._settled: dict[int, torch.cuda.Event] = {}  # after each slot's last copy
        if self._on_gpu:
            self._stream = torch.cuda.Stream()
            self._arrival, *stages = torch.empty(1 + _STAGES, size, dtype=torch.uint8, device=device)
            self._stages = cycle([(stage, torch.cuda.Event()) for stage in stages])

    def park(self, source: int, slot: int) -> None:
        """Copy from a slot of the device, which is free again at once."""
        if not self._on_gpu:
            _copy(self._pool.parts(source), self._parts(self._slots[slot]))
            return
        stage, emptied = next(self._stages)
        emptied.wait()
        _copy(self._pool.parts(source), self._parts(stage))
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._slots[slot].copy_(stage, non_blocking=True)
            emptied.record()
            self._settled[slot] = self._stream.record_event()

    def fetch(self, slot: int, target: int) -> None:
        memory = self._slots[slot]
        if self._on_gpu:
            if settled := self._settled.get(slot):
                settled.wait()
            memory = self._arrival.copy_(memory, non_blocking=True)
            self._settled[slot] = torch.cuda.current_stream().record_event()
        _copy(self._parts(memory), self._pool.parts(target))

    def read(self, slot: int) -> list[NDArray[Any]]:
        """Views of the shifts and the WKV state."""
        if settled := self._settled.get(slot):
            settled.synchronize()
        return [part.numpy() for part in self._parts(self._slots[slot])]

    def write(self, slot: int, *arrays: NDArray[Any]) -> None:
        for target, array in zip(self.read(slot), arrays, strict=True):
            target[...] = np.clip(array, -LARGEST, LARGEST) if array.itemsize > target.itemsize else array

    def _parts(self, memory: torch.Tensor) -> list[torch.Tensor]:
        likes = self._pool.parts(0)
        pieces = memory.split([like.nbytes for like in likes])
        return [piece.view(like.dtype).view(like.shape) for piece, like in zip(pieces, likes, strict=True)]


def _copy(sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)

"""Keeping a GPU's weights apart from the temporaries that loading them makes.

torch would put each weight into some block that a temporary has freed, and could never hand back the rest of that
block: 0.9 GB at 7.2B.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

import torch

from rwkv7.model.reader import round_up

T = TypeVar("T")

_ALIGNMENT = 512  # bytes, as for an allocation of its own


class WeightArena:
    """A few large allocations for the weights of `count` layers, which may differ in size."""

    def __init__(self, device: torch.device, count: int) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device=device)
        self._layers_left, self._last_size = count, 0

    def adopt(self, layer: T) -> T:
        """Return a copy of nested tuples and dataclasses, with their tensors in the arena."""
        tensors: list[torch.Tensor] = []
        _map_tensors(layer, tensors.append)
        size = sum(map(_room, tensors))
        if size > len(self._free):
            # Once two layers have been alike, the rest are expected to be.
            layers = self._layers_left if size == self._last_size else 1
            self._free = _allocate_apart(layers * size, self._free.device)
        self._layers_left -= 1
        self._last_size = size
        copy: T = _map_tensors(layer, self._copy)
        return copy

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        place = self._free[: tensor.nbytes]
        self._free = self._free[_room(tensor) :]
        return place.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _allocate_apart(size: int, device: torch.device) -> torch.Tensor:
    """Allocate bytes that share no block with a temporary. torch keeps each stream's blocks to that stream."""
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext():
        return torch.empty(size, dtype=torch.uint8, device=device)


def _room(tensor: torch.Tensor) -> int:
    return round_up(tensor.nbytes, _ALIGNMENT)


def _map_tensors(value: Any, change: Callable[[torch.Tensor], object]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple):
        items = [_map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: _map_tensors(item, change) for name, item in vars(value).items()})
    return value

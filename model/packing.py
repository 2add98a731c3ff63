"""Keeping a GPU's weights apart from the temporaries that loading them makes.

torch would put each weight into some block that a temporary has freed, and could never hand back the rest of that
block: 0.9 GB at 7.2B.
"""

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

import torch

from rwkv7.model.workspace import round_up

T = TypeVar("T")

_ALIGNMENT = 512  # bytes, as for an allocation of its own


def load_packed(load: Callable[[int], T], count: int, device: torch.device) -> list[T]:
    """`load(0)`, `load(1)` …, with their tensors in one allocation. All must be as large as the first."""
    first = load(0)
    tensors: list[torch.Tensor] = []
    _map_tensors(first, tensors.append)
    size = sum(map(_room, tensors))
    torch.cuda.empty_cache()
    memory = torch.empty(count, size, dtype=torch.uint8, device=device)
    packed = [_moved(first, memory[0])]
    del first, tensors
    return packed + [_moved(load(index), memory[index]) for index in range(1, count)]


def _moved(value: T, memory: torch.Tensor) -> T:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal memory
        place, memory = memory[: tensor.nbytes], memory[_room(tensor) :]
        return place.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)

    moved: T = _map_tensors(value, move)
    return moved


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

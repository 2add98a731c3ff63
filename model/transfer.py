"""Small copies between host and device that never make the host wait for work already queued."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def to_device(values: Sequence[object] | NDArray[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=dtype, pin_memory=True)
    # Over 32,768 elements, as five masks are, torch's own copy waits for all its threads: milliseconds on a busy host.
    np.copyto(pinned.numpy(), tensor.numpy())
    return pinned.to(device, non_blocking=True)


class HostBuffer:
    """Pinned int32 memory that knows when the device is done with it."""

    def __init__(self, size: int, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._tensor = torch.empty(size, dtype=torch.int32, pin_memory=on_gpu)
        self._array = self._tensor.numpy()
        self._copied = torch.Event(device) if on_gpu else None

    def wait(self) -> NDArray[np.int32]:
        """Return the contents, once the last copy is over."""
        if self._copied:
            self._copied.synchronize()
        return self._array

    def upload(self, target: torch.Tensor) -> None:
        self._copy(self._tensor[: len(target)], target)

    def download(self, source: torch.Tensor) -> None:
        self._copy(source, self._tensor[: len(source)])

    def _copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)
        if self._copied:
            self._copied.record()


def double_buffer(size: int, device: torch.device) -> "cycle[HostBuffer]":
    """Alternate between a buffer for the step that runs, and one for the step that is being prepared."""
    return cycle([HostBuffer(size, device), HostBuffer(size, device)])

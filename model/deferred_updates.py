"""Keeping count of the WKV updates that large batches leave in a log (`kernels/wkv/deferred.py`)."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from rwkv7.kernels.batch import Capacity
from rwkv7.kernels.wkv.deferred import PERIOD, SLOT_ENTRIES, LayerLog
from rwkv7.kernels.wkv.log import VECTORS, allocate_log, merge_log
from rwkv7.model.transfer import to_device
from rwkv7.weights.shape import ModelShape

FEWEST_DECODES = 65  # with fewer, the WKV step is bound by latency and not by bytes


def log_bytes(shape: ModelShape) -> int:
    """Return the size of one slot's entries."""
    return (shape.layers * SLOT_ENTRIES + 1) * VECTORS * shape.width * torch.float16.itemsize


class DeferredUpdates:
    """The log of the first `slots` of a pool, which may be none. Only a pass that defers reads a matrix unmerged."""

    def __init__(self, state: torch.Tensor, slots: int) -> None:
        self._state, self._log = state, allocate_log(state, slots * SLOT_ENTRIES)
        merging = allocate_log(state[:1], slots)[0]
        self.layer_logs = [LayerLog(waiting, merging) for waiting in self._log]
        self._counts = np.zeros(state.shape[1], np.int32)  # of each slot's entries
        self._ends = np.zeros(slots, np.int32)  # the tokens read after the last of them
        if slots:  # merge nothing, so that no stream has to wait while the kernel is compiled and loaded
            merge_log(state, self._log, torch.zeros(1, 4, dtype=torch.int32, device=state.device))

    def defers(self, decodes: int) -> bool:
        """Return whether a pass with room for so many decodes uses the log."""
        return decodes >= FEWEST_DECODES and len(self._ends) > 0

    def prepare(self, capacity: Capacity, buffer: NDArray[np.int32]) -> None:
        """Merge what a batch needs complete, and fill in its `decode_logged`. `pack` has written it to `buffer`."""
        defers = self.defers(capacity.decodes)
        if not (defers or self._counts.any()):
            return
        slots, _, ends, logged, prefill_slots = (buffer[part] for part in capacity.layout()[1:6])
        ends = ends[ends >= 0]
        slots = slots[: len(ends)]
        self.merge(prefill_slots[prefill_slots >= 0])
        if not defers:
            self.merge(slots)
            return
        out_of_step = (self._ends[slots] + 1 - ends) % PERIOD != 0  # such a one could miss its merge, and overrun
        self.merge(slots[out_of_step])
        logged[: len(slots)] = counts = self._counts[slots]
        self._counts[slots] = np.where(ends % PERIOD, counts + 1, 0)
        self._ends[slots] = ends

    def merge(self, slots: Sequence[int] | NDArray[np.int32]) -> None:
        """Make these slots' matrices complete."""
        slots = np.asarray(slots, np.int32)
        pending = slots[self._counts[slots] > 0]
        if len(pending):
            merges = np.stack([pending, pending * SLOT_ENTRIES, self._counts[pending], self._ends[pending]], 1)
            merge_log(self._state, self._log, to_device(merges, torch.int32, self._state.device))
            self.drop(pending)

    def drop(self, slots: Sequence[int] | NDArray[np.int32]) -> None:
        """Forget the updates of slots that are given another state."""
        self._counts.put(slots, 0)

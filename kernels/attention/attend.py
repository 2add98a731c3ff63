"""Attention for a whole batch on a GPU. `common.py` has the formula."""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.attention.common import AttentionInputs, Ring
from rwkv7.kernels.attention.decode import attend_decodes, partials_size
from rwkv7.kernels.attention.int8_keys import Int8Keys
from rwkv7.kernels.attention.prefill import attend_prefills
from rwkv7.kernels.batch import Batch, Capacity
from rwkv7.kernels.gpu import Gpu


class AttentionScratch(NamedTuple):
    """What the kernels pass to each other. All layers can share one."""

    partials: torch.Tensor
    int8_keys: Int8Keys | None  # with these, prefills multiply queries and keys in eight bits

    @classmethod
    def allocate(
        cls, gpu: Gpu, capacity: Capacity, heads: int, key_heads: int, head_size: int, device: torch.device, int8: bool
    ) -> AttentionScratch:
        partials = torch.empty(partials_size(gpu, heads // key_heads, head_size), device=device)
        return cls(partials, Int8Keys.allocate(capacity.chunks, key_heads, head_size, device) if int8 else None)


def attend(
    gpu: Gpu,
    scratch: AttentionScratch,
    inputs: AttentionInputs,
    ring: Ring,
    batch: Batch,
    out: torch.Tensor,
    window: int,
    sinks: torch.Tensor | None = None,
) -> None:
    """Write each row's attention into out, and its key and value into the ring.

    The ring is in fp16, and so are the inputs of prefills. It and out, (rows, heads × head size), are contiguous. The
    window counts a query's own key, and is at most the ring's capacity. sinks: (heads,).
    """
    if len(batch.decode_ends):
        attend_decodes(gpu, scratch.partials, inputs, ring, batch, out, window, sinks)
    if len(batch.prefill_slots):
        attend_prefills(gpu, scratch.int8_keys, inputs, ring, batch, out, window, sinks)

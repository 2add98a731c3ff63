"""The recurrence as an autograd function, on the Triton kernels or on their twins."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from rwkv7.kernels.wkv_gradients import gradients, gradients_plain
from rwkv7.kernels.wkv_sweep import Trace, sweep, sweep_plain
from rwkv7.kernels.wkv_tiles import Chunks, Tokens

# Every layer asks for the same tables, and uploading them would make the host wait for the device.
_cut = lru_cache(maxsize=8)(Chunks.cut)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, fused: bool, chunks: Chunks, states: torch.Tensor, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        with _own_precision(states.device):
            y, last_states, trace = (sweep if fused else sweep_plain)(Tokens(*inputs), states, chunks, backward=False)
        ctx.fused, ctx.chunks = fused, chunks
        ctx.save_for_backward(*inputs, *trace)
        return y, last_states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor, d_last_states: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *inputs, states, removed, peaks = ctx.saved_tensors
        tokens, forward, dy = Tokens(*inputs), Trace(states, removed, peaks), dy.contiguous()
        run, differentiate = (sweep, gradients) if ctx.fused else (sweep_plain, gradients_plain)
        with _own_precision(dy.device):
            dv, d_states, backward = run(tokens._replace(v=dy), d_last_states.contiguous(), ctx.chunks, backward=True)
            return None, None, d_states, *differentiate(tokens, dy, dv, ctx.chunks, forward, backward)


def _own_precision(device: torch.device) -> AbstractContextManager[object]:
    """A caller's autocast would take the twins' products down to 16 bits."""
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def recur(
    tokens: Tokens, states: torch.Tensor, lengths: Sequence[int], *, fused: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`rwkv7.autograd.wkv7` without its checks. The `fused` kernels round inputs to fp16, but not outputs."""
    chunks = _cut(tuple(lengths), states.device)
    outputs: tuple[torch.Tensor, torch.Tensor] = _Recurrence.apply(
        fused, chunks, states.contiguous(), *(x.contiguous() for x in tokens)
    )
    return outputs

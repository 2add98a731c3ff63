"""The recurrence as an autograd function, on the Triton kernels or on their references."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from rwkv7.kernels.requirements import missing_requirement
from rwkv7.kernels.wkv.common import HEAD_SIZE
from rwkv7.kernels.wkv.training.gradients import gradients, gradients_reference
from rwkv7.kernels.wkv.training.recurrence import Trace, sweep, sweep_reference
from rwkv7.kernels.wkv.training.tiles import Chunks, RecurrenceInputs

log = logging.getLogger(__name__)

_CHECKED_LENGTHS, _CHECK_LIMIT = (70, 3), 0.02
# Every layer asks for the same tables, and uploading them would make the host wait for the device.
_cut = lru_cache(maxsize=8)(Chunks.cut)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, fused: bool, chunks: Chunks, states: torch.Tensor, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        y, last_states, trace = _forward(fused, RecurrenceInputs(*inputs), states, chunks)
        ctx.fused, ctx.chunks = fused, chunks
        ctx.save_for_backward(*inputs, *trace)
        return y, last_states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor, d_last_states: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *inputs, states, removed, peaks = ctx.saved_tensors
        trace = Trace(states, removed, peaks)
        return None, None, *_backward(ctx.fused, RecurrenceInputs(*inputs), ctx.chunks, trace, dy, d_last_states)


def _forward(
    fused: bool, tokens: RecurrenceInputs, states: torch.Tensor, chunks: Chunks
) -> tuple[torch.Tensor, torch.Tensor, Trace]:
    run = sweep if fused else sweep_reference
    with _own_precision(states.device):
        return run(tokens, states, chunks, backward=False)


def _backward(
    fused: bool, tokens: RecurrenceInputs, chunks: Chunks, forward: Trace, dy: torch.Tensor, d_last_states: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Return the gradients of the first states, and then of the tokens' inputs."""
    run, differentiate = (sweep, gradients) if fused else (sweep_reference, gradients_reference)
    dy = dy.contiguous()
    with _own_precision(dy.device):
        dv, d_states, backward = run(tokens._replace(v=dy), d_last_states.contiguous(), chunks, backward=True)
        return d_states, *differentiate(tokens, dy, dv, chunks, forward, backward)


def _own_precision(device: torch.device) -> AbstractContextManager[object]:
    """Switch off a caller's autocast, which would take the references' products down to 16 bits."""
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def recurrence(
    tokens: RecurrenceInputs, states: torch.Tensor, lengths: Sequence[int], *, fused: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`rwkv7.autograd.wkv7` without its checks. The `fused` kernels round inputs to fp16, but not outputs."""
    chunks = _cut(tuple(lengths), states.device)
    outputs: tuple[torch.Tensor, torch.Tensor] = _Recurrence.apply(
        fused, chunks, states.contiguous(), *(x.contiguous() for x in tokens)
    )
    return outputs


def kernels_work(tokens: RecurrenceInputs, states: torch.Tensor) -> bool:
    """Return whether the Triton kernels can take such inputs. The first call compares them with their references."""
    _, heads, size = tokens.r.shape
    if not states.is_cuda or size != HEAD_SIZE:
        return False
    return _passes_check(states.device, heads, tuple(x.dtype for x in (*tokens, states)))


@cache
def _passes_check(device: torch.device, heads: int, dtypes: tuple[torch.dtype, ...]) -> bool:
    missing = missing_requirement(device)
    fault = f"need {missing}" if missing else find_fault(device, heads, dtypes)
    if fault:
        log.warning("The slow PyTorch kernels will run, because the Triton kernels for training %s.", fault)
    return fault is None


def find_fault(device: torch.device, heads: int, dtypes: Sequence[torch.dtype]) -> str | None:
    """Compare the kernels' outputs and gradients with the reference's, for r, w, k, v, a, b and states of `dtypes`."""
    generator = torch.Generator().manual_seed(0)  # the caller's own random numbers stay as they are
    r, w, k, v, a, dy = torch.randn(6, sum(_CHECKED_LENGTHS), heads, HEAD_SIZE, generator=generator, device="cpu")
    states = torch.randn(len(_CHECKED_LENGTHS), heads, HEAD_SIZE, HEAD_SIZE, generator=generator, device="cpu")
    drawn = r, -0.6 * w.sigmoid(), k, v, -a / 10, a / 20, states
    *inputs, states = (x.to(device, dtype) for x, dtype in zip(drawn, dtypes, strict=True))
    tokens, chunks = RecurrenceInputs(*inputs), _cut(_CHECKED_LENGTHS, device)

    def results(fused: bool) -> list[torch.Tensor]:
        y, last_states, trace = _forward(fused, tokens, states, chunks)
        return [y, last_states, *_backward(fused, tokens, chunks, trace, dy.to(y), states)]

    try:
        pairs = zip(results(fused=True), results(fused=False), strict=True)
        errors = [(ours.float() - theirs.float()).norm() / theirs.float().norm() for ours, theirs in pairs]
        error = float(torch.stack(errors).max())
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # noqa: BLE001  (compilers, the assembler and the driver each raise their own)
        return f"fail on this GPU ({failure!s:.200})"
    return None if error < _CHECK_LIMIT else f"differ from their references by {error:.2g} on this GPU"

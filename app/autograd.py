"""RWKV-7's recurrence for training code of your own. `wkv7` is public."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch

from rwkv7.kernels.wkv.training.autograd import kernels_work, recurrence
from rwkv7.kernels.wkv.training.tiles import RecurrenceInputs

__all__ = ["wkv7"]


def wkv7(
    r: torch.Tensor,
    w: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    state: torch.Tensor,
    lengths: Sequence[int],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run S ← S·diag(eʷ) + (S a) bᵀ + v kᵀ and y = S r over packed sequences. Every tensor gets a gradient.

    The Triton kernels run if `r` is float16 and heads have size 64, on an NVIDIA GPU of compute capability 8.0 or
    later. Anything else runs in PyTorch, in float32 or, for float64 inputs, in that. So does everything, after one
    warning, where the kernels cannot be compiled or differ from PyTorch's results at the first call.

    Args:
        r, w, k, v, a, b: (tokens, heads, head size), the sequences one after another. `w` is the logarithm of the
            decay, from −0.607 to 0 as in RWKV-7; that range is not checked. It may be float32 beside 16-bit others.
        state: Each sequence's first S: (sequences, heads, values, keys).
        lengths: Each sequence's number of tokens.

    Returns:
        y, like `v`, and each sequence's last S, like `state`.
    """
    tokens, lengths = RecurrenceInputs(r, w, k, v, a, b), [int(length) for length in lengths]
    if r.ndim != 3 or any(x.shape != r.shape for x in tokens):
        raise ValueError(f"r, w, k, v, a and b must all be (tokens, heads, size): {[tuple(x.shape) for x in tokens]}")
    count, heads, size = r.shape
    if not count or sum(lengths) != count or min(lengths) < 0:
        raise ValueError(f"lengths must add up to the {count} tokens, of which there must be some: {lengths!r:.100}")
    expected = (len(lengths), heads, size, size)
    if state.shape != expected:
        raise ValueError(f"state must be {expected}, not {tuple(state.shape)}")
    if any(x.device != r.device or not x.is_floating_point() for x in (*tokens, state)):
        raise ValueError("all tensors must hold floating-point numbers, on one device")
    if any(x.dtype != r.dtype for x in (k, v, a, b)) or w.dtype not in (r.dtype, torch.float32):
        raise ValueError(f"k, v, a and b must be {r.dtype} as r is, and w that or float32")
    with torch.cuda.device(r.device) if r.is_cuda else nullcontext():
        return recurrence(tokens, state, lengths, fused=r.dtype == torch.float16 and kernels_work(tokens, state))

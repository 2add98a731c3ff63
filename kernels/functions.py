"""Small functions in few instructions. Triton's own element-wise ones spend most of theirs on subnormal numbers."""

from __future__ import annotations

import math

from rwkv7.kernels.language import INTERPRETED, libdevice, tl, triton

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def exp(x):
    return tl.exp2(x * LOG2_E)


@triton.jit
def log(x):
    """Near 1 its error is absolute, 2⁻²², not relative."""
    return (tl.log2(x) if INTERPRETED else libdevice.fast_log2f(x)) * (1 / LOG2_E)


@triton.jit
def sigmoid(x):
    divisor = 1 + tl.exp2(x * -LOG2_E)
    if INTERPRETED:
        result = 1 / divisor
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [divisor], tl.float32, True, pack=1)
    return result


@triton.jit
def moments(x, COUNT: tl.constexpr):
    """Return the mean and the variance of COUNT values along the last axis, which is zero after them.

    One sum gives both, so a program's warps meet only once. It cancels less than rounding x to fp16 would lose.
    """
    total, squares = tl.sum(tl.join(x, x * x), len(x.shape) - 1, keep_dims=True).split()
    mean = total / COUNT
    return mean, tl.maximum(squares / COUNT - mean * mean, 0.0)

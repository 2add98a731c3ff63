"""Element-wise functions in few instructions: Triton's own spend most of theirs on subnormal numbers."""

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

"""Element-wise functions in few instructions: Triton's own spend most of theirs on subnormal numbers."""

from __future__ import annotations

import math

from rwkv7.kernels.language import tl, triton

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def exp(x):
    return tl.exp2(x * LOG2_E)


@triton.jit
def sigmoid(x):
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root

"""Storing an fp32 state in fp16 without bias.

A slow decay changes the state by less than half an fp16 step, so rounding to nearest would freeze it. Instead a dither
is added to the 13 bits that fp16 drops, and they are cut off. The dither depends on the element and on how many tokens
the sequence has read, never on its slot or its neighbours. From token to token it advances by the golden ratio, so its
errors cancel sooner than random ones would.

One token repeated some 100,000 times can drive a state past fp16's range. It then saturates, and recovers as it decays.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.language import INTERPRETED, tl, triton

# Fractions of 2³², as int32: 1/φ, then 1/ρ and 1/ρ² of the plastic number, which cover a plane evenly.
PER_TOKEN, PER_ROW, PER_COLUMN = -1640531527, -1052793407, -1847521883
_PER_TOKEN, _PER_ROW, _PER_COLUMN = tl.constexpr(PER_TOKEN), tl.constexpr(PER_ROW), tl.constexpr(PER_COLUMN)
LARGEST = 65504.0
_LARGEST = tl.constexpr(LARGEST)


@triton.jit
def saturate(state):
    return tl.clamp(state, -_LARGEST, _LARGEST, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _cut_to_half(x):
    """Round toward zero, which also saturates."""
    if INTERPRETED:
        half = saturate((x.to(tl.uint32, bitcast=True) >> 13 << 13).to(tl.float32, bitcast=True)).to(tl.float16)
    else:
        half = tl.inline_asm_elementwise("cvt.rz.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.float16, True, pack=2)
    return half


@triton.jit
def store_state(pointer, state, position, row, column):
    """Store a tile. `row` counts value indices through all heads, `column` key indices."""
    if pointer.dtype.element_ty == tl.float16:
        phase = (position * _PER_TOKEN + row * _PER_ROW)[:, None] + (column * _PER_COLUMN)[None, :]
        bits = state.to(tl.uint32, bitcast=True) + (phase.to(tl.uint32, bitcast=True) >> 19)
        # A GPU's NaN has every bit set, so the dither carries it over into a zero. Zero times it brings it back.
        state = _cut_to_half(bits.to(tl.float32, bitcast=True) + state * 0.0)
    tl.store(pointer, state)


def round_state_reference(state: torch.Tensor, positions: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return an fp32 state, (sequences, heads, values, keys), in `dtype`. positions: int32 (sequences,)."""
    if dtype != torch.float16:
        return state
    _, heads, size, _ = state.shape
    index = torch.arange(heads * size, dtype=torch.int32, device=state.device)
    phase = (positions * PER_TOKEN).view(-1, 1, 1, 1) + (index * PER_ROW).view(heads, size, 1)
    dither = ((phase + index[:size] * PER_COLUMN) >> 19) & 0x1FFF
    cut = ((state.contiguous().view(torch.int32) + dither) & ~0x1FFF).view(torch.float32)
    return (cut + state * 0).clamp_(-LARGEST, LARGEST).half()

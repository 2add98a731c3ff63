"""Reading int8 weights as floats. The GPU's own conversion is too slow to keep up with its memory.

A byte that is put into the mantissa of a constant is added to it. Flipping its sign bit first adds 128 more, and makes
it unsigned. So moving bytes, and taking the constant off again, converts them exactly.
"""

from __future__ import annotations

from rwkv7.kernels.language import INTERPRETED, tl, triton


def _half_ptx(first: str, second: str) -> str:
    """Return PTX that moves two bytes of $2 to each of $0 and $1, under the exponent of 1024."""
    return f"""{{
        .reg .b32 bytes, offset;
        xor.b32 bytes, $2, 0x80808080;
        mov.b32 offset, 0x64806480;
        prmt.b32 $0, bytes, 0x64646464, 0x4{first[1]}4{first[0]};
        prmt.b32 $1, bytes, 0x64646464, 0x4{second[1]}4{second[0]};
        sub.f16x2 $0, $0, offset;
        sub.f16x2 $1, $1, offset;
    }}"""


_IN_ORDER, _APART = tl.constexpr(_half_ptx("01", "23")), tl.constexpr(_half_ptx("02", "13"))
_RAISE = tl.constexpr("""{
    .reg .b32 bytes;
    xor.b32 bytes, $4, 0x80808080;
    prmt.b32 $0, bytes, 0x47000000, 0x7404;
    prmt.b32 $1, bytes, 0x47000000, 0x7414;
    prmt.b32 $2, bytes, 0x47000000, 0x7424;
    prmt.b32 $3, bytes, 0x47000000, 0x7434;
}""")
RAISED_BY = tl.constexpr(2.0**15 + 128)


@triton.jit
def to_half(codes):
    """Convert int8 or FP8 to fp16."""
    if codes.dtype == tl.int8 and not INTERPRETED:
        codes = tl.inline_asm_elementwise(_IN_ORDER, "=r,=r,r", [codes], tl.float16, True, pack=4)
    return codes.to(tl.float16)


@triton.jit
def pairs_to_half(pairs):
    """Return the first and the second int8 of each int16, as fp16."""
    if INTERPRETED:
        halves = pairs.to(tl.int8).to(tl.float16), (pairs >> 8).to(tl.float16)
    else:
        halves = tl.inline_asm_elementwise(_APART, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, pack=2)
    return halves


@triton.jit
def to_float(weights):
    """Convert any weights to fp32. int8 ones stay RAISED_BY too high: it is cheaper to correct a sum than each term."""
    if weights.dtype != tl.int8:
        floats = weights.to(tl.float16).to(tl.float32)
    elif INTERPRETED:
        floats = weights.to(tl.float32) + RAISED_BY
    else:
        floats = tl.inline_asm_elementwise(_RAISE, "=r,=r,=r,=r,r", [weights], tl.float32, True, pack=4)
    return floats

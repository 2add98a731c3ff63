"""Reading integer weights as floats. The GPU's own conversion is too slow to keep up with its memory.

A code that is put into the mantissa of a constant is added to it. So moving bits, and taking the constant off again,
converts it exactly. An int8 has its sign bit flipped first, which adds 128 more and makes it unsigned.
"""

from __future__ import annotations

import struct

from rwkv7.kernels.language import INTERPRETED, tl, triton


def _twice(value: float) -> str:
    """Return the bits of two such fp16 values."""
    return "0x" + struct.pack(">ee", value, value).hex()


def _units_ptx(bits: int) -> str:
    """Return PTX that turns each nibble of $4, under the high bits in $5, into units in one of $0 to $3."""
    constant = 2.0 ** (7 - bits)  # its mantissa counts in steps of one code
    if bits == 4:  # `lop3` masks a nibble where it lies, so the odd ones need a constant that is 16 times smaller
        constants = [constant, constant / 16] * 2
        lines = ["mov.b32 a, $4;", "shr.b32 b, $4, 8;"]
        for j, (source, mask) in enumerate(zip("aabb", ["0x000f000f", "0x00f000f0"] * 2, strict=True)):
            lines += [f"lop3.b32 ${j}, {source}, {mask}, {_twice(constants[j])}, 0xea;"]
    else:  # the even nibbles' codes become the bytes of a, and the odd ones' those of b
        constants, whole = [constant] * 4, 0x01010101 * (2**bits - 1)
        lines = ["shl.b32 a, $5, 4;", "lop3.b32 a, $4, a, 0x0f0f0f0f, 0xe4;", f"and.b32 a, a, {whole};"]
        lines += ["shr.b32 b, $4, 4;", "lop3.b32 b, b, $5, 0x0f0f0f0f, 0xe4;", f"and.b32 b, b, {whole};"]
        for j, (source, order) in enumerate(zip("abab", ["0x5250"] * 2 + ["0x5351"] * 2, strict=True)):
            lines += [f"prmt.b32 ${j}, {source}, {_twice(constant)}, {order};"]
    for j in range(4):
        lines += [f"mov.b32 a, {_twice(constants[j] + 1 / 16)};", f"sub.f16x2 ${j}, ${j}, a;"]
    return "{ .reg .b32 a, b; " + " ".join(lines) + " }"


_UNITS = tl.constexpr(tuple(_units_ptx(bits) for bits in range(4, 9)))
_TWO_WORDS = tl.constexpr("""{
    .reg .b32 bytes, offset;
    xor.b32 bytes, $2, 0x80808080;
    mov.b32 offset, 0x64806480;
    prmt.b32 $0, bytes, 0x64646464, 0x4240;
    prmt.b32 $1, bytes, 0x64646464, 0x4341;
    sub.f16x2 $0, $0, offset;
    sub.f16x2 $1, $1, offset;
}""")
_ONE_WORD = tl.constexpr("""{
    .reg .b32 pair, offset;
    cvt.u32.u16 pair, $2;
    prmt.b32 pair, pair, 0, 0x4140;
    xor.b32 pair, pair, 0x64806480;
    mov.b32 offset, 0x64806480;
    sub.f16x2 pair, pair, offset;
    mov.b32 {$0, $1}, pair;
}""")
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
def pairs_to_half(pairs):
    """Return the first and the second int8 of each int16, as fp16."""
    if INTERPRETED:
        halves = pairs.to(tl.int8).to(tl.float16), (pairs >> 8).to(tl.float16)
    else:
        halves = tl.inline_asm_elementwise(_TWO_WORDS, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, pack=2)
    return halves


@triton.jit
def pair_to_half(pairs):
    """`pairs_to_half` for weights that stay neighbours, and so share a register."""
    if INTERPRETED:
        halves = pairs_to_half(pairs)
    else:
        halves = tl.inline_asm_elementwise(_ONE_WORD, "=h,=h,h", [pairs], (tl.float16, tl.float16), True, pack=1)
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


@triton.jit
def nibbles_to_units(low, high, BITS: tl.constexpr):
    """Return the four codes of each word as fp16 units. `planes.py` explains both."""
    if INTERPRETED:
        units = ()
        for j in tl.static_range(4):
            codes = (low >> 4 * j & 15 | (high >> 4 * j & 15) << 4) & 2**BITS - 1
            units += ((codes.to(tl.float32) / 2 ** (BITS + 3) - 1 / 16).to(tl.float16),)
    else:
        units = tl.inline_asm_elementwise(
            _UNITS[BITS - 4], "=r,=r,=r,=r,r,r", [low, high], (tl.float16, tl.float16, tl.float16, tl.float16), True, 2
        )
    return units


@triton.jit
def fma(a, b, c):
    """Return a · b + c in fp16, two values an instruction."""
    if INTERPRETED:
        result = (a.to(tl.float32) * b.to(tl.float32) + c.to(tl.float32)).to(tl.float16)
    else:
        result = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.float16, True, 2)
    return result

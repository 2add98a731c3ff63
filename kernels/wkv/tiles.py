"""Operations on a chunk's tiles, a row for each token, as the tensor cores hold them in registers.

A kernel that keeps a dozen such tiles is fast only while they stay there. Several functions here compute nothing, and
only keep the compiler from moving a tile or holding it longer than it must.
"""

from __future__ import annotations

from rwkv7.kernels.batch import CHUNK
from rwkv7.kernels.language import INTERPRETED, tl, triton
from rwkv7.kernels.wkv.common import HEAD
from rwkv7.kernels.wkv.rounding import saturate

TOKENS = tl.constexpr(CHUNK)
LIFT = tl.constexpr(2.0**14)  # keeps the slowest log-decays out of fp16's subnormal range
_WARP_ROWS = tl.constexpr(16)
_WARPS = tl.constexpr(CHUNK // 16)
_FP16_1024 = tl.constexpr(0x6400)  # its bits: from there on, the last counts whole numbers
_NEVER_LOOP = tl.constexpr("""{
    .reg .pred never;
    setp.lt.s32 never, $1, 0;
    again:
    @never nanosleep.u32 1;
    @never bra.uni again;
}""")


@triton.jit
def half(x):
    return x.to(tl.float16)


@triton.jit
def narrow(x):
    """Round to fp16 here, and not where the result is used, which frees half of the tile's registers. Saturates."""
    if INTERPRETED:
        narrowed = half(saturate(x))
    else:
        convert: tl.constexpr = "cvt.rn.satfinite.f16x2.f32 $0, $2, $1;"
        narrowed = tl.inline_asm_elementwise(convert, "=r,r,r", [x], tl.float16, False, pack=2)
    return narrowed


@triton.jit
def triangle(like, DIAGONAL: tl.constexpr):
    """Return fp16 ones below the diagonal, and on it if asked, in the threads that hold `like`.

    A product with them masks two elements in one instruction, where a comparison takes several for each.
    """
    t = tl.arange(0, TOKENS)
    if INTERPRETED:
        ones = half(t[:, None] + DIAGONAL > t[None, :])
    else:
        row = (t + DIAGONAL + _FP16_1024).to(tl.int16).to(tl.float16, bitcast=True)[:, None]
        column = (t + _FP16_1024).to(tl.int16).to(tl.float16, bitcast=True)[None, :]
        subtract: tl.constexpr = "sub.sat.f16x2 $0, $1, $2;"
        ones = tl.inline_asm_elementwise(subtract, "=r,r,r,r", [row, column, like], tl.float16, False, pack=2)
    return ones


@triton.jit
def pinned(x):
    """Return fp16 x, worked out here. Its operands need not be kept until it is used."""
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float16, False, pack=2)
    return x


@triton.jit
def afresh(index):
    """Return an index in disguise, so that what follows from it is worked out again rather than kept in registers."""
    if not INTERPRETED:
        index = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [index], tl.int32, False, pack=1)
    return index


@triton.jit
def finish_stage(positive):
    """Make the assembler finish the work above before it starts on the work below.

    Within a run of code without branches it puts everything off until it is needed, and so runs out of registers.
    """
    if not INTERPRETED:
        tl.inline_asm_elementwise(_NEVER_LOOP, "=r,r", [positive], tl.int32, False, pack=1)


@triton.jit
def held_like(x, product):
    """Return a loaded tile, in the threads that hold a product.

    Left to convert it, Triton works out everything that follows from the tile once for each layout.
    """
    if not INTERPRETED and x.dtype == tl.float16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pinned(x), half(product)], tl.float16, True, pack=2)
    return x


@triton.jit
def to_tf32(x):
    """Round to tf32, as the tensor cores would only cut the bits off. The channels come back in another order.

    It is the order in which a product's threads already hold a tf32 operand, and no sum over channels depends on it.
    """
    bits = x.to(tl.uint32, bitcast=True) + 0x1000
    if INTERPRETED:
        bits = bits >> 13 << 13
    return bits.to(tl.float32, bitcast=True).reshape(TOKENS, 8, 4, 2).permute(0, 1, 3, 2).reshape(TOKENS, HEAD)


@triton.jit
def flatten(matrix):
    """Return a head's matrix as a vector, in an order that its threads can store without exchanging anything."""
    return matrix.reshape(4, 2, 8, 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(HEAD * HEAD)


@triton.jit
def unflatten(vector):
    return vector.reshape(8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(HEAD, HEAD)


@triton.jit
def _join_blocks(inverse, lower, apart, LEVELS: tl.constexpr, FIRST: tl.constexpr):
    """Double the size of the inverted blocks on the diagonal, once for each level."""
    for level in tl.static_range(FIRST, LEVELS):
        joined = tl.dot(narrow(tl.dot(inverse, lower)), inverse)
        inverse += narrow(joined) * half(apart >> level == 1)
    return inverse


@triton.jit
def invert(lower):
    """Return (I − lower)⁻¹ in fp16, by substitution on doubling blocks. A power series would cancel on repeated tokens.

    Each warp first inverts the block in its own rows, for which it need not wait for the others.
    """
    warp, t = tl.arange(0, _WARPS), tl.arange(0, _WARP_ROWS)
    own = half(warp[:, None, None, None] == warp[None, None, :, None])
    blocks = tl.sum(own * lower.reshape(_WARPS, _WARP_ROWS, _WARPS, _WARP_ROWS), 2)
    apart = (t[:, None] ^ t[None, :])[None]  # its highest bit is the level at which two tokens' blocks join
    inverse = half(apart == 0) + blocks * half(apart == 1)
    inverse = _join_blocks(inverse, blocks, apart, LEVELS=4, FIRST=1)

    inverse = (own * inverse[:, :, None, :]).reshape(TOKENS, TOKENS)
    warp = tl.arange(0, TOKENS) // _WARP_ROWS
    return _join_blocks(inverse, lower, warp[:, None] ^ warp[None, :], LEVELS=2, FIRST=0)

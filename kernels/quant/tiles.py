"""Tiles of quantised weights, converted to fp16 on their way to the tensor cores.

A GPU transposes only 16-bit words, and a word of an input-major matrix has the weights of two or four outputs. Such a
tile is therefore returned as that many *strands*, each with one output of every word, and their sums are merged later.
"""

from __future__ import annotations

from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.quant.int8_to_float import fma, nibbles_to_units, pair_to_half, pairs_to_half
from rwkv7.kernels.quant.planes import join_nibbles, load_nibble_scales, load_scales, load_words, to_units


@triton.jit
def load_strands(
    weight, first, start,
    OUTPUTS: tl.constexpr, COUNT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STRANDS: tl.constexpr,
):  # fmt: skip
    """Return a tuple of (COLUMNS / STRANDS, DEPTH), from output `first` and input `start` on.

    Eight-bit weights still lack their scales. Outputs past the end repeat others, which keeps masks out of the loop.
    """
    k = start + tl.arange(0, DEPTH)[None, :]
    output = tl.minimum(first + tl.arange(0, COLUMNS)[:, None], OUTPUTS - 1)
    if STRANDS == 4:
        strands = _load_input_major(weight, first, start, OUTPUTS, COUNT, COLUMNS, DEPTH)
    elif weight.GROUP:
        strands = (join_nibbles(load_nibbles(weight, first, start, OUTPUTS, COUNT, COLUMNS, DEPTH)),)
    elif STRANDS == 2:
        pair = first // 2 + tl.arange(0, COLUMNS // 2)[:, None]
        strands = pairs_to_half(tl.load(weight.data.to(tl.pointer_type(tl.int16)) + pair + k * (OUTPUTS // 2)))
    elif weight.data.dtype.element_ty == tl.int8:  # in pairs, or Triton would take each apart and join it again
        pair = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
        even, odd = pair_to_half(tl.load(weight.data.to(tl.pointer_type(tl.int16)) + output * (COUNT // 2) + pair))
        strands = (tl.interleave(even, odd),)
    else:
        strands = (tl.load(weight.data + output * COUNT + k).to(tl.float16),)
    return strands


@triton.jit
def merge_strands(strands):
    """Merge strands, or their products with some rows, into the transposed whole: (rows, COLUMNS)."""
    if len(strands) == 4:
        merged = join_nibbles((strands[0].T, strands[1].T, strands[2].T, strands[3].T))
    elif len(strands) == 2:
        merged = tl.interleave(strands[0].T, strands[1].T)
    else:
        merged = strands[0].T
    return merged


@triton.jit
def load_nibbles(
    weight, first, start, OUTPUTS: tl.constexpr, COUNT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """Return the weights in each nibble of a tile of output-major planes: four of (COLUMNS, DEPTH / 4)."""
    output = first + tl.arange(0, COLUMNS)[:, None]
    bundle, line = output // 8, output
    if OUTPUTS % COLUMNS:
        bundle, line = tl.minimum(bundle, (OUTPUTS - 1) // 8), tl.minimum(output, OUTPUTS - 1)
    units = _load_units(weight, line, start, tl.arange(0, DEPTH // 4)[None, :], COUNT)
    run, nibbles = start // 32 + tl.arange(0, DEPTH // 32)[None, :], ()
    for i in tl.static_range(32 // weight.GROUP):
        scales = load_scales(weight, bundle, output % 8, run * (32 // weight.GROUP) + i, COUNT, None)
        for j in tl.static_range(i * weight.GROUP // 8, (i + 1) * weight.GROUP // 8):
            nibbles += (_to_weights(units[j], scales),)
    return nibbles


@triton.jit
def _load_input_major(
    weight, first, start, OUTPUTS: tl.constexpr, COUNT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    place = tl.arange(0, COLUMNS // 4)[:, None]
    group = start // weight.GROUP + tl.arange(0, DEPTH // weight.GROUP)[None, :]
    units = _load_units(weight, start + tl.arange(0, DEPTH)[None, :], first, place, OUTPUTS)
    scales, strands = load_nibble_scales(weight, first // 4 + place, group, COUNT, None), ()
    for j in tl.static_range(4):
        strands += (_to_weights(units[j], scales[j]),)
    return strands


@triton.jit
def _load_units(weight, line, start, place, LENGTH: tl.constexpr):
    """Return each nibble's units, for a range of words that begins at code `start`, a multiple of its length."""
    word = start // 4 + place
    words = load_words(weight, line, word, LENGTH, None)
    if weight.shifts is not None and place.numel * (weight.BITS - 4) >= 32:
        # Triton converts a tile in the tensor cores' own registers only if all that it is made from has been loaded.
        units = nibbles_to_units(words[0], words[1] >> tl.load(weight.shifts + place % 32), weight.BITS)
    else:
        units = to_units(weight, words, word)
    return units


@triton.jit
def _to_weights(units, scales):
    """units: (outputs, inputs); scales: from `load_scales`, (outputs, groups)."""
    scale = _repeat(scales[0], units.shape[1])
    return units * scale if len(scales) == 1 else fma(units, scale, _repeat(scales[1], units.shape[1]))


@triton.jit
def _repeat(values, SIZE: tl.constexpr):
    repeated = values[:, :, None].broadcast_to(values.shape[0], values.shape[1], SIZE // values.shape[1])
    return repeated.reshape(values.shape[0], SIZE)

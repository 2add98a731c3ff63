"""Whole rows of a matrix, held in registers and multiplied by a vector: what `matvec.py` needs to know of formats."""

from __future__ import annotations

from rwkv7.kernels.language import INTERPRETED, tl, triton
from rwkv7.kernels.quant.int8_to_float import RAISED_BY, fma, to_float
from rwkv7.kernels.quant.planes import load_scales, load_words, split_nibbles, to_units


@triton.jit
def load_rows(weight, output, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Return the values and the scales of those outputs, as two tuples. BLOCK is at least the COUNT of inputs."""
    scales = ()
    if weight.GROUP:
        output, word, run = output[:, None], tl.arange(0, BLOCK // 4)[None, :], tl.arange(0, BLOCK // 32)[None, :]
        values = load_words(weight, output, word, COUNT, word < COUNT // 4)
        for i in tl.static_range(32 // weight.GROUP):
            group = run * (32 // weight.GROUP) + i
            scales += load_scales(weight, output // 8, output % 8, group, COUNT, run < COUNT // 32)
    else:
        # Eight weights at a time, like the fp16 vector. Sixteen would be reshuffled in shared memory.
        k = tl.arange(0, BLOCK)[None, :]
        at = tl.max_contiguous(output[:, None] * COUNT + k, (1, 8))
        values = (tl.load(weight.data + at, k < COUNT, 0.0, eviction_policy="evict_first"),)
        if weight.scales is not None:
            scales = (tl.load(weight.scales + output),)
    return values, scales


@triton.jit
def prepare_vector(weight, vector):
    """Work out once what all rows need of an fp32 vector, (1, BLOCK): its values, and what offsets are applied to."""
    if weight.GROUP:
        parts, means = split_nibbles(vector.to(tl.float16)), tl.zeros((1, vector.shape[1] // 4), tl.float16)
        for j in tl.static_range(4):
            means = fma(parts[j], tl.full((1, 1), 1 / 32, tl.float16), means)
        prepared = parts, means
    else:
        prepared = vector, RAISED_BY * tl.sum(vector) if weight.data.dtype.element_ty == tl.int8 else 0.0
    return prepared


@triton.jit
def multiply_rows(weight, rows, prepared):
    """Return each row's product, in fp32."""
    values, scales = rows
    vector, offset_inputs = prepared
    if weight.GROUP:
        products = _multiply_groups(weight, values, scales, vector, offset_inputs)
    else:
        products = tl.sum(to_float(values[0]) * vector, 1) - offset_inputs
        if weight.scales is not None:
            products *= scales[0]
    return products


@triton.jit
def _multiply_groups(weight, words, scales, vector, means):
    """A thread has whole runs. It sums each group in fp16, and then scales the sum in fp32."""
    ROWS: tl.constexpr = words[0].shape[0]
    RUNS: tl.constexpr = words[0].shape[1] // 8
    NIBBLES: tl.constexpr = weight.GROUP // 8
    units = to_units(weight, words, tl.arange(0, 8 * RUNS)[None, :])
    total = tl.zeros((ROWS, RUNS), tl.float32)
    for i in tl.static_range(4 // NIBBLES):
        partial = tl.zeros((ROWS, 8 * RUNS), tl.float16)
        for j in tl.static_range(i * NIBBLES, (i + 1) * NIBBLES):
            partial = fma(units[j], vector[j], partial)
        total += tl.sum(partial.reshape(ROWS, RUNS, 8), 2).to(tl.float32) * scales[i].to(tl.float32)
    if weight.offsets is not None:
        tl.static_assert(weight.GROUP == 32, "the means are those of runs")
        mean = tl.sum(_held_like(means, words[0]).reshape(ROWS, RUNS, 8), 2)
        total += 32 * mean.to(tl.float32) * scales[1].to(tl.float32)
    return tl.sum(total, 1)


@triton.jit
def _held_like(values, words):
    """Return `values`, in the threads that hold `words`. Triton would rather move the weights to them."""
    values = values.broadcast_to(words.shape)
    if not INTERPRETED:
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [values, words], tl.float16, True, pack=2)
    return values

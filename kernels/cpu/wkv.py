"""The WKV recurrence, in place through slots, for decode and prefill alike. `kernels/wkv/common.py` has the formula.

A task takes one head through every sequence, token by token. Its state stays in the L1 cache meanwhile, so a chunked
form would save no memory traffic, and a prompt gives the same bits however it is split. A float16 state is widened
before a sequence's first token and rounded after its last, with the dither of `kernels/wkv/rounding.py`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.arguments import Constant
from rwkv7.kernels.cpu.buffers import Floats, check_room
from rwkv7.kernels.cpu.compiler import inline
from rwkv7.kernels.cpu.functions import cut_to_float16, exp, sigmoid
from rwkv7.kernels.cpu.norm import Sequences
from rwkv7.kernels.cpu.pointers import as_float32, load, load_column, prefetch, store, store_row_products
from rwkv7.kernels.cpu.program import ALL_ROWS, Launch
from rwkv7.kernels.cpu.simd import arange, fma, maximum, row_sum, sqrt
from rwkv7.kernels.cpu.target import CACHE_LINE, LANES

HEAD_SIZES = (16, 32, 64, 128)

_FASTEST_LOG_DECAY = -math.exp(-0.5)
_KEY_EPSILON = 1e-12
_NORM_EPSILON = 64e-5
_PER_TOKEN, _PER_ROW, _PER_COLUMN = -1640531527, -1052793407, -1847521883
TILE_ROWS = 4 if LANES == 16 else 2  # of the state, updated together


class InputArrays(NamedTuple):
    """Each is (rows, width). The last four are the low-rank outputs, before bias and activation."""

    r: Floats
    k: Floats
    v: Floats
    first_v: Floats  # the first layer's v
    decay: Floats
    rate: Floats
    residual: Floats
    gate: Floats


class WeightArrays(NamedTuple):
    """Vectors of the model's width."""

    decay_bias: Floats
    rate_bias: Floats
    residual_bias: Floats
    removal_scale: Floats
    key_rate: Floats
    bonus: Floats
    norm_weight: Floats
    norm_bias: Floats


def wkv(inputs: InputArrays, weights: WeightArrays, state: NDArray[Any], sequences: Sequences, out: Floats) -> Launch:
    """state: float32 or float16 (slots, heads, values, keys); out: (rows, width)."""
    return head_launch(_wkv, inputs, weights, state, sequences, out)


def head_launch(
    kernel: Callable[..., None],
    inputs: InputArrays,
    weights: WeightArrays,
    state: NDArray[Any],
    sequences: Sequences,
    out: Floats,
    **others: Floats,
) -> Launch:
    """Return a launch with a task for each head, and the arguments that `step` reads."""
    _, heads, size, _ = state.shape
    if size not in HEAD_SIZES:
        raise ValueError(f"the head size must be one of {HEAD_SIZES}, not {size}")
    for array in (*inputs, *weights, out):
        check_room(array, heads * size)
    return Launch(
        kernel, heads, ALL_ROWS,
        **inputs._asdict(), **weights._asdict(), **sequences._asdict(), state=state, out=out, **others,
        vectors=Constant(size // LANES), is_float16=Constant(state.dtype == np.float16),
    )  # fmt: skip


def _wkv(task, args):
    size = args.vectors * LANES
    first = task.first_row
    while first < task.end_row:
        last = args.last_rows[first]
        stored = args.state[args.slots[first]][task.part]
        following = following_head(task, args, last)
        state = task.scratch + 3 * size if args.is_float16 else as_float32(stored[0])
        if args.is_float16:
            for value in range(size):
                store(state + value * size, load(stored[value], args.vectors))
        for row in range(first, last + 1):
            _prefetch_inputs(args, row + 1, task.part * size)
            step(task, args, row, state, following if row == last else stored)
        if args.is_float16:
            store_rounded(args, stored[0], state, task.part, args.ends[last])
        first = last + 1


@inline
def following_head(task, args, last):
    """Return the matrix that this thread will probably need after that of the sequence that ends in row `last`."""
    if last + 1 < task.end_row:
        return args.state[args.slots[last + 1]][task.part]
    return args.state[args.slots[0]][task.part + 1]


@inline
def _prefetch_inputs(args, row, head):
    for array in (args.r, args.k, args.v, args.first_v, args.decay, args.rate, args.residual, args.gate, args.out):
        for column in range(0, args.vectors * LANES, CACHE_LINE // 4):
            prefetch(array[row] + head + column)


@inline
def step(task, args, row, state, following):
    """Advance one head by one token, and fetch the `following` state meanwhile.

    Returns the update's vectors over keys. Those over values, v and S κ, stay at the start of the scratch memory.
    """
    vectors, size = args.vectors, args.vectors * LANES
    head = task.part * size
    r, k, v = load(args.r[row] + head, vectors), load(args.k[row] + head, vectors), load(args.v[row] + head, vectors)
    decay = exp(_gate(args.decay[row] + head, args.decay_bias + head, vectors) * _FASTEST_LOG_DECAY)
    rate = _gate(args.rate[row] + head, args.rate_bias + head, vectors)
    residual = _gate(args.residual[row] + head, args.residual_bias + head, vectors)
    removal = k * load(args.removal_scale + head, vectors)
    removal *= 1.0 / maximum(sqrt(row_sum(removal * removal)), _KEY_EPSILON)
    replacement = removal * rate * -1.0
    k = fma(k, (rate - 1.0) * load(args.key_rate + head, vectors), k)
    v = fma(load(args.first_v[row] + head, vectors) - v, residual, v)

    values, removed, outputs = task.scratch, task.scratch + size, task.scratch + 2 * size
    store(values, v)
    for value in range(0, size, TILE_ROWS):
        store_row_products(removed + value, load(state + value * size, TILE_ROWS, vectors), removal)
    for value in range(0, size, TILE_ROWS):
        for column in range(0, TILE_ROWS * size, CACHE_LINE // 4):
            prefetch(following[value] + column)
        s = load(state + value * size, TILE_ROWS, vectors)
        s = updated(s, decay, values + value, k, removed + value, replacement)
        store(state + value * size, s)
        store_row_products(outputs + value, s, r)

    y = load(outputs, vectors)
    y -= row_sum(y) / size
    y *= 1.0 / sqrt(row_sum(y * y) / size + _NORM_EPSILON)
    y = fma(y, load(args.norm_weight + head, vectors), load(args.norm_bias + head, vectors))
    y = fma(row_sum(r * k * load(args.bonus + head, vectors)), v, y)
    store(args.out[row] + head, y * load(args.gate[row] + head, vectors))
    return decay, replacement, k


@inline
def updated(tile, decay, values, k, removed, replacement):
    """Return some rows of the matrix after one token. `values` and `removed` point to those rows' factors."""
    tile = fma(load_column(values, TILE_ROWS, 1), k, tile * decay)
    return fma(load_column(removed, TILE_ROWS, 1), replacement, tile)


@inline
def store_rounded(args, target, state, head, position):
    """Store one head's fp32 matrix in float16."""
    size = args.vectors * LANES
    for value in range(size):
        phase = position * _PER_TOKEN + (head * size + value) * _PER_ROW
        dither = (arange(args.vectors) * _PER_COLUMN + phase) >> 19
        store(target + value * size, cut_to_float16(load(state + value * size, args.vectors), dither))


@inline
def _gate(low_rank, bias, vectors):
    return sigmoid(load(low_rank, vectors) + load(bias, vectors))

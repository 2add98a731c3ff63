"""Softmax attention over a ring of keys and values. `kernels/attention/common.py` has the formula.

A task takes one head through every sequence, a block of queries at a time. It stores the block's keys and values, and
then reads the ring in tiles, with an online softmax. Tiles begin at fixed positions, and one that a query cannot see
leaves its sums as they are, so a prompt gives the same bits however it is split.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.buffers import Floats, check_room
from rwkv7.kernels.cpu.compiler import inline
from rwkv7.kernels.cpu.functions import cut_to_float16, exp
from rwkv7.kernels.cpu.norm import Sequences
from rwkv7.kernels.cpu.pointers import load, load_column, prefetch, store, store_row_products
from rwkv7.kernels.cpu.program import ALL_ROWS, Launch
from rwkv7.kernels.cpu.simd import arange, fma, maximum, row_max, row_sum, where, zeros
from rwkv7.kernels.cpu.target import CACHE_LINE, LANES, TARGET

_HEAD, _TILE, _QUERIES = 64, 64, 64
_HEAD_VECTORS, _TILE_VECTORS = _HEAD // LANES, _TILE // LANES
_SCALE = _HEAD**-0.5
_LOWEST = -1e30
_TO_NEAREST = 0x1000  # as a dither: half of float16's last place
_KEYS = min(LANES, 8)  # that meet a query together
_ROWS = 4  # queries that meet a piece of a value together
_PIECE_VECTORS = TARGET.registers // 8
_PIECE = _PIECE_VECTORS * LANES

# Where a task's scratch memory has each of these, for a block of queries.
_SCORES = 0  # (queries, tile), which then become the weights
_NUMERATORS = _SCORES + _QUERIES * _TILE  # (pieces, queries, piece)
_MAXIMA = _NUMERATORS + _QUERIES * _HEAD  # (queries, lanes), like the next two
_DENOMINATORS = _MAXIMA + _QUERIES * LANES
_SHRINKS = _DENOMINATORS + _QUERIES * LANES  # what the last tile's new maxima make of the earlier sums


class RingArrays(NamedTuple):
    """Each is (slots, heads, capacity, head size). Position p lies at p % capacity."""

    keys: NDArray[np.float16]
    values: NDArray[np.float16]


def attend(q: Floats, k: Floats, v: Floats, ring: RingArrays, window: int, sequences: Sequences, out: Floats) -> Launch:
    """q, k, v and out: (rows, width). The ring must hold every position of a window that is before the batch's."""
    _, heads, capacity, size = ring.keys.shape
    if size != _HEAD or capacity % _TILE or capacity < window + _QUERIES:
        raise ValueError(f"a ring needs heads of {_HEAD}, and whole tiles for {window} + {_QUERIES} entries")
    for array in (q, k, v, out):
        check_room(array, heads * size)
    return Launch(
        _attend, heads, ALL_ROWS,
        q=q, k=k, v=v, **ring._asdict(), capacity=capacity, window=window, **sequences._asdict(), out=out,
    )  # fmt: skip


def _attend(task, args):
    first = task.first_row
    while first < task.end_row:
        end, slot = args.last_rows[first] + 1, args.slots[first]
        keys, values = args.keys[slot][task.part], args.values[slot][task.part]
        for row in range(first, end, _QUERIES):
            position = args.ends[end - 1] - (end - row)
            _attend_block(task, args, keys, values, row, min(_QUERIES, end - row), position)
        first = end


@inline
def _attend_block(task, args, keys, values, row, queries, position):
    scratch, head = task.scratch, task.part * _HEAD
    for query in range(queries):
        entry = (position + query) % args.capacity
        store(keys[entry], cut_to_float16(load(args.k[row + query] + head, _HEAD_VECTORS), _TO_NEAREST))
        store(values[entry], cut_to_float16(load(args.v[row + query] + head, _HEAD_VECTORS), _TO_NEAREST))
        store(scratch + _MAXIMA + query * LANES, zeros(1, 1) + _LOWEST)
        store(scratch + _DENOMINATORS + query * LANES, zeros(1, 1))
        for piece in range(0, _HEAD, _PIECE):
            store(_numerators(scratch, piece, query), zeros(1, _PIECE_VECTORS))

    oldest, end = max(position + 1 - args.window, 0), position + queries
    for tile in range(oldest - oldest % _TILE, end, _TILE):
        entry = tile % args.capacity
        _score(scratch, args.q[row] + head, args.q.stride, queries, keys[entry], values[entry])
        for query in range(queries):
            _weigh(scratch, query, position + query - tile, args.window)
        # The tile's other entries may hold anything, and even a weight of zero would pass a NaN on.
        _add_tile(scratch, queries, values[entry], max(oldest - tile, 0), min(end - tile, _TILE))

    for query in range(queries):
        factor = 1.0 / row_sum(load(scratch + _DENOMINATORS + query * LANES))
        for piece in range(0, _HEAD, _PIECE):
            store(
                args.out[row + query] + head + piece, load(_numerators(scratch, piece, query), _PIECE_VECTORS) * factor
            )


@inline
def _numerators(scratch, piece, query):
    return scratch + _NUMERATORS + piece * _QUERIES + query * _PIECE


@inline
def _score(scratch, q, stride, queries, keys, values):
    """Multiply the queries by a tile's keys, and fetch its values and the next keys meanwhile."""
    for key in range(0, _TILE, _KEYS):
        for element in range(key * _HEAD, (key + _KEYS) * _HEAD, CACHE_LINE // 2):
            prefetch(values + element)
            prefetch(keys + _TILE * _HEAD + element)
        widened = load(keys + key * _HEAD, _KEYS, _HEAD_VECTORS)
        for query in range(queries):
            store_row_products(
                scratch + _SCORES + query * _TILE + key, widened, load(q + query * stride, _HEAD_VECTORS)
            )


@inline
def _weigh(scratch, query, first_age, window):
    """Turn a query's scores into weights. The tile's first key lies `first_age` positions before the query."""
    scores, own = scratch + _SCORES + query * _TILE, scratch + query * LANES
    ages = first_age - arange(_TILE_VECTORS)
    visible = (ages >= 0) & (ages < window)
    masked = where(visible, load(scores, _TILE_VECTORS) * _SCALE, _LOWEST)
    earlier = load(own + _MAXIMA)
    largest = maximum(earlier, row_max(masked))
    shrink = exp(earlier - largest)
    store(scores, where(visible, exp(masked - largest), 0.0))
    denominator = load(own + _DENOMINATORS) * shrink
    for key in range(0, _TILE, LANES):
        denominator += load(scores + key)
    store(own + _MAXIMA, largest)
    store(own + _DENOMINATORS, denominator)
    store(own + _SHRINKS, shrink)


@inline
def _add_tile(scratch, queries, values, first_key, end_key):
    query = 0
    while query + _ROWS <= queries:
        _add_values(scratch, query, _ROWS, values, first_key, end_key)
        query += _ROWS
    while query < queries:
        _add_values(scratch, query, 1, values, first_key, end_key)
        query += 1


@inline
def _add_values(scratch, query, rows, values, first_key, end_key):
    weights, shrinks = scratch + _SCORES + query * _TILE, scratch + _SHRINKS + query * LANES
    for piece in range(0, _HEAD, _PIECE):
        numerators = _numerators(scratch, piece, query)
        totals = load(numerators, rows, _PIECE_VECTORS) * load(shrinks, rows, 1)
        for key in range(first_key, end_key):
            value = load(values + key * _HEAD + piece, _PIECE_VECTORS)
            totals = fma(load_column(weights + key, rows, _TILE), value, totals)
        store(numerators, totals)

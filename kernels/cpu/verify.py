"""The WKV recurrence into a log, and keeping some of the log's rows. `kernels/row_log.py` explains both.

Outputs and kept states have the same bits as one decode after another. So an entry holds the update's vectors as
`wkv.py` multiplies them (the decay, −κ·rate, k, S κ and v), and a float16 matrix is rounded after every row.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.arguments import Constant
from rwkv7.kernels.cpu.buffers import Floats
from rwkv7.kernels.cpu.compiler import inline
from rwkv7.kernels.cpu.norm import Sequences
from rwkv7.kernels.cpu.pointers import as_float16, as_float32, load, prefetch, store
from rwkv7.kernels.cpu.program import ALL_ROWS, Launch
from rwkv7.kernels.cpu.target import CACHE_LINE, LANES
from rwkv7.kernels.cpu.wkv import (
    TILE_ROWS,
    InputArrays,
    WeightArrays,
    following_head,
    head_launch,
    step,
    store_rounded,
    updated,
)


def wkv_verify(
    inputs: InputArrays, weights: WeightArrays, state: NDArray[Any], log: Floats, sequences: Sequences, out: Floats
) -> Launch:
    """`wkv` that leaves `state` alone. log: (rows, heads, 5, head size)."""
    return head_launch(_wkv_verify, inputs, weights, state, sequences, out, log=log)


def keep_rows(
    shifts: Floats, state: NDArray[Any], shift_log: Floats, log: Floats, sequences: Sequences, kept: NDArray[np.int32]
) -> Launch:
    """Advance all layers' states by each sequence's first rows, whose number `kept` has in the first of them."""
    wkv_layers, _, heads, size, _ = state.shape
    return Launch(
        _keep_rows, len(shifts) * heads, ALL_ROWS,
        shifts=shifts, state=state, shift_log=shift_log, log=log, **sequences._asdict(), kept=kept,
        heads=heads, wkv_layers=wkv_layers, vectors=Constant(size // LANES),
        is_float16=Constant(state.dtype == np.float16),
    )  # fmt: skip


def _wkv_verify(task, args):
    vectors, size = args.vectors, args.vectors * LANES
    values, removed, state = task.scratch, task.scratch + size, task.scratch + 3 * size
    first = task.first_row
    while first < task.end_row:
        last = args.last_rows[first]
        stored = args.state[args.slots[first]][task.part]
        for value in range(size):
            store(state + value * size, load(stored[value], vectors))
        for row in range(first, last + 1):
            decay, replacement, k = step(task, args, row, state, following_head(task, args, last))
            entry = args.log[row][task.part]
            store(entry[0], decay)
            store(entry[1], replacement)
            store(entry[2], k)
            store(entry[3], load(removed, vectors))
            store(entry[4], load(values, vectors))
            if args.is_float16:
                _round_in_place(args, state, task.part, args.ends[row])
        first = last + 1


def _keep_rows(task, args):
    layer, head = task.part // args.heads, task.part % args.heads
    column = head * args.vectors * LANES
    first = task.first_row
    while first < task.end_row:
        slot, end = args.slots[first], first + args.kept[first]
        for shift in range(2):
            shifted = load(args.shift_log[layer][shift][end - 1] + column, args.vectors)
            store(args.shifts[layer][shift][slot] + column, shifted)
        if layer < args.wkv_layers:
            for row in range(first, end):
                _merge_row(task, args, args.state[layer][slot], head, args.log[layer][row][head], args.ends[row])
        first = args.last_rows[first] + 1


@inline
def _merge_row(task, args, matrices, head, entry, position):
    """Apply one entry to a head's matrix, and fetch the next head's meanwhile."""
    vectors, size = args.vectors, args.vectors * LANES
    stored = matrices[head]
    target = task.scratch if args.is_float16 else as_float32(stored[0])
    decay, replacement, k = load(entry[0], vectors), load(entry[1], vectors), load(entry[2], vectors)
    for value in range(0, size, TILE_ROWS):
        for column in range(0, TILE_ROWS * size, CACHE_LINE // 4):
            prefetch(matrices[head + 1][value] + column)
        tile = load(stored[value], TILE_ROWS, vectors)
        store(target + value * size, updated(tile, decay, entry[4] + value, k, entry[3] + value, replacement))
    if args.is_float16:
        store_rounded(args, stored[0], target, head, position)


@inline
def _round_in_place(args, state, head, position):
    """Give an fp32 matrix the values that storing it in float16 would. The room for one more must follow it."""
    size = args.vectors * LANES
    halves = as_float16(state + size * size)
    store_rounded(args, halves, state, head, position)
    for value in range(size):
        store(state + value * size, load(halves + value * size, args.vectors))

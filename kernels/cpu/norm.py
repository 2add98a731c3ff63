"""Layer norm, alone and with the token shift.

    u = LN(x)        out[i] = u + (previous u − u) · mixes[i]

Before a sequence's first row, the previous u is `state[slot]`; its last row's u is left there.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.buffers import Floats, check_room
from rwkv7.kernels.cpu.compiler import inline
from rwkv7.kernels.cpu.pointers import load, store
from rwkv7.kernels.cpu.program import Launch
from rwkv7.kernels.cpu.simd import fma, row_sum, sqrt, zeros
from rwkv7.kernels.cpu.target import LANES

WIDTH_MULTIPLE = 32
_VECTORS = WIDTH_MULTIPLE // LANES
_EPSILON = 1e-5
_BLOCK_ROWS = 4


class Sequences(NamedTuple):
    """Which sequence each row belongs to. A sequence's rows follow each other, and no two sequences share a slot."""

    slots: NDArray[np.int32]
    last_rows: NDArray[np.int32]  # in a sequence's first row its last row, elsewhere negative
    ends: NDArray[np.int32]  # in its last row, the tokens that it has read by then


def layer_norm(x: Floats, rows: NDArray[np.int32], norm: Floats, out: Floats) -> Launch:
    """out[i] = LN(x[rows[i]]), where `norm` is (2, width): the weight and the bias."""
    width = _checked_width(norm, x, out)
    return Launch(_layer_norm, 1, _BLOCK_ROWS, x=x, rows=rows, norm=norm, width=width, out=out)


def norm_shift(
    x: Floats, norm: Floats, mixes: Floats, state: Floats, sequences: Sequences, out: Floats, log: Floats | None = None
) -> Launch:
    """mixes: (mixes, width); state: (slots, width); out: (mixes, rows, width).

    A `log`, (rows, width), gets every row's u, and the state then stays as it is.
    """
    width = _checked_width(norm, x, mixes, state, out)
    return Launch(
        _norm_shift, 1, _BLOCK_ROWS,
        x=x, norm=norm, mixes=mixes, count=len(mixes), width=width, state=state, out=out, **sequences._asdict(),
        log=state if log is None else log, has_log=log is not None,
    )  # fmt: skip


def _checked_width(norm: Floats, *arrays: Floats) -> int:
    width = norm.shape[1]
    if width % WIDTH_MULTIPLE:
        raise ValueError(f"the width must be a multiple of {WIDTH_MULTIPLE}, not {width}")
    for array in arrays:
        check_room(array, width)
    return int(width)


def _layer_norm(task, args):
    for row in range(task.first_row, task.end_row):
        _normalize(args.x[args.rows[row]], args.norm, args.width, args.out[row])


def _norm_shift(task, args):
    for row in range(task.first_row, task.end_row):
        current = args.log[row] if args.has_log else task.scratch
        last = args.last_rows[row]
        _normalize(args.x[row], args.norm, args.width, current)
        if last >= 0:
            previous = args.state[args.slots[row]]
        else:
            previous = task.scratch + args.width
            _normalize(args.x[row - 1], args.norm, args.width, previous)
        for column in range(0, args.width, WIDTH_MULTIPLE):
            u = load(current + column, _VECTORS)
            difference = load(previous + column, _VECTORS) - u
            for mix in range(args.count):
                store(args.out[mix][row] + column, fma(difference, load(args.mixes[mix] + column, _VECTORS), u))
        # The first row writes the state too, so that no other task touches what it has to read.
        if last >= 0 and not args.has_log:
            _normalize(args.x[last], args.norm, args.width, previous)


@inline
def _normalize(x, norm, width, out):
    total = zeros(1, _VECTORS)
    for column in range(0, width, WIDTH_MULTIPLE):
        total += load(x + column, _VECTORS)
    mean = row_sum(total) / width
    squares = zeros(1, _VECTORS)
    for column in range(0, width, WIDTH_MULTIPLE):
        centred = load(x + column, _VECTORS) - mean
        squares = fma(centred, centred, squares)
    factor = 1.0 / sqrt(row_sum(squares) / width + _EPSILON)
    for column in range(0, width, WIDTH_MULTIPLE):
        standardized = (load(x + column, _VECTORS) - mean) * factor
        store(out + column, fma(standardized, load(norm[0] + column, _VECTORS), load(norm[1] + column, _VECTORS)))

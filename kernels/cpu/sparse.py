"""out += inputs @ matrixᵀ for the channel mix, where about nine inputs in ten are zero.

The first stage lists each row's *active* inputs. In the second, a task takes a strip of outputs and a block of rows.
It goes through the inputs a *span* at a time: it widens to float32 the weights of the inputs that are active in any of
its rows, and then adds up each row's own. So one row reads a tenth of the matrix, and many share the widening. The
inputs are not rounded, which suits the outliers that relu² makes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.arguments import Constant
from rwkv7.kernels.cpu.buffers import Floats, check_room, round_up
from rwkv7.kernels.cpu.compiler import inline
from rwkv7.kernels.cpu.encoding import load_level
from rwkv7.kernels.cpu.pointers import as_float16, as_int32, as_uint16, load, prefetch, store
from rwkv7.kernels.cpu.program import Launch, Stage
from rwkv7.kernels.cpu.strips import PIECE, PIECE_VECTORS, STRIP, Strips
from rwkv7.kernels.cpu.target import CACHE_LINE, LANES
from rwkv7.kernels.cpu.tiles import arange, bitmask, fma, lowest_bit, to_float

_SPAN = 64  # inputs, a bit for each
_SPAN_VECTORS = _SPAN // LANES
_BLOCK_ROWS = 96
_LANE_BITS = LANES.bit_length() - 1


class ActiveInputs(NamedTuple):
    """Room for the lists. The active values themselves are moved to the front of their rows."""

    masks: NDArray[np.int64]  # (rows, spans)
    starts: NDArray[np.int32]  # (rows, spans + 1): where each span begins in its row's list
    places: NDArray[np.uint8]  # (rows, inputs): within the span

    @classmethod
    def allocate(cls, rows: int, inputs: int) -> "ActiveInputs":
        spans = round_up(inputs, _SPAN) // _SPAN
        places = np.zeros((rows, (spans + 1) * _SPAN), np.uint8)
        return cls(np.zeros((rows, spans), np.int64), np.zeros((rows, spans + 1), np.int32), places)


def add_sparse(inputs: Floats, matrix: Strips, out: Floats, active: ActiveInputs) -> tuple[Stage, Stage]:
    """Return the two stages, which overwrite `inputs`."""
    strips, size, _ = matrix.codes.shape
    spans = round_up(size, _SPAN) // _SPAN
    check_room(inputs, spans * _SPAN)
    check_room(active.masks, spans)
    check_room(out, strips * STRIP)
    lists = dict(active._asdict(), inputs=inputs, size=size, spans=spans)
    product = dict(
        lists,
        codes=matrix.codes,
        bases=matrix.bases,
        factors=matrix.factors,
        block_size=size // matrix.bases.shape[1],
        encoding=Constant(matrix.encoding),
        out=out,
    )
    return [Launch(_list_active, 1, 4, lists)], [Launch(_sparse_product, strips, _BLOCK_ROWS, product)]


def _list_active(task, args):
    for row in range(task.first_row, task.end_row):
        values, places, starts = args.inputs[row], args.places[row], args.starts[row]
        count = 0
        for span in range(args.spans):
            first = span * _SPAN
            mask = bitmask(load(values + first, _SPAN_VECTORS) != 0.0)  # which holds for NaN
            if args.size - first < _SPAN:
                mask &= (1 << args.size - first) - 1
            args.masks[row][span] = mask
            starts[span] = count
            while mask:
                place = lowest_bit(mask)
                mask &= mask - 1
                values[count] = values[first + place]
                places[count] = place
                count += 1
        starts[args.spans] = count


def _sparse_product(task, args):
    widened, totals = task.scratch, task.scratch + _SPAN * STRIP
    for row in range(task.first_row, task.end_row):
        for piece in range(0, STRIP, PIECE):
            target = args.out[row] + task.part * STRIP + piece
            store(totals + (row - task.first_row) * STRIP + piece, load(target, PIECE_VECTORS))

    for span in range(args.spans):
        if span + 2 < args.spans:
            _prefetch_span(task, args, span + 2)
        _widen_span(task, args, span, widened)
        for row in range(task.first_row, task.end_row):
            values, places, starts = args.inputs[row], args.places[row], args.starts[row]
            for piece in range(0, STRIP, PIECE):
                kept = totals + (row - task.first_row) * STRIP + piece
                total = load(kept, PIECE_VECTORS)
                for entry in range(starts[span], starts[span + 1]):
                    total = fma(load(widened + places[entry] * STRIP + piece, PIECE_VECTORS), values[entry], total)
                store(kept, total)

    for row in range(task.first_row, task.end_row):
        for piece in range(0, STRIP, PIECE):
            target = args.out[row] + task.part * STRIP + piece
            store(target, load(totals + (row - task.first_row) * STRIP + piece, PIECE_VECTORS))


@inline
def _active_in_any_row(task, args, span):
    mask = 0
    for row in range(task.first_row, task.end_row):
        mask |= args.masks[row][span]
    return mask


@inline
def _prefetch_span(task, args, span):
    encoding = args.encoding
    mask = _active_in_any_row(task, args, span)
    while mask:
        codes = args.codes[task.part][span * _SPAN + lowest_bit(mask)]
        mask &= mask - 1
        for line in range(0, STRIP * encoding.bits // 8, CACHE_LINE):
            prefetch(codes + line)
    factors = args.factors[task.part][span * _SPAN // encoding.group][0]
    for line in range(0, _SPAN // encoding.group * encoding.kinds * STRIP * encoding.factor_bytes, CACHE_LINE):
        prefetch(factors + line)


@inline
def _widen_span(task, args, span, widened):
    encoding = args.encoding
    active = _active_in_any_row(task, args, span)
    for start in range(0, _SPAN, encoding.group):
        group_mask = active & (1 << encoding.group) - 1 << start
        if not group_mask:
            continue
        first = span * _SPAN + start
        bases, factors = (
            args.bases[task.part][first // args.block_size],
            args.factors[task.part][first // encoding.group],
        )
        for piece in range(0, STRIP, PIECE):
            scale = _group_value(encoding, bases, factors, 0, piece)
            minimum = (
                _group_value(encoding, bases, factors, 1, piece) if encoding.has_minimums else scale * -encoding.zero
            )
            mask = group_mask
            while mask:
                place = lowest_bit(mask)
                mask &= mask - 1
                codes = args.codes[task.part][span * _SPAN + place] + piece * encoding.bits // 8
                target = widened + place * STRIP + piece
                if encoding.bits == 16:
                    store(target, load(as_float16(codes), PIECE_VECTORS))
                else:
                    store(target, fma(to_float(_unpack(codes, encoding.bits)), scale, minimum))


@inline
def _group_value(encoding, bases, factors, kind, piece):
    """Return a piece's scales (kind 0) or minimums (kind 1)."""
    base = load_level(bases[kind] + piece * encoding.base_bytes, encoding.base_bytes, PIECE_VECTORS)
    return base * load_level(factors[kind] + piece * encoding.factor_bytes, encoding.factor_bytes, PIECE_VECTORS)


@inline
def _unpack(codes, bits):
    """Return one input's codes for a piece."""
    if bits == 8:
        return load(codes, PIECE_VECTORS)
    vector = arange(PIECE_VECTORS) >> _LANE_BITS
    unpacked = (load(as_int32(codes)) >> vector * 4) & 15
    if bits == 5:
        unpacked |= ((load(codes + 4 * LANES) >> vector) & 1) << 4
    if bits == 6:
        unpacked |= ((load(as_uint16(codes + 4 * LANES)) >> vector * 2) & 3) << 4
    return unpacked

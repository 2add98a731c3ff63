"""out += inputs @ matrixᵀ for the channel mix, where about nine inputs in ten are zero.

The first stage lists each row's *active* inputs. In the second, a task takes a strip of outputs and a block of rows.
A few rows each go down their own list, and so read a tenth of the matrix. Many rows go through the inputs together, a
*span* at a time, and share the work of widening its weights to float32. Both add the same terms in the same order.
The inputs are not rounded, which suits the outliers that relu² makes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.arguments import Constant
from rwkv7.kernels.cpu.buffers import Floats, check_room, round_up
from rwkv7.kernels.cpu.compiler import inline
from rwkv7.kernels.cpu.pointers import as_float16, as_int32, as_uint16, load, prefetch, store
from rwkv7.kernels.cpu.program import Launch, Stage
from rwkv7.kernels.cpu.simd import arange, bitmask, fma, lowest_bit, to_float
from rwkv7.kernels.cpu.sparse_layout import PIECE, PIECE_VECTORS, STRIP, Strips
from rwkv7.kernels.cpu.target import CACHE_LINE, LANES
from rwkv7.kernels.cpu.weight_format import load_level

_SPAN = 64  # inputs, a bit for each
_SPAN_VECTORS, _STRIP_VECTORS = _SPAN // LANES, STRIP // LANES
_BLOCK_ROWS = 128
_FEW_ROWS = 7
_AHEAD = 16  # active inputs between the one in use and the one being fetched
_LANE_BITS = LANES.bit_length() - 1


class ActiveInputs(NamedTuple):
    """Room for the lists. The active values themselves are moved to the front of their rows."""

    masks: NDArray[np.int64]  # (rows, spans)
    starts: NDArray[np.int32]  # (rows, spans + 1): where each span begins in its row's list
    indices: NDArray[np.int32]  # (rows, inputs and more): the list, which is read `_AHEAD` entries past its end

    @classmethod
    def allocate(cls, rows: int, inputs: int) -> "ActiveInputs":
        spans = round_up(inputs, _SPAN) // _SPAN
        indices = np.zeros((rows, spans * _SPAN + _AHEAD), np.int32)
        return cls(np.zeros((rows, spans), np.int64), np.zeros((rows, spans + 1), np.int32), indices)


def add_sparse(inputs: Floats, matrix: Strips, out: Floats, active: ActiveInputs) -> tuple[Stage, Stage]:
    """Return the two stages, which overwrite `inputs`."""
    strips, size, _ = matrix.codes.shape
    spans = round_up(size, _SPAN) // _SPAN
    check_room(inputs, spans * _SPAN)
    check_room(active.indices, size + _AHEAD)
    check_room(out, strips * STRIP)
    lists = active._asdict() | {"inputs": inputs, "size": size, "spans": spans}
    product = Launch(
        _sparse_product, strips, _BLOCK_ROWS,
        codes=matrix.codes, bases=matrix.bases, factors=matrix.factors, out=out, **lists,
        block_size=size // matrix.bases.shape[1], encoding=Constant(matrix.encoding),
    )  # fmt: skip
    return [Launch(_list_active, 1, 4, **lists)], [product]


def _list_active(task, args):
    for row in range(task.first_row, task.end_row):
        values, indices, starts = args.inputs[row], args.indices[row], args.starts[row]
        count = 0
        for span in range(args.spans):
            first = span * _SPAN
            mask = bitmask(load(values + first, _SPAN_VECTORS) != 0.0)  # which holds for NaN
            if args.size - first < _SPAN:
                mask &= (1 << args.size - first) - 1
            args.masks[row][span] = mask
            starts[span] = count
            while mask:
                index = first + lowest_bit(mask)
                mask &= mask - 1
                values[count] = values[index]
                indices[count] = index
                count += 1
        starts[args.spans] = count


def _sparse_product(task, args):
    if task.end_row - task.first_row > _FEW_ROWS:
        _add_rows_together(task, args)
        return
    for row in range(task.first_row, task.end_row):
        for piece in range(0, STRIP, PIECE):
            _add_row(task, args, row, piece)


@inline
def _add_row(task, args, row, piece):
    encoding, codes = args.encoding, args.codes[task.part]
    values, indices, count = args.inputs[row], args.indices[row], args.starts[row][args.spans]
    target = args.out[row] + task.part * STRIP + piece
    total = load(target, PIECE_VECTORS)
    entry = 0
    while entry < count:
        scale, minimum, group_end = _load_group(task, args, indices[entry], piece)
        while entry < count and indices[entry] < group_end:
            upcoming = indices[entry + _AHEAD]
            for line in range(0, STRIP * encoding.bits // 8, CACHE_LINE):
                prefetch(codes[upcoming] + line)
            total = fma(_widen(codes[indices[entry]], piece, encoding.bits, scale, minimum), values[entry], total)
            entry += 1
    store(target, total)


@inline
def _add_rows_together(task, args):
    widened, totals = task.scratch, task.scratch + (_SPAN - task.first_row) * STRIP
    for row in range(task.first_row, task.end_row):
        store(totals + row * STRIP, load(args.out[row] + task.part * STRIP, _STRIP_VECTORS))
    for span in range(args.spans):
        _widen_span(task, args, span, widened)
        for row in range(task.first_row, task.end_row):
            values, indices, starts = args.inputs[row], args.indices[row], args.starts[row]
            for piece in range(0, STRIP, PIECE):
                total = load(totals + row * STRIP + piece, PIECE_VECTORS)
                for entry in range(starts[span], starts[span + 1]):
                    weights = load(widened + (indices[entry] - span * _SPAN) * STRIP + piece, PIECE_VECTORS)
                    total = fma(weights, values[entry], total)
                store(totals + row * STRIP + piece, total)
    for row in range(task.first_row, task.end_row):
        store(args.out[row] + task.part * STRIP, load(totals + row * STRIP, _STRIP_VECTORS))


@inline
def _widen_span(task, args, span, widened):
    """Widen the weights of the span's inputs that are active in any of the task's rows."""
    codes, first = args.codes[task.part], span * _SPAN
    active = 0
    for row in range(task.first_row, task.end_row):
        active |= args.masks[row][span]
    for piece in range(0, STRIP, PIECE):
        mask = active
        while mask:
            scale, minimum, group_end = _load_group(task, args, first + lowest_bit(mask), piece)
            while mask and first + lowest_bit(mask) < group_end:
                place = lowest_bit(mask)
                mask &= mask - 1
                for line in range(0, STRIP * args.encoding.bits // 8, CACHE_LINE):
                    prefetch(codes[first + _SPAN + place] + line)
                weights = _widen(codes[first + place], piece, args.encoding.bits, scale, minimum)
                store(widened + place * STRIP + piece, weights)


@inline
def _load_group(task, args, index, piece):
    """Return a piece's scales and minimums for the input `index`, and the first input that has others."""
    encoding = args.encoding
    block, group = index // args.block_size, index // encoding.group
    bases, factors = args.bases[task.part][block], args.factors[task.part][group]
    scale = _group_value(encoding, bases[0], factors[0], piece)
    minimum = _group_value(encoding, bases[1], factors[1], piece) if encoding.has_minimums else scale * -encoding.zero
    return scale, minimum, (group + 1) * encoding.group if encoding.factor_bytes else (block + 1) * args.block_size


@inline
def _group_value(encoding, bases, factors, piece):
    base = load_level(bases + piece * encoding.base_bytes, encoding.base_bytes, PIECE_VECTORS)
    return base * load_level(factors + piece * encoding.factor_bytes, encoding.factor_bytes, PIECE_VECTORS)


@inline
def _widen(codes, piece, bits, scale, minimum):
    """Return one input's weights for a piece."""
    codes += piece * bits // 8
    if bits == 16:
        return load(as_float16(codes), PIECE_VECTORS)
    if bits == 8:
        return fma(to_float(load(codes, PIECE_VECTORS)), scale, minimum)
    vector = arange(PIECE_VECTORS) >> _LANE_BITS
    unpacked = (load(as_int32(codes)) >> vector * 4) & 15
    if bits == 5:
        unpacked |= ((load(codes + 4 * LANES) >> vector) & 1) << 4
    if bits == 6:
        unpacked |= ((load(as_uint16(codes + 4 * LANES)) >> vector * 2) & 3) << 4
    return fma(to_float(unpacked), scale, minimum)

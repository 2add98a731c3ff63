"""x[row] = table[token], from a table in the order that it was loaded in."""

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.buffers import Floats, check_room
from rwkv7.kernels.cpu.compiler import inline
from rwkv7.kernels.cpu.pointers import as_int32, load, load_column, store
from rwkv7.kernels.cpu.program import Launch
from rwkv7.kernels.cpu.simd import arange, to_float
from rwkv7.kernels.cpu.target import LANES
from rwkv7.kernels.cpu.weight_format import RUN, GroupedLike, GroupValuesLike

_BLOCK_ROWS = 4


def embed(
    table: NDArray[np.float16] | GroupedLike, tokens: NDArray[np.int32], x: Floats, *, signed: bool = False
) -> Launch:
    """The caller has to check the tokens' range. Eight-bit codes may be `signed` in place of having 128 added."""
    vocab, width = table.shape
    check_room(x, width)
    if isinstance(table, np.ndarray):
        return Launch(_embed_floats, 1, _BLOCK_ROWS, table=table, tokens=tokens, x=x, width=width)

    def multipliers(values: GroupValuesLike) -> NDArray[np.int8]:
        groups = width // table.group_size
        ones = np.broadcast_to(np.ones(groups, np.int8), (vocab, groups))
        return ones if values.multipliers is None else values.multipliers

    bits = table.packed.shape[2] * 8 // RUN
    minimums = table.minimums or table.scales
    zero = 0 if table.minimums else 1 << bits - 1
    return Launch(
        _embed_codes, 1, _BLOCK_ROWS,
        packed=table.packed, bits=bits, flip=128 * signed, zero=zero, has_minimums=table.minimums is not None,
        scales=table.scales.bases, scale_multipliers=multipliers(table.scales),
        minimums=minimums.bases, minimum_multipliers=multipliers(minimums),
        group_size=table.group_size, block_size=width // table.scales.bases.shape[1], tokens=tokens, x=x, width=width,
    )  # fmt: skip


def _embed_floats(task, args):
    for row in range(task.first_row, task.end_row):
        for column in range(0, args.width, LANES):
            store(args.x[row] + column, load(args.table[args.tokens[row]] + column))


def _embed_codes(task, args):
    for row in range(task.first_row, task.end_row):
        token = args.tokens[row]
        for column in range(0, args.width, LANES):
            block, group = column // args.block_size, column // args.group_size
            codes = _unpack(args.packed[token][column // RUN], column % RUN, args.bits) ^ args.flip
            scale = load_column(args.scales[token] + block, 1, 0) * args.scale_multipliers[token][group]
            x = to_float(codes - args.zero) * scale
            if args.has_minimums:
                x += load_column(args.minimums[token] + block, 1, 0) * args.minimum_multipliers[token][group]
            store(args.x[row] + column, x)


@inline
def _unpack(run, first, bits):
    """Return the codes of a run's inputs from `first` on."""
    if bits == 8:
        return load(run + first)
    half, place = first // 16, arange(1) + first % 16
    codes = (load(run + first % 16) >> 4 * half) & 15
    byte, quad = place & 3, place >> 2
    if bits == 5:
        codes |= ((as_int32(run)[4] >> byte * 8 + quad + 4 * half) & 1) << 4
    if bits == 6:
        codes |= ((as_int32(run)[4 + half] >> byte * 8 + quad * 2) & 3) << 4
    return codes

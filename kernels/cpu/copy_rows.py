"""out[row] = x[row], within a program."""

from rwkv7.kernels.cpu.buffers import Floats, check_room
from rwkv7.kernels.cpu.pointers import load, store
from rwkv7.kernels.cpu.program import Launch
from rwkv7.kernels.cpu.target import LANES

_BLOCK_ROWS = 16


def copy_rows(x: Floats, out: Floats) -> Launch:
    """The width is that of `out`, and a whole number of vectors."""
    check_room(x, out.shape[1])
    return Launch(_copy_rows, 1, _BLOCK_ROWS, x=x, out=out, width=out.shape[1])


def _copy_rows(task, args):
    for row in range(task.first_row, task.end_row):
        for column in range(0, args.width, LANES):
            store(args.out[row] + column, load(args.x[row] + column))

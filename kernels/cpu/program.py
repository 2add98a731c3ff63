"""Launches of kernels, joined into a program that runs without Python between them.

A launch is a grid of tasks: parts (of the outputs, say) × blocks of rows. The launches of a *stage* are independent of
each other, and a stage starts when all tasks of the one before are done. Threads claim tasks in order, many at first
and then fewer, so a stage should list its launches from the smallest tasks to the largest.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rwkv7.kernels.cpu.arguments import encode
from rwkv7.kernels.cpu.compiler import Function, address
from rwkv7.kernels.cpu.tasks import TASK, table_entry
from rwkv7.kernels.cpu.threads import thread_pool

ALL_ROWS = 2**31  # as a launch's `block_rows`


class Launch:
    """A call of `kernel(task, args)` for each part and each block of rows. `arguments.py` says what `args` can hold."""

    def __init__(self, kernel: Callable[..., None], parts: int, block_rows: int, /, **arguments: Any) -> None:
        self.parts, self.block_rows = parts, block_rows
        record, self.words = encode(arguments)
        self.function = Function(kernel, (TASK, record))
        self._arguments = arguments  # the words hold only the arrays' addresses


Stage = Sequence[Launch]


class Program:
    """Stages with their kernels compiled. It keeps their arrays alive."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages
        words = []
        for stage in stages:
            for number, launch in enumerate(stage, 1):
                code = address(launch.function)
                words += table_entry(
                    code, launch.parts, launch.block_rows, launch.words, ends_stage=number == len(stage)
                )
        self._table = np.array([*words, 0], np.int64)
        self._address = self._table.ctypes.data
        thread_pool()  # which has its own code to compile

    def run(self, rows: int, threads: int = 1) -> None:
        """Run on the first `rows` rows of the arrays, which must have as many. Blocks until all tasks are done."""
        if rows:
            thread_pool().run(self._address, rows, threads)

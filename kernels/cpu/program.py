"""Running a list of launches on several threads, without Python between them.

A launch is a grid of tasks: parts (of the outputs, say) × blocks of rows. The launches of a *stage* are independent,
and a stage starts when all tasks before it are done. Every thread walks through the same list and claims tasks as it
goes. Threads wait for tasks, never for each other, so one that the system has put aside delays the rest only if it
holds a task. They then sleep, which frees a core for it.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from rwkv7.kernels.cpu.arguments import Record, encode
from rwkv7.kernels.cpu.buffers import aligned_zeros
from rwkv7.kernels.cpu.compiler import Function, address
from rwkv7.kernels.cpu.pointers import Pointer
from rwkv7.kernels.cpu.target import CACHE_LINE, IS_ARM, IS_X86
from rwkv7.kernels.cpu.tiles import I32, call, operation

ALL_ROWS = 2**31  # as a launch's `block_rows`

_SCRATCH_FLOATS = 2**17  # that a task may use as it likes
_TASK = Record(part=types.int64, first_row=types.int64, end_row=types.int64, scratch=Pointer(types.float32))
_CODE, _PARTS, _BLOCK_ROWS, _STARTS_STAGE, _ARGUMENTS = range(5)  # a launch's words in the table
_COUNTER_STRIDE = CACHE_LINE // 8
_SPINS = 4096  # about a tenth of a millisecond
_NAP_SECONDS = 20e-6


class Launch:
    """A call of `kernel(task, args)` for each part and each block of rows. `arguments.py` says what `args` can hold."""

    def __init__(self, kernel: Callable[..., None], parts: int, block_rows: int, /, **arguments: Any) -> None:
        self.parts, self.block_rows = parts, block_rows
        record, self.words = encode(arguments)
        self.function = Function(kernel, (_TASK, record))
        self._arguments = arguments  # the words hold only the arrays' addresses


Stage = Sequence[Launch]


class Program:
    """Stages with their kernels compiled. It keeps their arrays alive."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._launches = [launch for stage in stages for launch in stage]
        starts = [index == 0 for stage in stages for index in range(len(stage))]
        most_words = max(len(launch.words) for launch in self._launches)
        self._table = np.zeros((len(self._launches), _ARGUMENTS + most_words), np.int64)
        for index, launch in enumerate(self._launches):
            entry = [address(launch.function), launch.parts, launch.block_rows, starts[index], *launch.words]
            self._table[index, : len(entry)] = entry
        self._run_tasks = _RUN_TASKS_PROTOTYPE(address(_RUN_TASKS))
        self._table_arguments = (self._table.ctypes.data, *self._table.shape)

    def run(self, rows: int, threads: int = 1) -> None:
        """Run on the first `rows` rows of the arrays, which must have as many. Blocks until all tasks are done."""
        counters = (ctypes.c_int64 * (_COUNTER_STRIDE * (len(self._launches) + 1)))()

        def work() -> None:
            arguments = (*self._table_arguments, ctypes.addressof(counters), rows, threads, _scratch.address)
            finished = ctypes.c_bool()
            while True:
                self._run_tasks(ctypes.addressof(finished), 0, *arguments)  # which releases the interpreter lock
                if finished:
                    return
                time.sleep(_NAP_SECONDS)

        _helpers.share(work, threads - 1)
        work()


class _Scratch(threading.local):
    def __init__(self) -> None:
        self._memory = aligned_zeros((_SCRATCH_FLOATS,), np.float32)
        self.address = self._memory.ctypes.data


class _Helpers:
    """The process's one pool of threads. A caller works too, so it finishes even while they serve other callers."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._requests: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0

    def share(self, work: Callable[[], None], helpers: int) -> None:
        with self._lock:
            while self._started < helpers:
                threading.Thread(target=self._serve, name="rwkv7-cpu", daemon=True).start()
                self._started += 1
        for _ in range(helpers):
            self._requests.put(work)

    def _serve(self) -> None:
        while True:
            self._requests.get()()


_scratch, _helpers = _Scratch(), _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.reset)  # a child has none of its parent's threads


def _run_tasks(table, launches, launch_words, counters, rows, threads, scratch):
    """Claim and run tasks. Return whether all are done. After a long wait it gives up, and is called again."""
    done = counters + launches * _COUNTER_STRIDE
    earlier_tasks = 0
    for index in range(launches + 1):
        launch = table + index * launch_words
        if index == launches or launch[_STARTS_STAGE]:
            spins = 0
            while _read(done) < earlier_tasks:
                spins += 1
                if spins > _SPINS:
                    return False
                _pause()
        if index == launches:
            break

        parts, block_rows = launch[_PARTS], launch[_BLOCK_ROWS]
        tasks = parts * ((rows + block_rows - 1) // block_rows)
        earlier_tasks += tasks
        claimed = counters + index * _COUNTER_STRIDE
        finished = 0
        unclaimed = tasks - _read(claimed)
        while unclaimed > 0:
            # Long runs of tasks read memory in order. They shorten toward the end, so that all finish together.
            share = max(unclaimed // (2 * threads), 1)
            first = _add(claimed, share)
            for task in range(first, min(first + share, tasks)):
                first_row = task // parts * block_rows
                end_row = min(first_row + block_rows, rows)
                _call_kernel(launch[_CODE], (task % parts, first_row, end_row, scratch), launch + _ARGUMENTS)
                finished += 1
            unclaimed = tasks - _read(claimed)
        if finished:
            _add(done, finished)
    return True


_WORDS, _INT = Pointer(types.int64), types.int64
_RUN_TASKS = Function(_run_tasks, (_WORDS, _INT, _INT, _WORDS, _INT, _INT, _INT))
_RUN_TASKS_PROTOTYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (2 + len(_RUN_TASKS.argument_types)))


@operation
def _call_kernel(_, code, task, arguments):
    def codegen(context, builder, signature, operands):
        words = operands[2].type
        with builder.goto_entry_block():
            task_words = builder.alloca(operands[1].type)
            result, exception = builder.alloca(words.pointee), builder.alloca(words.pointee)
        builder.store(operands[1], task_words)
        kernel = builder.inttoptr(operands[0], ir.FunctionType(I32, [words] * 4).as_pointer())
        builder.call(kernel, [result, exception, builder.bitcast(task_words, words), operands[2]])

    return types.void(code, types.UniTuple(types.int64, len(_TASK.fields)), arguments), codegen


@operation
def _read(_, counter):
    """Read a counter, and see all that was written before it was added to."""
    return types.int64(counter), lambda _, builder, __, operands: builder.load_atomic(operands[0], "acquire", 8)


@operation
def _add(_, counter, amount):
    """Add to a counter, and return what it was."""

    def codegen(context, builder, signature, operands):
        return builder.atomic_rmw("add", *operands, "acq_rel")

    return types.int64(counter, types.int64), codegen


@operation
def _pause(_):
    """Tell the processor that this thread spins."""

    def codegen(context, builder, signature, operands):
        if IS_X86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif IS_ARM:
            call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))  # `yield` takes no time on most cores

    return types.void(), codegen

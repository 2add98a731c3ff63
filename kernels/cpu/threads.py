"""The process's one pool of threads. They spin in compiled code while there is work, and sleep in Python otherwise."""

import os
import threading
import time

import numpy as np

from rwkv7.kernels.cpu.buffers import Floats, aligned_zeros
from rwkv7.kernels.cpu.compiler import entry_point
from rwkv7.kernels.cpu.tasks import BOARD_WORDS, RUN_TASKS, SCRATCH_FLOATS, START_PROGRAM

_NAP_SECONDS = 20e-6


class ThreadPool:
    """Runs one program at a time, on the calling thread and its helpers."""

    def __init__(self) -> None:
        self._start_program, self._run_tasks = entry_point(START_PROGRAM), entry_point(RUN_TASKS)
        self._memory = aligned_zeros((BOARD_WORDS,), np.int64, alignment=128), _scratch()
        self._board, self._scratch = (array.ctypes.data for array in self._memory)
        self._wakers: list[threading.Event] = []
        self._lock = threading.Lock()

    def run(self, table: int, rows: int, threads: int) -> None:
        with self._lock:
            for rank in range(len(self._wakers) + 1, threads):
                waker = threading.Event()
                threading.Thread(target=self._help, args=(rank, waker), name=f"rwkv7-cpu-{rank}", daemon=True).start()
                self._wakers.append(waker)
            try:
                self._start_program(self._board, table, rows, threads)
                for waker in self._wakers[: threads - 1]:
                    waker.set()
                self._work(0, self._scratch)
            except BaseException:  # such as Ctrl-C: the helpers must be done before the program's memory is let go
                self._work(0, self._scratch)
                raise

    def _help(self, rank: int, waker: threading.Event) -> None:
        scratch = _scratch()
        while waker.wait():
            waker.clear()
            self._work(rank, scratch.ctypes.data)

    def _work(self, rank: int, scratch: int) -> None:
        while self._run_tasks(self._board, rank, scratch):
            time.sleep(_NAP_SECONDS)


def _scratch() -> Floats:
    return aligned_zeros((SCRATCH_FLOATS,), np.float32)


_pools: dict[int, ThreadPool] = {}  # by process, because a forked child has none of its parent's threads


def thread_pool() -> ThreadPool:
    process = os.getpid()
    return _pools.get(process) or _pools.setdefault(process, ThreadPool())

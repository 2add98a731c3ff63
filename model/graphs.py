"""Replaying a function's launches from CUDA graphs."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import torch

Size = TypeVar("Size")


class Graphs(Generic[Size]):
    """Calls `run(size)`, from a graph if one was captured for that size.

    `run` must work on buffers that never move, and allocate nothing.
    """

    def __init__(self, run: Callable[[Size], None]) -> None:
        self._run = run
        self._graphs: dict[Size, torch.cuda.CUDAGraph] = {}

    def __call__(self, size: Size) -> None:
        if graph := self._graphs.get(size):
            graph.replay()
        else:
            self._run(size)

    def capture(self, sizes: Iterable[Size]) -> None:
        """Runs each size twice, so the buffers must hold input that does no harm."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _no_garbage_collection():
            for size in sizes:
                self._run(size)  # compiles what is new
                graph = self._graphs[size] = torch.cuda.CUDAGraph()
                # `torch.cuda.graph` would collect garbage and empty the allocator's cache each time.
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self._run(size)
                finally:
                    graph.capture_end()
                graph.replay()  # the first replay uploads the graph, which no request should wait for
        stream.synchronize()


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing an earlier model's graphs would break a capture that is under way."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()

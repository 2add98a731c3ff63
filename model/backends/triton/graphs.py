"""Replaying a function's launches from CUDA graphs."""

import contextlib
import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

log = logging.getLogger(__name__)

Size = TypeVar("Size")

_PROGRESS_SECONDS = 5


def capture_graphs(run: Callable[[Size], None], sizes: Sequence[Size]) -> Callable[[Size], None]:
    """Capture `run(size)` for each size, and return a function that replays a size's graph.

    `run` must work on buffers that never move, and allocate nothing. It really runs twice for each size, so the
    buffers must hold input that does no harm.
    """
    graphs: dict[Size, torch.cuda.CUDAGraph] = {}
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), _no_garbage_collection():
        for size in with_progress(sizes):
            run(size)  # compiles what is new
            graph = graphs[size] = torch.cuda.CUDAGraph()
            # `torch.cuda.graph` would collect garbage and empty the allocator's cache each time.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                run(size)
            finally:
                graph.capture_end()
            graph.replay()  # the first replay uploads the graph, which no request should wait for
    stream.synchronize()

    def replay(size: Size) -> None:
        if size in graphs:
            graphs[size].replay()
        else:
            run(size)

    return replay


@contextlib.contextmanager
def alongside(stream: torch.cuda.Stream | None, launch: Callable[[], None]) -> Iterator[None]:
    """Run what `launch` launches at the same time as the body's launches. Without a stream, it follows them."""
    if stream is None:
        yield
        launch()
        return
    stream.wait_stream(torch.cuda.current_stream())
    yield
    with torch.cuda.stream(stream):
        launch()
    torch.cuda.current_stream().wait_stream(stream)


def with_progress(sizes: Sequence[Size]) -> Iterator[Size]:
    """Yield the sizes, and log every few seconds how many are done."""
    reported = time.monotonic()
    for done, size in enumerate(sizes):
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            log.info("Compiling kernels and capturing graphs: %d of %d batch sizes", done, len(sizes))
            reported = time.monotonic()
        yield size


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Hold off the collector: freeing an earlier model's graphs would break a capture that is under way."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()

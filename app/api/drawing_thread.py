"""The thread that draws a progress bar, for the Python API and the command line."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def drawing_thread(draw: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `draw` on a thread while the block lasts. It has to return once its event is set."""
    ended = threading.Event()
    thread = threading.Thread(target=draw, args=(ended,), name="rwkv7-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()

"""Threads for work that the engine's loop must not wait for."""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
Callback = Callable[[], None]


class BackgroundPool:
    """A thread pool that hands each result back to the loop, through `post`.

    Unlike `concurrent.futures`, it still works while the program exits, which is when states are written.
    """

    def __init__(self, name: str, count: int, post: Callable[[Callback], None]) -> None:
        self._tasks: SimpleQueue[Callable[[], Callback] | None] = SimpleQueue()
        self._post = post
        self._threads = [threading.Thread(target=self._serve, name=f"rwkv7-{name}", daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def run(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """Run `work` on a thread, and `then` in the loop with its result. If `work` raises, the engine stops."""
        self._tasks.put(lambda: partial(then, work()))

    def close(self) -> None:
        """Block until all the queued work is done."""
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while task := self._tasks.get():
            try:
                self._post(task())
            except Exception as error:  # noqa: BLE001  (raised again in the loop)
                self._post(partial(_raise, error))


def _raise(error: Exception) -> None:
    raise error

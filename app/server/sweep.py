"""One timer for the periodic work of all requests. A timer for each would cost a busy server more than the work."""

import asyncio
from collections.abc import Callable


class Sweep:
    """Calls each of its callbacks every `interval` seconds, in the event loop that added them."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._callbacks: set[Callable[[], None]] = set()
        self._scheduled = False

    def add(self, callback: Callable[[], None]) -> None:
        self._callbacks.add(callback)
        if not self._scheduled:
            self._schedule()

    def discard(self, callback: Callable[[], None]) -> None:
        self._callbacks.discard(callback)

    def _schedule(self) -> None:
        self._scheduled = True
        asyncio.get_running_loop().call_later(self._interval, self._run)

    def _run(self) -> None:
        self._scheduled = False
        if self._callbacks:
            self._schedule()
        for callback in list(self._callbacks):
            callback()

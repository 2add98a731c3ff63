"""Waking many tasks as an engine reports, at the price of one wake-up of their event loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

# A pass of the loop accepts one connection and moves each new request on by one stage. Serving every stream in one
# pass would make newcomers wait for that many times over.
_EVENTS_PER_PASS = 32


class Waker:
    """Sets events of one event loop from any thread, in the order asked.

    An engine step updates hundreds of streams. `call_soon_threadsafe` for each would cost more than their events do.
    """

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._queued: set[asyncio.Event] = set()
        self._scheduled = False

    def setter(self, event: asyncio.Event) -> Callable[[], None]:
        """`event.set` for any thread. Call this in the event loop."""
        loop = asyncio.get_running_loop()

        def wake() -> None:
            if event in self._queued:
                return
            self._queued.add(event)
            self._due.append(event)
            if not self._scheduled:
                self._scheduled = True
                with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits any more
                    loop.call_soon_threadsafe(self._set_due)

        return wake

    def _set_due(self) -> None:
        # Lowered first: an event added from here on is either seen below or schedules another call.
        self._scheduled = False
        for _ in range(min(len(self._due), _EVENTS_PER_PASS)):
            event = self._due.popleft()
            self._queued.discard(event)
            event.set()
        if self._due and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._set_due)

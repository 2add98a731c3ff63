"""The two ways in which a generation waits for the engine: by blocking a thread, or in an event loop."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Protocol, TypeVar
from weakref import WeakKeyDictionary

from rwkv7 import offload

T = TypeVar("T")

# A pass of the loop accepts one connection and moves each new request on by one stage. Serving every stream in one
# pass would make newcomers wait for that many times over.
_WAKEUPS_PER_PASS = 32


class Waiter(Protocol):
    def wake(self) -> None:
        """End the present or the next `wait`. Any thread may call this."""

    async def wait(self) -> None: ...

    async def run(self, work: Callable[[], None]) -> None:
        """Do work that may be slow."""


class ThreadWaiter:
    """Blocks its thread and never suspends, so a coroutine that uses it runs to its end in `complete`."""

    def __init__(self) -> None:
        self._woken = threading.Event()

    def wake(self) -> None:
        if not self._woken.is_set():  # which spares most tokens the event's lock
            self._woken.set()

    async def wait(self) -> None:
        self._woken.wait()
        self._woken.clear()

    async def run(self, work: Callable[[], None]) -> None:
        work()


def complete(coroutine: Coroutine[None, None, T]) -> T:
    """Run a coroutine that never suspends, without an event loop."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise RuntimeError("the coroutine suspended")


class LoopWaiter:
    """Waits in the event loop that is running when it is made."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        if self._loop not in _wakeups:
            _wakeups[self._loop] = _Wakeups()
        self._wakeups = _wakeups[self._loop]

    def wake(self) -> None:
        self._wakeups.add(self._woken, self._loop)

    async def wait(self) -> None:
        await self._woken.wait()
        self._woken.clear()

    async def run(self, work: Callable[[], None]) -> None:
        await offload.run(work)


class _Wakeups:
    """Sets the events of one loop from any thread, in the order asked.

    An engine step updates hundreds of streams. `call_soon_threadsafe` for each would cost more than their events do.
    """

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._queued: set[asyncio.Event] = set()
        self._scheduled = False

    def add(self, event: asyncio.Event, loop: asyncio.AbstractEventLoop) -> None:
        if event in self._queued:
            return
        self._queued.add(event)
        self._due.append(event)
        if not self._scheduled:
            self._scheduled = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits any more
                loop.call_soon_threadsafe(self._set_due)

    def _set_due(self) -> None:
        # Lowered first: an event added from here on is either seen below or schedules another call.
        self._scheduled = False
        for _ in range(min(len(self._due), _WAKEUPS_PER_PASS)):
            event = self._due.popleft()
            self._queued.discard(event)
            event.set()
        if self._due and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._set_due)


_wakeups: WeakKeyDictionary[asyncio.AbstractEventLoop, _Wakeups] = WeakKeyDictionary()

"""The two ways in which a generation waits for the engine: by blocking a thread, or in an event loop."""

import asyncio
import contextlib
import heapq
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Protocol, TypeVar
from weakref import WeakKeyDictionary

from rwkv7 import thread_offload

T = TypeVar("T")

# A pass of the loop accepts one connection and moves each new request on by one stage. So a pass serves few streams,
# which lets a crowd in quickly while their tokens pile up into larger events. It serves more of those that are late.
_WAKEUPS_PER_PASS, _LATE_WAKEUPS_PER_PASS = 4, 128
_LATE_SECONDS = 0.055  # since a stream was last served


class Waiter(Protocol):
    def wake(self) -> None:
        """End the present or the next `wait`. Any thread may call this."""

    def wait(self) -> Awaitable[None]: ...

    def run(self, work: Callable[[], None]) -> Awaitable[None]:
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
    """Waits in the event loop that is running when it is made, on a bare future: this runs for every streamed event."""

    def __init__(self) -> None:
        self.last_resumed = -math.inf  # so a first token goes before all else
        self._loop = asyncio.get_running_loop()
        self._future: asyncio.Future[None] | None = None  # of the present wait
        self._is_queued = False
        self._is_woken = False  # since the last wait ended
        if self._loop not in _wakeups:
            _wakeups[self._loop] = _Wakeups()
        self._wakeups = _wakeups[self._loop]

    def wake(self) -> None:
        if self._is_queued:
            return
        self._is_queued = True
        wakeups = self._wakeups
        wakeups.woken.append(self)
        if not wakeups.scheduled:
            wakeups.scheduled = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits any more
                self._loop.call_soon_threadsafe(wakeups.resume_due)

    def wait(self) -> Awaitable[None]:
        future = self._future = self._loop.create_future()
        if self._is_woken:
            self._is_woken = False
            future.set_result(None)
        return future

    def resume(self, now: float) -> None:
        """End the present or the next `wait`, from the loop's own thread."""
        self.last_resumed = now
        self._is_queued = False
        if self._future and not self._future.done():
            self._future.set_result(None)
        else:
            self._is_woken = True

    def run(self, work: Callable[[], None]) -> Awaitable[None]:
        return thread_offload.run(work)


class _Wakeups:
    """The waiters of one loop that have been woken. Those that were resumed longest ago go first.

    An engine step updates hundreds of streams. `call_soon_threadsafe` for each would cost more than their events do.
    """

    def __init__(self) -> None:
        self.woken: deque[LoopWaiter] = deque()  # any thread may add to it
        self.scheduled = False
        self._due: list[tuple[float, int, LoopWaiter]] = []  # a heap
        self._order = itertools.count()  # so that first tokens go in the order of their arrival

    def resume_due(self) -> None:
        # Lowered first: a waiter added from here on is either seen below or schedules another call.
        self.scheduled = False
        due, now = self._due, time.monotonic()
        for _ in range(len(self.woken)):
            waiter = self.woken.popleft()
            heapq.heappush(due, (waiter.last_resumed, next(self._order), waiter))
        for count in range(min(len(due), _LATE_WAKEUPS_PER_PASS)):
            last_resumed, _, waiter = due[0]
            if count >= _WAKEUPS_PER_PASS and now - last_resumed < _LATE_SECONDS:
                break
            heapq.heappop(due)
            waiter.resume(now)
        if due and not self.scheduled:
            self.scheduled = True
            asyncio.get_running_loop().call_soon(self.resume_due)


_wakeups: WeakKeyDictionary[asyncio.AbstractEventLoop, _Wakeups] = WeakKeyDictionary()

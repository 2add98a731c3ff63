"""The one place that decides whether work leaves the event loop.

Most requests are prepared in less time than it takes to hand them to a thread. So `run` first tries the work where it
is. Code that is about to wait or to compute for long says so, with `leave_event_loop` or `charge`, and the work is then
started again on a thread. Outside `run` both do nothing, so the same code serves blocking callers.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_BUDGET = 8192  # bytes to parse, characters to tokenise or tokens to copy: about two milliseconds of any of them


class _Attempt(threading.local):
    budget: int | None = None  # what is left, while this thread tries work in its event loop


class _Restart(BaseException):
    """Unwinds an attempt. No handler of errors is meant to catch it."""


_attempt = _Attempt()


async def run(work: Callable[..., T], *arguments: object) -> T:
    """Call `work` in the event loop if it proves quick, and otherwise on a thread.

    Whatever it does before its last `charge` or `leave_event_loop` must be harmless to repeat.
    """
    _attempt.budget = _BUDGET
    try:
        return work(*arguments)
    except _Restart:
        pass
    finally:
        _attempt.budget = None
    return await asyncio.to_thread(work, *arguments)


def leave_event_loop() -> None:
    """Say that what follows waits for a lock, a disk or a network, or computes for an unknown time."""
    charge(_BUDGET + 1)


def charge(size: int) -> None:
    """Say that what follows works through this many bytes, characters or tokens."""
    if _attempt.budget is not None:
        _attempt.budget -= size
        if _attempt.budget < 0:
            raise _Restart


class Threads:
    """Threads for one kind of work that always leaves the event loop, so that it takes none from another kind."""

    def __init__(self, count: int) -> None:
        self._executor = ThreadPoolExecutor(count)

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, work, *arguments)


management = Threads(40)  # for listing, copying, exporting, erasing and counting, which can take long
monitoring = Threads(1)  # the others are all taken just when the metrics matter

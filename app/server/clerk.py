"""Committing the turns of an event loop in batches."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from rwkv7.service.generation import Job

_BATCH = 32  # so the first of a crowd start their next turns while the rest are committed


class Clerk:
    """Keeps one thread busy. With one for each turn, a crowd's would take the interpreter lock from the event loop."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # its own, as slow turns may have taken all the others
        self._thread.submit(lambda: None)  # A later failure to start it would leave refused turns queued.
        self._waiting: deque[tuple[Job, asyncio.Future[None]]] = deque()
        self._working: asyncio.Task[None] | None = None

    def commit(self, job: Job) -> asyncio.Future[None]:
        """For a job that `can_share_commit`."""
        self._waiting.append((job, committed := asyncio.get_running_loop().create_future()))
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())
        return committed

    async def _work(self) -> None:
        while self._waiting:
            batch = dict(self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH)))
            errors = await asyncio.get_running_loop().run_in_executor(self._thread, _commit_all, list(batch))
            for job, committed in batch.items():
                failure = errors.pop(job, None)
                if committed.cancelled():
                    continue
                if failure:
                    committed.set_exception(failure)
                else:
                    committed.set_result(None)


def _commit_all(jobs: Sequence[Job]) -> dict[Job, Exception]:
    """Returns the errors, each of which is for its own request to raise."""
    begun: dict[Job, Callable[[], None]] = {}
    errors: dict[Job, Exception] = {}
    for job in jobs:
        try:
            begun[job] = job.begin_commit()
        except Exception as error:  # noqa: BLE001
            errors[job] = error
    for job, finish in begun.items():  # the first writes for all
        try:
            finish()
        except Exception as error:  # noqa: BLE001
            errors[job] = error
    return errors

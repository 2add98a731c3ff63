"""What keeps a server's memory bounded under any load."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rwkv7.engine.errors import RequestError
from rwkv7.sessions.job import Job


class TooLarge(RequestError):
    """A request is past a limit on its size."""


class Overloaded(Exception):
    """The queue is full. The same request may succeed later."""


@dataclass(frozen=True)
class Limits:
    max_body: int = 64 * 2**20  # bytes; some fifteen million tokens of English
    max_import: int = 2**30  # bytes of an exported session, which has a state
    max_pending: int = 16384  # sequences that run or wait
    max_pending_tokens: int = 2**26  # in their prompts


class Gate:
    """Counts the work that has been accepted and not yet sent. Only its event loop may call `holding`.

    A request gets in while there is any room, so one with many prompts is never refused for good.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._sequences = 0
        self._tokens = 0

    def check(self) -> None:
        if self._sequences >= self._limits.max_pending or self._tokens >= self._limits.max_pending_tokens:
            load = f"{self._sequences} sequences and {self._tokens} prompt tokens"
            raise Overloaded(f"The server is busy with {load}; retry shortly.")

    @contextmanager
    def holding(self, job: Job) -> Iterator[None]:
        if job.prompt_size > (most := self._limits.max_pending_tokens):
            raise TooLarge(f"the prompts, times n, have {job.prompt_size} tokens, and the limit is {most}")
        self.check()
        self._sequences += len(job.replies)
        self._tokens += job.prompt_size
        try:
            yield
        finally:
            self._sequences -= len(job.replies)
            self._tokens -= job.prompt_size

"""What keeps a server's memory bounded under any load."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rwkv7.engine.errors import EngineError, PromptTooLong, RequestError
from rwkv7.server.settings import Limits
from rwkv7.sessions.job import Job


class TooLarge(RequestError):
    """A request is past a limit on its size."""


class Overloaded(Exception):
    """The queue is full. The same request may succeed later."""


class ShuttingDown(EngineError):
    def __init__(self) -> None:
        super().__init__("the server is shutting down; send the request again")


class Gate:
    """Counts the work that has been accepted and not yet sent. Only its event loop may call `holding` and `close`.

    A request gets in while there is any room, so one with many prompts is never refused for good.
    """

    def __init__(self, limits: Limits) -> None:
        self.draining = False  # the server has been told to stop
        self._limits = limits
        self._closed = False
        self._interrupters: dict[Job, Callable[[Exception], None]] = {}
        self._sequences = 0
        self._tokens = 0

    def check(self) -> None:
        if self._closed:
            raise ShuttingDown
        if self._sequences >= self._limits.max_pending or self._tokens >= self._limits.max_pending_tokens:
            load = f"{self._sequences} sequences and {self._tokens} prompt tokens"
            raise Overloaded(f"The server is busy with {load}; retry shortly.")

    @contextmanager
    def holding(self, job: Job, interrupt: Callable[[Exception], None]) -> Iterator[None]:
        self._check_size(job)
        self.check()
        self._interrupters[job] = interrupt
        self._sequences += len(job.replies)
        self._tokens += job.prompt_size
        try:
            yield
        finally:
            del self._interrupters[job]
            self._sequences -= len(job.replies)
            self._tokens -= job.prompt_size

    def close(self) -> None:
        """End every job with an error that its client can read."""
        self._closed = True
        for interrupt in self._interrupters.values():
            interrupt(ShuttingDown())

    def _check_size(self, job: Job) -> None:
        if job.prompt_size > (most := self._limits.max_pending_tokens):
            raise TooLarge(f"the prompts, times n, have {job.prompt_size} tokens, and the limit is {most}")
        limit = self._limits.max_prompt_tokens
        if limit and (longest := max(reply.prompt_tokens for reply in job.replies)) > limit:
            raise PromptTooLong(f"the prompt has {longest} tokens, with any history, and the limit is {limit}")

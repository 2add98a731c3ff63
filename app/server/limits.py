"""What keeps a server's memory bounded under any load."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rwkv7.errors import EngineError, PromptTooLong, RequestError
from rwkv7.server import results
from rwkv7.server.exchange import Exchange
from rwkv7.server.quota import Quota
from rwkv7.server.settings import Limits
from rwkv7.server.sweep import Sweep
from rwkv7.service.generation import Job


class TooLarge(RequestError):
    """A request is past a limit on its size."""


class Overloaded(Exception):
    """The queue is full. The same request may succeed later."""


class ShuttingDown(EngineError):
    def __init__(self) -> None:
        super().__init__("the server is shutting down; send the request again")


class _Held(NamedTuple):
    interrupt: Callable[[Exception], None]
    echo_size: int


class Gate:
    """Counts the work that has been accepted and not yet sent. Only its event loop may call `holding` and `close`."""

    def __init__(self, limits: Limits, sweep: Sweep) -> None:
        self.draining = False  # the server has been told to stop
        self._limits = limits
        self._sweep = sweep
        self._closed = False
        self._held: dict[Job, _Held] = {}
        self._sequences = Quota(limits.max_pending)
        self._tokens = Quota(limits.max_pending_tokens)

    def check(self, owner: str, sequences: int = 1, tokens: int = 1) -> None:
        """Raise if there is no room for a request of this size; by default, for the smallest."""
        if self._closed:
            raise ShuttingDown
        if not self._sequences.has_room(owner, sequences):
            raise Overloaded("The server's queue is full of sequences (--max-pending); retry shortly.")
        if not self._tokens.has_room(owner, tokens):
            raise Overloaded("The server's queue is full of prompt tokens (--max-pending-tokens); retry shortly.")

    @contextmanager
    def holding(
        self, job: Job, interrupt: Callable[[Exception], None], exchange: Exchange, echo_size: int = 0
    ) -> Iterator[None]:
        """Admit a job, or raise. `echo_size` is the characters of prompts that its response repeats."""
        exchange.note_prepared()
        owner, sequences, tokens = exchange.owner or "", len(job.replies), job.prompt_size
        self._check_size(job, echo_size)
        self.check(owner, sequences, tokens)
        self._held[job] = _Held(interrupt, echo_size)
        self._sequences.take(owner, sequences)
        self._tokens.take(owner, tokens)
        self._sweep.add(self._bound_results)
        try:
            yield
        finally:
            del self._held[job]
            self._sequences.release(owner, sequences)
            self._tokens.release(owner, tokens)
            if not self._held:
                self._sweep.discard(self._bound_results)

    def close(self) -> None:
        """End every job with an error that its client can read."""
        self._closed = True
        for held in self._held.values():
            held.interrupt(ShuttingDown())

    def _check_size(self, job: Job, echo_size: int) -> None:
        limits = self._limits
        if job.prompt_size > limits.max_pending_tokens:
            raise TooLarge(f"the prompts have {job.prompt_size} tokens, and the limit is {limits.max_pending_tokens}")
        if limits.max_prompt_tokens:
            longest = max(reply.prompt_tokens for reply in job.replies)
            if longest > limits.max_prompt_tokens:
                limit = limits.max_prompt_tokens
                raise PromptTooLong(f"the prompt has {longest} tokens, with any history, and the limit is {limit}")
        if results.expected_bytes(job, echo_size) > limits.max_results:
            raise self._results_too_large()

    def _bound_results(self) -> None:
        """End the jobs with the largest results until the rest fit. How long a reply gets is not known beforehand."""
        sizes = {job: results.present_bytes(job, held.echo_size) for job, held in self._held.items()}
        limit = self._limits.max_results
        excess = sum(sizes.values()) - limit
        if excess <= 0:
            return
        for job in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if sizes[job] > limit:
                self._held[job].interrupt(self._results_too_large())
            else:
                self._held[job].interrupt(Overloaded("The server has no room for more results; retry shortly."))
            excess -= sizes[job]
            if excess <= 0:
                return

    def _results_too_large(self) -> TooLarge:
        return TooLarge(
            f"the results take more than the limit of {self._limits.max_results} bytes of memory (--max-results): "
            "ask for fewer prompts, choices, tokens or log-probabilities at a time"
        )

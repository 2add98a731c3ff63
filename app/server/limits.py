"""What keeps a server's memory bounded under any load."""

from collections.abc import Iterator
from contextlib import contextmanager

from rwkv7.errors import EngineError, PromptTooLong, RequestError
from rwkv7.server import results
from rwkv7.server.exchange import Exchange
from rwkv7.server.quota import Quota
from rwkv7.server.settings import Limits
from rwkv7.server.sweep import Sweep
from rwkv7.service.generation import Generation


class TooLarge(RequestError):
    """A request is past a limit on its size."""


class Overloaded(Exception):
    """The queue is full. The same request may succeed later."""


class ShuttingDown(EngineError):
    def __init__(self) -> None:
        super().__init__("the server is shutting down; send the request again")


class Gate:
    """Counts the work that has been accepted and not yet sent. Only its event loop may call `holding` and `close`."""

    def __init__(self, limits: Limits, sweep: Sweep) -> None:
        self.draining = False  # the server has been told to stop
        self._limits = limits
        self._sweep = sweep
        self._closed = False
        self._held: dict[Generation, int] = {}  # each one's `echo_size`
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
    def holding(self, generation: Generation, exchange: Exchange, echo_size: int = 0) -> Iterator[None]:
        """Admit a generation, or raise. `echo_size` is the characters of prompts that its response repeats."""
        exchange.note_prepared()
        owner, sequences, tokens = exchange.owner or "", len(generation.replies), generation.prompt_size
        self._check_size(generation, echo_size)
        self.check(owner, sequences, tokens)
        self._held[generation] = echo_size
        self._sequences.take(owner, sequences)
        self._tokens.take(owner, tokens)
        self._sweep.add(self._bound_results)
        try:
            yield
        finally:
            del self._held[generation]
            self._sequences.release(owner, sequences)
            self._tokens.release(owner, tokens)
            if not self._held:
                self._sweep.discard(self._bound_results)

    def close(self) -> None:
        """End every generation with an error that its client can read."""
        self._closed = True
        for generation in self._held:
            generation.interrupt(ShuttingDown())

    def _check_size(self, generation: Generation, echo_size: int) -> None:
        limits = self._limits
        if generation.prompt_size > limits.max_pending_tokens:
            raise TooLarge(
                f"the prompts have {generation.prompt_size} tokens, and the limit is {limits.max_pending_tokens}"
            )
        if limits.max_prompt_tokens:
            longest = max(reply.prompt_tokens for reply in generation.replies)
            if longest > limits.max_prompt_tokens:
                limit = limits.max_prompt_tokens
                raise PromptTooLong(f"the prompt has {longest} tokens, with any history, and the limit is {limit}")
        if results.expected_bytes(generation, echo_size) > limits.max_results:
            raise self._results_too_large()

    def _bound_results(self) -> None:
        """End the generations with the largest results until the rest fit. A reply's length is not known ahead."""
        sizes = {
            generation: results.present_bytes(generation, echo_size) for generation, echo_size in self._held.items()
        }
        limit = self._limits.max_results
        excess = sum(sizes.values()) - limit
        if excess <= 0:
            return
        for generation in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if sizes[generation] > limit:
                generation.interrupt(self._results_too_large())
            else:
                generation.interrupt(Overloaded("The server has no room for more results; retry shortly."))
            excess -= sizes[generation]
            if excess <= 0:
                return

    def _results_too_large(self) -> TooLarge:
        return TooLarge(
            f"the results take more than the limit of {self._limits.max_results} bytes of memory (--max-results): "
            "ask for fewer prompts, choices, tokens or log-probabilities at a time"
        )

"""The queue: which generations get in, and a watch on those that run."""

import asyncio
from dataclasses import dataclass

from rwkv7.errors import PromptTooLong
from rwkv7.options.server import Limits
from rwkv7.server.errors import Overloaded, ShuttingDown, TooLarge
from rwkv7.server.limits import results
from rwkv7.server.limits.quota import Quota
from rwkv7.service.generation import Generation

TICKS_PER_KEEP_ALIVE = 5


@dataclass(slots=True)
class QueueEntry:
    owner: str
    echo_size: int  # characters of the prompts that its response repeats
    silent_ticks: int = 0  # since its client last heard anything; whoever sends resets it


class AdmissionControl:
    """Counts the generations that have been let in and not yet sent. Other threads may call only `check_room`.

    One timer serves them all, since a timer for each would cost a busy server more than the work. At each tick it wakes
    those that have been silent for `keep_alive` seconds, and ends those whose results no longer fit.
    """

    def __init__(self, limits: Limits, keep_alive: float) -> None:
        self.draining = False  # the server has been told to stop
        self._limits = limits
        self._tick_seconds = keep_alive / TICKS_PER_KEEP_ALIVE
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False
        self._entries: dict[Generation, QueueEntry] = {}
        self._sequences = Quota(limits.max_pending)
        self._tokens = Quota(limits.max_pending_tokens)

    def check_room(self, owner: str, sequences: int = 1, tokens: int = 1) -> None:
        """Raise if there is no room for a request of this size; by default, for the smallest."""
        if self._closed:
            raise ShuttingDown
        if not self._sequences.has_room(owner, sequences):
            raise Overloaded("The server's queue is full of sequences (--max-pending); retry shortly.")
        if not self._tokens.has_room(owner, tokens):
            raise Overloaded("The server's queue is full of prompt tokens (--max-pending-tokens); retry shortly.")

    def admit(self, generation: Generation, owner: str, echo_size: int) -> QueueEntry:
        """Let a generation in until `release`, or raise."""
        self._check_size(generation, echo_size)
        self.check_room(owner, len(generation.replies), generation.prompt_size)
        self._sequences.add(owner, len(generation.replies))
        self._tokens.add(owner, generation.prompt_size)
        self._entries[generation] = QueueEntry(owner, echo_size)
        if not self._timer:
            self._schedule_tick()
        return self._entries[generation]

    def release(self, generation: Generation) -> None:
        owner = self._entries.pop(generation).owner
        self._sequences.remove(owner, len(generation.replies))
        self._tokens.remove(owner, generation.prompt_size)

    def close(self) -> None:
        """End every generation with an error that its client can read, and let no more in."""
        self._closed = True
        for generation in self._entries:
            generation.interrupt(ShuttingDown())

    def _check_size(self, generation: Generation, echo_size: int) -> None:
        tokens, limit = generation.prompt_size, self._limits.max_pending_tokens
        if tokens > limit:
            raise TooLarge(f"the prompts have {tokens} tokens, and the limit is {limit}")
        if self._limits.max_prompt_tokens:
            tokens, limit = max(reply.prompt_tokens for reply in generation.replies), self._limits.max_prompt_tokens
            if tokens > limit:
                raise PromptTooLong.of(tokens, limit)
        if results.expected_bytes(generation, echo_size) > self._limits.max_results:
            raise self._results_too_large()

    def _schedule_tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick)

    def _tick(self) -> None:
        self._timer = None
        if self._entries:
            self._schedule_tick()
        for generation, entry in self._entries.items():
            entry.silent_ticks += 1
            if entry.silent_ticks >= TICKS_PER_KEEP_ALIVE:
                generation.wake()  # a stream sends a keep-alive, and any other applies its updates
        self._bound_results()

    def _bound_results(self) -> None:
        """End the generations with the largest results until the rest fit. A reply's length is not known ahead."""
        sizes = {each: results.present_bytes(each, entry.echo_size) for each, entry in self._entries.items()}
        total, limit = sum(sizes.values()), self._limits.max_results
        for generation in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if total <= limit:
                return
            if sizes[generation] > limit:
                generation.interrupt(self._results_too_large())
            else:
                generation.interrupt(Overloaded("The server has no room for more results; retry shortly."))
            total -= sizes[generation]

    def _results_too_large(self) -> TooLarge:
        return TooLarge(
            f"the results take more than the limit of {self._limits.max_results} bytes of memory (--max-results): "
            "ask for fewer prompts, choices, tokens or log-probabilities at a time"
        )

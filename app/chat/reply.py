"""One reply, put together from the engine's updates."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rwkv7.chat.messages import Message, ToolCall
from rwkv7.chat.template import NO_PREAMBLE, Preamble
from rwkv7.chat.tool_call_parser import CallDelta
from rwkv7.engine.detokenizer import Detokenizer
from rwkv7.engine.messages import FinishReason, Logprobs, Update
from rwkv7.sampling_params import Sampling

StopCause = Literal["stop", "length", "tool_calls"]
Score = tuple[int, Logprobs]  # a token, and how likely it and its rivals were


class FollowUp(NamedTuple):
    """A further engine request for the same reply. It reads the prompt of the one before, and then `token_ids`."""

    token_ids: Sequence[int]
    sampling: Sampling
    score_last: int = 0  # how many of those, from the end, were fed to the model and need log-probabilities


class Reply:
    """A reply of plain text.

    `token_ids` holds every generated token. `text` leaves out the preamble and whatever stopped the reply.
    The engine matches stop strings, except for `own_stops`: those that it would find in the preamble.
    This class is on the path of every plain token, so thoughts, calls and scores are left to subclasses.
    """

    follow_up: FollowUp | None = None
    reasoning = ""
    reasoning_tokens = 0
    accepted_prediction_tokens = rejected_prediction_tokens = 0  # guesses, which `token_ids` has or has not
    tool_calls: Sequence[ToolCall] = ()
    scores: Sequence[Score] = ()

    def __init__(
        self, index: int, prompt_tokens: int, preamble: Preamble = NO_PREAMBLE, own_stops: Sequence[str] = ()
    ) -> None:
        self.index = index
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = 0
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._preamble = preamble if preamble.literal or preamble.blanks else None
        self._stopper = Detokenizer(own_stops) if own_stops else None
        self._taken: list[str] = []
        self._fresh = ""
        self._tokens_taken = 0
        self._scores_taken = 0

    @property
    def text(self) -> str:
        return "".join(self._taken) + self._fresh

    @property
    def outcome(self) -> StopCause | None:
        return "tool_calls" if self.finish_reason == "stop" and self.tool_calls else self.finish_reason

    @property
    def stops_itself(self) -> bool:
        """Whether the reply may end a request before the engine does, so that it needs an update for each token."""
        return self._stopper is not None

    @property
    def prompt_scores(self) -> Sequence[tuple[int, Logprobs | None]]:
        return ()

    @property
    def backlog(self) -> int:
        """At most how many scored or echoed tokens have not been taken yet."""
        return len(self.scores) - self._scores_taken + (0 if self._taken else self.prompt_tokens)

    def message(self, prefix: str = "") -> Message:
        """The reply as a message, after the `prefix` that it continued."""
        return Message("assistant", prefix + self.text, tuple(self.tool_calls), reasoning=self.reasoning)

    def add(self, update: Update) -> bool:
        """Apply an update, and return whether its request is over.

        Then the reply has a `finish_reason` or a `follow_up`.
        """
        self.finish_reason = update.finish_reason
        self.cached_tokens = update.cached_tokens
        if update.guesses:
            self._count_guesses(*update.guesses)
        if update.token is not None:
            self.token_ids += update.earlier_tokens
            self.token_ids.append(update.token)
        text = update.text
        if self._preamble is not None:
            text, self._preamble = self._preamble.skip(text)
        if self._stopper:
            text = self._stopper.add(text.encode(), last=update.finish_reason is not None)
            if self._stopper.stopped:
                self.finish_reason = "stop"
        self._fresh += text
        return self.finish_reason is not None

    def take_text(self) -> str:
        """The text added since the last call. The other `take` methods work alike."""
        text, self._fresh = self._fresh, ""
        self._taken.append(text)
        return text

    def take_tokens(self) -> list[int]:
        start, self._tokens_taken = self._tokens_taken, len(self.token_ids)
        return self.token_ids[start:]

    def take_scores(self) -> Sequence[Score]:
        start, self._scores_taken = self._scores_taken, len(self.scores)
        return self.scores[start:]

    def take_reasoning(self) -> str:
        return ""

    def take_calls(self) -> Sequence[CallDelta]:
        return ()

    def _count_guesses(self, accepted: int, rejected: int) -> None:
        self.accepted_prediction_tokens += accepted
        self.rejected_prediction_tokens += rejected


class ScoredReply(Reply):
    """Raw text with a score for every token, those that stopped it included, and for the `echoed` end of the prompt."""

    def __init__(self, index: int, prompt_tokens: int, echoed: Sequence[int] = ()) -> None:
        super().__init__(index, prompt_tokens)
        self.scores: list[Score] = []
        self._echoed = echoed
        self._prompt_logprobs: Sequence[Logprobs] = ()

    @property
    def prompt_scores(self) -> Sequence[tuple[int, Logprobs | None]]:
        """The echoed tokens with their scores. The first token that the model reads has none."""
        logprobs = [None, *self._prompt_logprobs]
        return list(zip(self._echoed, logprobs[len(logprobs) - len(self._echoed) :], strict=True))

    def add(self, update: Update) -> bool:
        if update.prompt_logprobs is not None:
            self._prompt_logprobs = update.prompt_logprobs
        if update.token is not None and update.logprobs is not None:
            self.scores.append((update.token, update.logprobs))
        return super().add(update)

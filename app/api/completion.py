"""What `generate` and `chat` return."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rwkv7.chat.messages import Message, ToolCall
from rwkv7.chat.reply import Reply, StopCause

logger = logging.getLogger(__name__)

Parser = Callable[[str], Any]


class TokenLogprob(NamedTuple):
    """A token's log-probability as the model gives it, before penalties, biases, grammar and temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What a model generated for one prompt.

    Attributes:
        text: The reply, without its thought, its tool calls, or the stop string or stop token that ended it.
        token_ids: Every token of the reply, those that `text` leaves out included.
        finish_reason: "stop" at the model's own ending or a stop of yours, "length" at `max_tokens`, or "tool_calls".
        prompt_tokens: The length of the prompt, with a session's whole history.
        cached_tokens: The part of that which was not read again.
        accepted_prediction_tokens: How many of `token_ids` speculation guessed, so that they took no step of their own.
        rejected_prediction_tokens: How many further guesses were verified, and thrown away.
        reasoning: The thought before the reply, or "".
        tool_calls: Each has an `id`, a `name`, and `arguments` as JSON text.
        logprobs: One for each of `token_ids`, if `SamplingParams.logprobs` was set.
        parsed: The value of a JSON reply: an instance of the pydantic model, if `response_format` was one. None if
            the reply was cut off, or the model's own validators refused it.
        other_choices: The prompt's further replies, if `SamplingParams.n` was more than 1.
    """

    text: str
    token_ids: list[int]
    finish_reason: StopCause
    prompt_tokens: int
    cached_tokens: int
    accepted_prediction_tokens: int = field(default=0, compare=False)  # they depend on the load
    rejected_prediction_tokens: int = field(default=0, compare=False)
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None
    parsed: Any = None
    other_choices: list["Completion"] = field(default_factory=list)

    @property
    def choices(self) -> list["Completion"]:
        """All `n` replies to the prompt, this one first."""
        return [self, *self.other_choices]

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant's message, to add to a conversation."""
        return Message("assistant", self.text, tuple(self.tool_calls), reasoning=self.reasoning).to_json()


def completion_of(replies: Sequence[Reply], has_logprobs: bool, parse: Parser | None) -> Completion:
    """Describe the finished replies to one prompt."""
    reply = replies[0]
    assert reply.outcome is not None
    logprobs = [TokenLogprob(token, scored.logprob, dict(scored.top)) for token, scored in reply.scores]
    return Completion(
        text=reply.text,
        token_ids=reply.token_ids,
        finish_reason=reply.outcome,
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.cached_tokens,
        accepted_prediction_tokens=reply.accepted_prediction_tokens,
        rejected_prediction_tokens=reply.rejected_prediction_tokens,
        reasoning=reply.reasoning,
        tool_calls=list(reply.tool_calls),
        logprobs=logprobs if has_logprobs else None,
        parsed=_parsed(reply.text, parse) if parse and reply.outcome == "stop" else None,
        other_choices=[completion_of([other], has_logprobs, parse) for other in replies[1:]],
    )


def _parsed(text: str, parse: Parser) -> Any:
    try:
        return parse(text)
    except ValueError as error:  # raising it would lose the rest of a batch
        logger.warning("A reply does not fit response_format, so its `parsed` is None: %s", error)
        return None

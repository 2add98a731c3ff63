"""A finished reply as JSON and back, to answer a repeated request with. This is a stored format."""

from collections.abc import Mapping, Sequence
from typing import Any

from rwkv7.chat.messages import ToolCall
from rwkv7.chat.reply import Reply
from rwkv7.chat.tool_call_parser import CallDelta
from rwkv7.engine.messages import Logprobs

_ALWAYS = ("text", "token_ids", "finish_reason", "prompt_tokens", "cached_tokens")
_GUESSES = ("accepted_prediction_tokens", "rejected_prediction_tokens")
_IF_ANY = ("reasoning", "reasoning_tokens", "tool_calls", "scores", "prompt_scores", *_GUESSES)


def record(reply: Reply) -> dict[str, Any]:
    names = [*_ALWAYS, *(name for name in _IF_ANY if getattr(reply, name))]
    return {name: getattr(reply, name) for name in names}


class RecordedReply(Reply):
    """A reply read back from its record. It is complete from the start, so its parts are taken once."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(0, fields["prompt_tokens"])
        self._fresh, self.token_ids = fields["text"], fields["token_ids"]
        self.finish_reason, self.cached_tokens = fields["finish_reason"], fields["cached_tokens"]
        self.reasoning, self.reasoning_tokens = fields.get("reasoning", ""), fields.get("reasoning_tokens", 0)
        self._count_guesses(*(fields.get(name, 0) for name in _GUESSES))
        self.tool_calls = [ToolCall(*call) for call in fields.get("tool_calls", ())]
        self.scores = [(token, Logprobs(*scored)) for token, scored in fields.get("scores", ())]
        self._prompt_scores = fields.get("prompt_scores", ())

    @property
    def prompt_scores(self) -> Sequence[tuple[int, Logprobs | None]]:
        return [(token, Logprobs(*scored) if scored else None) for token, scored in self._prompt_scores]

    def take_reasoning(self) -> str:
        return self.reasoning

    def take_calls(self) -> Sequence[CallDelta]:
        return [CallDelta(position, call, True) for position, call in enumerate(self.tool_calls)]

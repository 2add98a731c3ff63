"""The requests of OpenAI's Responses API. The fields of a response's note are a stored format."""

import functools
import time
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, SkipValidation

from rwkv7.chat.messages import Message, compact_json, split_system
from rwkv7.errors import RequestError
from rwkv7.sampling_params import SamplingParams
from rwkv7.server.protocols.body import Json, NestedObject
from rwkv7.server.protocols.generation_body import ConversationBody, Prepared, TopLogprobs
from rwkv7.server.protocols.responses.input import chat_messages, tool_lists
from rwkv7.server.protocols.responses.writer import ResponsesWriter
from rwkv7.server.protocols.toolset import Toolset
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service
from rwkv7.sessions.responses import read_note

_MAX_METADATA = 1024
# The model has no setting for it, so it is told.
_VERBOSITY = {"low": "Keep answers short.", "high": "Give detailed answers."}


def _bounded(metadata: object) -> object:
    """Refuse a large object before pydantic makes an error for each of its values."""
    if isinstance(metadata, dict) and len(metadata) > _MAX_METADATA:
        raise ValueError(f"it takes at most {_MAX_METADATA} strings")
    return metadata


class ReasoningConfig(NestedObject):
    effort: str | None = None


class TextConfig(NestedObject):
    format: Any = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(ConversationBody):
    stand_in_models: ClassVar[tuple[str, ...]] = ("gpt-", "codex-")  # Codex names these for side tasks

    input: SkipValidation[str | list[Json] | None] = None
    """A user's text, or a list of messages, calls, their outputs, and references to stored items."""
    instructions: SkipValidation[str | None] = None
    """System text for this response alone."""
    previous_response_id: str | None = None
    """Continue from this stored response, and from its state."""
    store: bool | None = None
    """`false` keeps nothing of this response."""
    max_output_tokens: SkipValidation[int | None] = None
    """Wins over `max_tokens`."""
    reasoning: ReasoningConfig | None = None
    """Its `effort` is `none`, `low`, `medium` or `high`."""
    text: TextConfig | None = None
    """Its `format` is that of the reply, and its `verbosity` asks for a short or a detailed one."""
    include: Annotated[list[str], Field(fail_fast=True)] | None = None
    """`message.output_text.logprobs` reports log-probabilities."""
    top_logprobs: TopLogprobs | None = None
    """Report log-probabilities, with this many alternatives for each token."""
    metadata: Annotated[dict[str, str], BeforeValidator(_bounded)] | None = None
    """Strings that are stored with the response."""

    def _own_names(self) -> dict[str, str]:
        return {"messages": "input"}

    def _prepare(self, service: Service, base: GenerationRequest, model: str, params: SamplingParams) -> Prepared:
        if self.session_id is not None or self.session_turn is not None:
            name = "session_turn" if self.session_id is None else "session_id"
            raise RequestError(f"this route takes previous_response_id in place of {name}", name)
        response = service.responses.new(base.owner, self.previous_response_id, stored=self.store is not False)
        toolset = Toolset({"tools": self.tools, **tool_lists(self.input)})
        note_of = functools.cache(functools.partial(read_note, service.sessions, base.owner))
        leading, messages = split_system(chat_messages(self.input, toolset, note_of))
        if not messages and self.previous_response_id is None:
            raise RequestError("input needs more than system text", "input")
        # System text in the input is handed down; instructions are not.
        inherited = response.previous_note.get("system", "")
        system = inherited if leading in (None, inherited) else "\n".join(filter(None, [inherited, leading]))
        verbosity = _VERBOSITY.get(self.text.verbosity or "") if self.text else None
        head = Message("system", "\n".join(filter(None, [self.system, system, verbosity])))

        scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        pieces = service.engine.tokenizer.pieces if scored else None
        writer = ResponsesWriter(self._echo(response.id, model), toolset, pieces)
        if self.store is not False:
            response = replace(response, note=lambda reply: {"system": system, "response": writer.whole([reply])})
        options: Json = {
            "params": params,
            "response": response,
            "logprobs": (self.top_logprobs or 0) if scored else None,
        }
        options |= {"tools": toolset.functions, "state": base.state or ""}  # neither is handed down
        options |= {"session_id": None, "attempt": None}  # here X-Session-Id only guides a load balancer
        return self._reply_to([head, *messages], toolset, service, base, **options), writer

    def _echo(self, response_id: str, model: str) -> dict[str, object]:
        """Return what a response repeats of its request."""
        text_format = (self.text and self.text.format) or {"type": "text"}
        for name, value in (("tools", self.tools), ("tool_choice", self.tool_choice), ("text", text_format)):
            compact_json(value, name)  # Python reads NaN, which other parsers would choke on
        limit = self.sampling.get("max_tokens")
        return {
            "id": response_id,
            "created_at": int(time.time()),
            "model": model,
            "instructions": self.system,
            "previous_response_id": self.previous_response_id,
            "max_output_tokens": None if limit in (None, -1) else int(limit),
            "temperature": self.sampling.get("temperature"),
            "top_p": self.sampling.get("top_p"),
            "top_logprobs": self.top_logprobs,
            "store": self.store is not False,
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": self.reasoning_effort, "summary": None},
            "text": {"format": text_format},
            "metadata": self.metadata or {},
        }

"""The requests of OpenAI's Responses API. The fields of a response's note are a stored format."""

import time
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from rwkv7.chat.messages import Message, compact_json, split_system
from rwkv7.chat.options import ChatOptions
from rwkv7.engine.errors import RequestError
from rwkv7.engine.params import MAX_LOGPROBS
from rwkv7.server.dialects.body import Body, first
from rwkv7.server.dialects.responses_input import chat_format, chat_messages, chat_tool, chat_tool_choice
from rwkv7.server.dialects.responses_wire import ResponsesWire
from rwkv7.server.dialects.wire import Wire
from rwkv7.server.schemas import Part
from rwkv7.sessions.context import Context
from rwkv7.sessions.job import Job
from rwkv7.sessions.service import Service


class Reasoning(Part):
    effort: str | None = None


class Text(Part):
    format: Any = None


class ResponsesBody(Body):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"background": (False,), "conversation": (), "prompt": ()}
    own_names: ClassVar[dict[str, str]] = {
        "messages": "input",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }
    schema_fields: ClassVar[tuple[str, ...]] = ("tools", "text")

    input: Any = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: int | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    thinking_budget: int | None = None
    text: Text | None = None
    include: list[str] | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    metadata: dict[str, str] | None = None

    @property
    def slow(self) -> bool:
        return bool(self.previous_response_id or self.tools or (self.text and self.text.format))

    def _prepare(self, service: Service, context: Context, model: str) -> tuple[Job, Wire]:
        if self.session_id is not None or self.session_turn is not None:
            name = "session_turn" if self.session_id is None else "session_id"
            raise RequestError(f"this route takes previous_response_id in place of {name}", name)
        # Here X-Session-Id only guides a load balancer, and a starting state is not handed down.
        context = replace(context, session_id=None, attempt=None, state=context.state or "")
        place = service.responses.place(context.owner, self.previous_response_id, stored=self.store is not False)
        leading, messages = split_system(chat_messages(self.input))
        if not messages and self.previous_response_id is None:
            raise RequestError("input needs more than system text", "input")
        # System text in the input is handed down; instructions are not.
        inherited = place.previous.get("system", "")
        system = inherited if leading in (None, inherited) else "\n".join(filter(None, [inherited, leading]))
        head = Message("system", "\n".join(filter(None, [self.instructions, system])))

        options = self._options()
        pieces = None if options.logprobs is None else service.engine.tokenizer.pieces
        wire = ResponsesWire(self._echo(place.id, model), pieces)
        if self.store is not False:
            place = replace(place, note=lambda reply: {"system": system, "response": wire.whole([reply])})
        params = self._params(first(self.max_output_tokens, self.max_tokens))
        return service.respond([head, *messages], params, context, options, place), wire

    def _options(self) -> ChatOptions:
        scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        return ChatOptions(
            reasoning_effort=self.reasoning and self.reasoning.effort,
            thinking_budget=self.thinking_budget,
            tools=list(map(chat_tool, self.tools or ())),
            tool_choice=chat_tool_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            response_format=chat_format(self.text and self.text.format),
            logprobs=(self.top_logprobs or 0) if scored else None,
        )

    def _echo(self, response_id: str, model: str) -> dict[str, object]:
        """What a response repeats of its request."""
        text_format = (self.text and self.text.format) or {"type": "text"}
        for name, value in (("tools", self.tools), ("tool_choice", self.tool_choice), ("text", text_format)):
            compact_json(value, name)  # Python reads NaN, which other parsers would choke on
        repeated = ("instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "top_logprobs")
        return {
            "id": response_id,
            "created_at": int(time.time()),
            "model": model,
            **{name: getattr(self, name) for name in repeated},
            "store": self.store is not False,
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": self.reasoning and self.reasoning.effort, "summary": None},
            "text": {"format": text_format},
            "metadata": self.metadata or {},
        }

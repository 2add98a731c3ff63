"""The requests of Anthropic's Messages API."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from rwkv7.chat.options import ChatOptions
from rwkv7.server.dialects.body import Body
from rwkv7.server.dialects.messages_input import chat_messages, chat_tool, chat_tool_choice
from rwkv7.server.dialects.messages_wire import MessagesWire
from rwkv7.server.dialects.wire import Wire
from rwkv7.server.schemas import Part
from rwkv7.sessions.context import Context
from rwkv7.sessions.job import Job
from rwkv7.sessions.service import Service


class Thinking(Part):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputConfig(Part):
    effort: str | None = None
    format: Any = None


class MessagesBody(Body):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"container": (), "mcp_servers": ([],)}
    own_names: ClassVar[dict[str, str]] = {
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
    }
    schema_fields: ClassVar[tuple[str, ...]] = ("tools", "output_config")

    messages: Any
    system: Any = None
    stop_sequences: list[str] | None = None
    tools: list[Any] | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None

    @property
    def slow(self) -> bool:
        return bool(self.tools or (self.output_config and self.output_config.format))

    def _stops(self) -> list[str]:
        return super()._stops() + (self.stop_sequences or [])

    def _prepare(self, service: Service, context: Context, model: str) -> tuple[Job, Wire]:
        config = self.output_config or OutputConfig()
        thinking = self.thinking if self.thinking and self.thinking.type != "disabled" else None
        options = ChatOptions(
            reasoning_effort=thinking and (config.effort or "medium"),
            thinking_budget=thinking and thinking.budget_tokens,
            tools=self.tools and list(map(chat_tool, self.tools)),
            tool_choice=chat_tool_choice(self.tool_choice),
            parallel_tool_calls=not (self.tool_choice or {}).get("disable_parallel_tool_use"),
            response_format=config.format and {"type": "json_schema", "json_schema": config.format},
        )
        messages = [message.to_json() for message in chat_messages(self.system, self.messages)]
        job = service.chat(messages, self._params(self.max_tokens), context, options)
        return job, MessagesWire(model, service.engine.tokenizer, self.stop_sequences or ())

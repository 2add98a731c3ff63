"""The requests of Anthropic's Messages API."""

from typing import Any, ClassVar, Literal

from pydantic import SkipValidation

from rwkv7.chat.messages import parse_messages
from rwkv7.sampling_params import SamplingParams
from rwkv7.server.protocols.anthropic.input import chat_messages
from rwkv7.server.protocols.anthropic.writer import MessagesWriter
from rwkv7.server.protocols.body import Json, JsonList, NestedObject
from rwkv7.server.protocols.generation_body import ConversationBody, Integer, Prepared
from rwkv7.server.protocols.toolset import Toolset
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service


class ThinkingConfig(NestedObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Integer | None = None


class OutputConfig(NestedObject):
    effort: str | None = None
    format: Any = None


class MessagesBody(ConversationBody):
    stand_in_models: ClassVar[tuple[str, ...]] = ("claude-",)  # Claude Code names these for side tasks

    messages: JsonList
    """The conversation, in text. A final assistant message is continued."""
    stop_sequences: SkipValidation[list[str] | None] = None
    """The same as `stop`."""
    tool_choice: Json | str | None = None
    """Its `type` is `auto`, `any`, `tool` or `none`."""
    thinking: ThinkingConfig | None = None
    """Makes the model think first, for at most `budget_tokens`."""
    output_config: OutputConfig | None = None
    """`format` has a JSON schema for the reply, and `effort` is that of its thinking."""

    def _own_names(self) -> dict[str, str]:
        return {} if self.reasoning_effort else {"reasoning_effort": "output_config.effort"}

    def _prepare(self, service: Service, base: GenerationRequest, model: str, params: SamplingParams) -> Prepared:
        toolset = Toolset({"tools": self.tools})
        options: Json = {"params": params}
        if isinstance(self.tool_choice, dict) and self.tool_choice.get("disable_parallel_tool_use"):
            options["parallel_tool_calls"] = False
        if self.thinking and self.thinking.type == "adaptive" and service.template.new_thought is None:
            options["reasoning_effort"] = "none"  # it leaves the choice to a model that cannot think
        elif self.enable_thinking and self.output_config and self.output_config.effort:
            options["reasoning_effort"] = self.reasoning_effort or self.output_config.effort
        messages = parse_messages([message.to_json() for message in chat_messages(self.system, self.messages)])
        generation = self._reply_to(messages, toolset, service, base, **options)
        stops = [stop for stop in self.sampling.get("stop", ()) if stop]
        return generation, MessagesWriter(model, service.engine.tokenizer, stops)

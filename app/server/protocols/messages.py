"""The requests of Anthropic's Messages API."""

from dataclasses import replace
from typing import Any, Literal

from rwkv7.chat.messages import parse_messages
from rwkv7.errors import RequestError
from rwkv7.sampling_params import SamplingParams
from rwkv7.server.protocols.body import ConversationBody, Whole
from rwkv7.server.protocols.messages_input import chat_messages
from rwkv7.server.protocols.messages_wire import MessagesWire
from rwkv7.server.protocols.toolset import Toolset
from rwkv7.server.protocols.wire import Wire
from rwkv7.server.schemas import Part
from rwkv7.service.generation import Generation
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service


class Thinking(Part):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Whole | None = None


class OutputConfig(Part):
    effort: str | None = None
    format: Any = None


class MessagesBody(ConversationBody):
    messages: Any
    stop_sequences: Any = None
    tool_choice: dict[str, Any] | str | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None

    def _own_names(self) -> dict[str, str]:
        return {} if self.reasoning_effort else {"reasoning_effort": "output_config.effort"}

    def _prepare(
        self, service: Service, base: GenerationRequest, model: str, params: SamplingParams
    ) -> tuple[Generation, Wire]:
        toolset = Toolset({"tools": self.tools})
        options = self._reply_options(toolset)
        if isinstance(self.tool_choice, dict) and self.tool_choice.get("disable_parallel_tool_use"):
            options["parallel_tool_calls"] = False
        if self.thinking and self.thinking.type == "adaptive" and service.template.new_thought is None:
            options["reasoning_effort"] = "none"  # it leaves the choice to a model that cannot think
        elif self.enable_thinking and self.output_config and self.output_config.effort:
            options["reasoning_effort"] = self.reasoning_effort or self.output_config.effort
        messages = parse_messages([message.to_json() for message in chat_messages(self.system, self.messages)])
        try:
            generation = service.prepare(replace(base, messages=messages, params=params, **options))
        except RequestError as error:
            raise toolset.located(error) from None
        return generation, MessagesWire(model, service.engine.tokenizer, [stop for stop in self._stops if stop])

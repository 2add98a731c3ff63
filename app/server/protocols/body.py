"""What the bodies of the generating routes have in common."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

from rwkv7.errors import RequestError
from rwkv7.sampling_params import MAX_LOGPROBS, SAMPLING_FIELDS, SamplingParams
from rwkv7.server.protocols.aliases import whole
from rwkv7.server.protocols.toolset import Toolset
from rwkv7.server.protocols.translate import renamed, translate
from rwkv7.server.protocols.wire import Wire
from rwkv7.server.schemas import Fields, load_object
from rwkv7.server.settings import Limits
from rwkv7.service.generation import Generation
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service

Whole = Annotated[int, BeforeValidator(whole)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), BeforeValidator(whole)]


class Body(Fields):
    """A request to generate. Whatever names the client used, its attributes have this server's."""

    schema_fields: ClassVar[tuple[str, ...]] = ("response_format",)

    model: str | None = None
    state: str | None = None
    session_id: str | None = None
    session_turn: Whole | None = None
    stream: bool | None = None
    add_special_tokens: bool | None = None
    response_format: Any = None

    # These two are not sent, but filled in by `parse`.
    sampling: SkipJsonSchema[Any] = None  # a dictionary of the fields among `SAMPLING_FIELDS`
    sent_as: SkipJsonSchema[Any] = None  # the client's name for each field that it sent under another

    @classmethod
    @functools.cache
    def names(cls) -> frozenset[str]:
        """The fields that the route takes, without their aliases."""
        return frozenset(SAMPLING_FIELDS.keys() | cls.model_fields.keys() - {"sampling", "sent_as"})

    @classmethod
    def parse(cls, data: bytes, limits: Limits) -> Self:
        fields, sent_as = translate(load_object(data, limits.max_nesting), cls.names())
        fields["sampling"] = {name: fields.pop(name) for name in SAMPLING_FIELDS.keys() & fields.keys()}
        fields["sent_as"] = sent_as
        try:
            return cls._checked(fields, len(data), limits)
        except RequestError as error:
            top_level = {name: path.partition(".")[0] for name, path in sent_as.items()}
            raise renamed(error, top_level) from None

    def given(self) -> dict[str, object]:
        """The fields that identify a request among its retries. Sessions store their digest, so keep their form."""
        fields = {name: value for name, value in super().given().items() if name in self.names()}
        params = self.params()  # which checks the numbers
        for name, value in self.sampling.items():
            fields[name] = float(value) if SAMPLING_FIELDS[name].kind is float else value
        if params.logit_bias:
            fields["logit_bias"] = {token: float(bias) for token, bias in params.logit_bias.items()}
        if "max_completion_tokens" in fields:
            del fields["max_tokens"]  # a copy of it
        return fields

    def params(self, defaults: SamplingParams | None = None) -> SamplingParams:
        """The request's sampling fields. Those that it leaves open are None, or come from `defaults`."""
        try:
            return replace(defaults, **self.sampling) if defaults else SamplingParams(**self.sampling)
        except RequestError as error:
            raise renamed(error, self.sent_as) from None

    def prepare(self, service: Service, base: GenerationRequest, model: str) -> tuple[Generation, Wire]:
        """Make the generation, and the wire that writes its replies.

        `base` says who asks, in which session and within which limits. Its sampling fields are the defaults.
        """
        params = self.params(base.params)
        try:
            return self._prepare(service, base, model, params)
        except RequestError as error:
            raise renamed(error, self._own_names() | self.sent_as) from None

    def _prepare(
        self, service: Service, base: GenerationRequest, model: str, params: SamplingParams
    ) -> tuple[Generation, Wire]:
        raise NotImplementedError

    def _own_names(self) -> dict[str, str]:
        """What this protocol calls the fields that the service's errors name."""
        return {}

    def _check_values(self, limits: Limits) -> None:
        if not isinstance(self.sampling.get("ignore_eos", False), bool):
            raise RequestError("ignore_eos must be true or false", "ignore_eos")
        if len(self._stops) > limits.max_stops:
            raise RequestError(f"stop takes at most {limits.max_stops} strings", "stop")

    @property
    def _stops(self) -> Sequence[str]:
        return self.sampling.get("stop") or ()


class ConversationBody(Body):
    """A request for the assistant's next message, in any of the three chat protocols."""

    schema_fields: ClassVar[tuple[str, ...]] = ("tools", "response_format")

    system: Any = None  # a string by now
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    thinking_budget: Whole | None = None

    def _reply_options(self, toolset: Toolset, logprobs: int | None = None) -> dict[str, Any]:
        """The fields of `ReplyOptions`."""
        effort = self.reasoning_effort
        if effort is None and self.enable_thinking is not None:
            effort = "medium" if self.enable_thinking else "none"
        return {
            "reasoning_effort": effort,
            "thinking_budget": None if self.thinking_budget == -1 else self.thinking_budget,
            "tools": None if self.tools is None and not toolset.functions else toolset.functions,
            "tool_choice": toolset.choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "response_format": self.response_format,
            "logprobs": logprobs,
        }

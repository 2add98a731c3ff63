"""What the bodies of the generating routes have in common."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import BeforeValidator, Field, SkipValidation, TypeAdapter
from pydantic.json_schema import SkipJsonSchema

from rwkv7.chat.messages import Message
from rwkv7.copying import replace
from rwkv7.errors import RequestError
from rwkv7.options.server import Limits
from rwkv7.sampling_params import MAX_LOGPROBS, SAMPLING_FIELDS, SamplingParams
from rwkv7.server.protocols.aliases import ALIASES, as_integer
from rwkv7.server.protocols.body import Json, JsonList, NestedObject, RequestBody, load_object
from rwkv7.server.protocols.toolset import Toolset
from rwkv7.server.protocols.translate import TRANSLATED, renamed, translate
from rwkv7.server.protocols.writer import ResponseWriter
from rwkv7.service.generation import Generation
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service

Prepared = tuple[Generation, ResponseWriter]

Integer = Annotated[int, BeforeValidator(as_integer)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), BeforeValidator(as_integer)]
# Fields that other routes take too.
StartingState = Annotated[str | None, Field(description="The name of a tuned state to start from.")]
SpecialTokens = Annotated[bool | None, Field(description="`false` leaves out the token 0 that comes first.")]
TurnsKept = Annotated[
    Integer | None, Field(description="Continue from this many of the session's first turns, and replace the rest.")
]

_NOT_IDENTIFYING = {"stream", "stream_options", "return_progress", "session_id"}  # a retry may differ in these


class GenerationBody(RequestBody):
    """A request to generate."""

    schema_fields: ClassVar[tuple[str, ...]] = ("response_format",)
    stand_in_models: ClassVar[tuple[str, ...]] = ()  # an unknown model whose name begins so is the served one

    model: str | None = None
    """The served model's name, or that of a tuned state. Optional."""
    state: StartingState = None
    session_id: str | None = None
    """Continue or create this session, and send only what is new. The header `X-Session-Id` does the same."""
    session_turn: TurnsKept = None
    keep_alternatives: bool | None = None
    """Keep the turns that `session_turn` replaces as an alternative, and cache the states that one may start from."""
    keep_partial: bool | None = None
    """If the reply ends early, as when the client disconnects, add the turn to the session as far as it got."""
    stream: bool | None = None
    """Send server-sent events."""
    add_special_tokens: SpecialTokens = None
    response_format: SkipValidation[Json | None] = None
    """Holds the reply to a form: `json_object`, `json_schema`, `choice`, `regex` or `grammar`. `structured_outputs`,
    `guided_json`, `guided_choice`, `guided_regex`, `guided_grammar`, `json_schema` and `grammar` do the same."""

    # `parse` fills these in. The fields above have this server's names, whichever the client used.
    sampling: SkipJsonSchema[Any] = None  # a dictionary of the fields among `SAMPLING_FIELDS`
    sent: SkipJsonSchema[Any] = None  # the client's own JSON
    sent_as: SkipJsonSchema[Any] = None  # the client's name for each field that it sent under another

    @classmethod
    @functools.cache
    def names(cls) -> frozenset[str]:
        """Return the fields that the route takes, without their aliases."""
        return frozenset(SAMPLING_FIELDS.keys() | cls.model_fields.keys() - {"sampling", "sent", "sent_as"})

    @classmethod
    def json_schema(cls) -> Json:
        schema = super().json_schema()
        properties = schema["properties"]
        for field in dataclasses.fields(SamplingParams):
            declared = SAMPLING_FIELDS.get(field.name)
            if not declared:
                continue
            kinds = get_args(field.type)[:-1]  # the last is that of a field left open
            properties[field.name] = {"anyOf": list(map(_schema_of, kinds)), "description": declared.description}
            if declared.kind:
                properties[field.name]["description"] += f" From {declared.low} to {declared.high}."
        properties["max_tokens"]["description"] += " The default is 4096, or 16 for a raw completion."
        for name, aliases in ALIASES.items():
            if aliases and name in properties:
                properties[name]["description"] += f" Other names: `{'`, `'.join(aliases)}`."
        return schema

    @classmethod
    def parse(cls, data: bytes, limits: Limits) -> Self:
        sent = load_object(data, limits.max_nesting)
        fields, sent_as = translate(sent, cls.names())
        sampling = {name: fields.pop(name) for name in SAMPLING_FIELDS.keys() & fields.keys()}
        fields.update(sampling=sampling, sent=sent, sent_as=sent_as)
        try:
            return cls._checked(fields, len(data), limits)
        except RequestError as error:
            top_level = {name: path.partition(".")[0] for name, path in sent_as.items()}
            raise renamed(error, top_level) from None

    def identity(self) -> Json:
        """Return the known fields under the client's names. Numbers and nested objects are in their parsed form."""
        known = (self.sent.keys() & self.names()) | (self.sent.keys() & TRANSLATED)
        fields = {name: self.sent[name] for name in known - _NOT_IDENTIFYING if self.sent[name] is not None}
        for name in fields:
            if isinstance(vars(self).get(name), NestedObject):
                fields[name] = vars(self)[name]
        for name, value in self.sampling.items():
            if SAMPLING_FIELDS[name].kind is float:
                fields[self.sent_as.get(name, name)] = _as_float(value)
            elif name == "logit_bias":
                fields[name] = {token: _as_float(bias) for token, bias in value.items()}
        return fields

    def params(self, defaults: SamplingParams | None = None) -> SamplingParams:
        """Check the request's sampling fields. Those that it leaves open are None, or come from `defaults`."""
        try:
            return SamplingParams(**(vars(defaults) | self.sampling if defaults else self.sampling))
        except RequestError as error:
            raise renamed(error, self.sent_as) from None

    def prepare(self, service: Service, base: GenerationRequest, model: str) -> Prepared:
        """Make the generation, and the writer of its replies.

        `base` says who asks, in which session and within which limits. Its sampling fields are the defaults.
        """
        params = self.params(base.params)
        if self.keep_alternatives or self.keep_partial:
            base = replace(base, keep_alternatives=bool(self.keep_alternatives), keep_partial=bool(self.keep_partial))
        try:
            return self._prepare(service, base, model, params)
        except RequestError as error:
            raise renamed(error, self._own_names() | self.sent_as) from None

    def _prepare(self, service: Service, base: GenerationRequest, model: str, params: SamplingParams) -> Prepared:
        raise NotImplementedError

    def _own_names(self) -> dict[str, str]:
        """Return what this protocol calls the fields that the service's errors name."""
        return {}

    def _check_values(self, limits: Limits) -> None:
        if not isinstance(self.sampling.get("ignore_eos", False), bool):
            raise RequestError("ignore_eos must be true or false", "ignore_eos")
        if len(self.sampling.get("stop", ())) > limits.max_stops:
            raise RequestError(f"stop takes at most {limits.max_stops} strings", "stop")


class ConversationBody(GenerationBody):
    """A request for the assistant's next message, in any of the three chat protocols."""

    schema_fields: ClassVar[tuple[str, ...]] = ("tools", "response_format")

    system: SkipValidation[str | None] = None
    """The system text. It may also be a list of parts."""
    tools: JsonList | None = None
    """Functions, custom tools and namespaces of them that the model may call. Hosted tools are left out."""
    tool_choice: SkipValidation[str | Json | None] = None
    """Whether the model may call tools, must call one, or must call a certain one."""
    parallel_tool_calls: bool | None = None
    """`false` allows at most one call."""
    reasoning_effort: str | None = None
    """`low`, `medium` or `high` makes the model think first; `none` is the default."""
    enable_thinking: bool | None = None
    """`true` is `reasoning_effort` `medium`."""
    thinking_budget: Integer | None = None
    """Close the thought after this many tokens. By itself it turns thinking on."""

    def _reply_to(
        self, messages: Sequence[Message], toolset: Toolset, service: Service, base: GenerationRequest, **more: Any
    ) -> Generation:
        """Prepare the reply. `more` has further fields of its `GenerationRequest`, and wins over the usual ones."""
        effort = self.reasoning_effort
        if effort is None and self.enable_thinking is not None:
            effort = "medium" if self.enable_thinking else "none"
        usual: Json = {
            "messages": messages,
            "reasoning_effort": effort,
            "thinking_budget": None if self.thinking_budget == -1 else self.thinking_budget,
            "tools": None if self.tools is None and not toolset.functions else toolset.functions,
            "tool_choice": toolset.choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "response_format": self.response_format,
        }
        try:
            return service.prepare(replace(base, **usual | more))
        except RequestError as error:
            raise toolset.located(error) from None


@functools.cache
def _schema_of(kind: type) -> Json:
    return TypeAdapter(kind).json_schema()


def _as_float(value: object) -> object:
    """Turn an integer into a float. One too large for that is left for `params` to refuse."""
    return float(value) if type(value) is int and value.bit_length() < 64 else value

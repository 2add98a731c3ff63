"""Turning the arguments of `LLM` and `AsyncLLM` into a generation, and its replies into their results.

The two classes differ only in how they wait for a `Call`.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar

from rwkv7 import thread_offload
from rwkv7.api.completion import Completion, Parser, completion_of
from rwkv7.chat.messages import parse_messages
from rwkv7.chat.raw_prompts import is_batch, parse_prompts
from rwkv7.errors import RequestError
from rwkv7.sampling_params import SamplingParams
from rwkv7.service.generation import Generation
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import PROMPT_COST, Service

if TYPE_CHECKING:
    from pydantic import BaseModel

T = TypeVar("T")

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Iterable[SamplingParams | None] | None


class CommonOptions(TypedDict, total=False):
    session_id: str | None
    session_turn: int | None
    keep_alternatives: bool
    state: str | None
    add_special_tokens: bool
    response_format: "Mapping[str, Any] | type[BaseModel] | None"


class TextOptions(CommonOptions, total=False):
    suffix: str


class ThinkingOptions(CommonOptions, total=False):
    reasoning_effort: str | None
    thinking_budget: int | None


class ChatOptions(ThinkingOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool


@dataclass(frozen=True)
class Call(Generic[T]):
    generation: Generation
    result: Callable[[], T]  # once the generation is done
    has_many_replies: bool = False
    after_round: Callable[[], None] = lambda: None


def listed(value: Any) -> Any:
    """Return an iterable of prompts, messages or token ids as a list. Text and anything else stay as they are."""
    if hasattr(value, "tolist"):  # an array, a tensor or a column, whose items are no plain numbers
        return value.tolist()
    if hasattr(value, "columns"):  # a table would give the names of its columns
        return value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else value


def listed_twice(value: Any) -> Any:
    """Return `listed` of a value, and of each of its items if it is a batch."""
    value = listed(value)
    return list(map(listed, value)) if is_batch(value) else value


def generate(service: Service, prompt: object, params: object, options: TextOptions) -> Call[Any]:
    base, parse = _base_request(options, TextOptions)
    prompts = parse_prompts(prompt)
    thread_offload.charge(len(prompts) * PROMPT_COST)
    if isinstance(params, list):
        each = zip(prompts, _for_each(params, len(prompts)), strict=True)
        requests = [_sampled(base, params, prompts=[prompt]) for prompt, params in each]
    else:
        requests = [_sampled(base, params, prompts=prompts)]
    return _call(service, requests or [base], parse, is_batch(prompt))


def chat(service: Service, messages: object, params: object, options: ChatOptions) -> Call[Any]:
    base, parse = _base_request(options, ChatOptions)
    is_many = isinstance(messages, list) and all(isinstance(each, list) for each in messages)
    conversations = messages if isinstance(messages, list) and is_many else [messages]
    thread_offload.charge(len(conversations) * PROMPT_COST)
    requests = []
    for index, each in enumerate(_for_each(params, len(conversations))):
        try:
            requests.append(_sampled(base, each, messages=parse_messages(conversations[index])))
        except RequestError as error:
            if is_many:
                error.add_note(f"It is conversation {index} of the batch, counting from 0.")
            raise
    return _call(service, requests or [replace(base, tools=None)], parse, is_many)


def stream(service: Service, prompt: object, params: object, options: TextOptions) -> Generation:
    if is_batch(prompt):
        raise RequestError("stream takes one prompt: a string or a non-empty list of token ids", "prompt")
    base, _ = _base_request(options, TextOptions)
    return _stream(service, _sampled(base, params, prompts=parse_prompts(prompt)))


def stream_chat(service: Service, messages: object, params: object, options: ThinkingOptions) -> Generation:
    base, _ = _base_request(options, ThinkingOptions)
    return _stream(service, _sampled(base, params, messages=parse_messages(messages)))


def score(
    service: Service, context: object, continuations: object, state: str | None, add_special_tokens: bool
) -> Call[list[float]]:
    request = GenerationRequest(state=state, add_special_tokens=add_special_tokens)
    scoring = service.prepare_scoring(request, context, continuations)
    return Call(scoring.generation, lambda: [each.logprob for each in scoring.scores()])


def chat_prompt(service: Service, messages: object, options: ChatOptions) -> list[int]:
    """Return the tokens that the model would read before its reply."""
    base, _ = _base_request(options, ChatOptions)
    if base.session_id is not None:
        raise RequestError("session_id is not supported here: give the whole conversation", "session_id")
    generation = service.prepare(replace(base, messages=parse_messages(messages)))
    return list(generation.engine_requests[0].prompt)


def _base_request(options: Mapping[str, Any], allowed: Any) -> tuple[GenerationRequest, Parser | None]:
    """Return a request without a prompt, and what parses the text of its replies."""
    for name in options.keys() - allowed.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    response_format, parse = _json_format(options.get("response_format"))
    fields = {**options, "response_format": response_format}
    if fields.get("thinking_budget") == -1:
        fields["thinking_budget"] = None
    if not isinstance(fields.get("suffix"), str | None):
        raise RequestError("suffix must be a string", "suffix")
    return GenerationRequest(**{name: value for name, value in fields.items() if value is not None}), parse


def _json_format(response_format: Any) -> tuple[object, Parser | None]:
    """Return a `response_format` as HTTP has it, and its parser if it is JSON."""
    if hasattr(response_format, "model_json_schema"):  # a pydantic model, told without importing pydantic
        schema = response_format.model_json_schema()
        for each in (schema, *schema.get("$defs", {}).values()):
            if "properties" in each:  # pydantic would drop any others, after the model had spent tokens on them
                each.setdefault("additionalProperties", False)
        return {"type": "json_schema", "json_schema": {"schema": schema}}, response_format.model_validate_json
    is_json = isinstance(response_format, Mapping) and response_format.get("type") in ("json_schema", "json_object")
    return response_format, json.loads if is_json else None


def _for_each(params: object, count: int) -> list[object]:
    if not isinstance(params, list):
        return [params] * count
    if len(params) != count:
        raise RequestError(f"there are {len(params)} params for {count} prompts: give one, or one for each", "params")
    return params


def _sampled(base: GenerationRequest, params: object, **prompt: Any) -> GenerationRequest:
    if params is None:
        return replace(base, **prompt)
    if not isinstance(params, SamplingParams):
        raise RequestError(f"params must be SamplingParams, not {type(params).__name__}", "params")
    logprobs = None if params.logprobs is None else int(params.logprobs)
    return replace(base, params=params, n=int(params.n or 1), logprobs=logprobs, **prompt)


def _call(service: Service, requests: list[GenerationRequest], parse: Parser | None, as_list: bool) -> Call[Any]:
    generation = service.prepare(requests[0]) if len(requests) == 1 else service.prepare_batch(requests)

    def result() -> Completion | list[Completion]:
        replies = iter(generation.replies)
        completions = [
            completion_of(list(islice(replies, request.n)), request.logprobs is not None, parse)
            for request in requests
            for _ in (request.prompts if request.messages is None else [request.messages])
        ]
        return completions if as_list else completions[0]

    return Call(generation, result, len(generation.replies) > 1)


def _stream(service: Service, request: GenerationRequest) -> Generation:
    if request.n > 1:
        raise RequestError("a stream has one reply, so n must be 1", "n")
    return service.prepare(replace(request, stream=True))

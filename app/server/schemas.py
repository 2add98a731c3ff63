"""The bodies of OpenAI's requests, with the extra fields of vLLM and of other RWKV servers."""

import json
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationError

from rwkv7.chat.prompts import parse_prompts
from rwkv7.engine.errors import RequestError
from rwkv7.engine.params import SamplingParams
from rwkv7.sessions.context import Context
from rwkv7.sessions.job import Job
from rwkv7.sessions.service import Service

T = TypeVar("T")

MAX_N = 128
MAX_CHOICES = 16384  # prompts × n


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None


class Fields(BaseModel):
    """A request's body. Only JSON types are checked here; values are checked where the Python API's are."""

    model_config = ConfigDict(strict=True, extra="allow")

    # Fields that would change the answer but are not implemented, each with the values that ask for nothing.
    # Ignoring them as unknown would give a wrong answer without a word.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate(_load_object(data))
        except ValidationError as error:
            raise _request_error(error) from None
        for name, value in (body.model_extra or {}).items():
            if name in cls.unsupported and value is not None and not _among(value, cls.unsupported[name]):
                allowed = " or ".join(json.dumps(neutral) for neutral in (*cls.unsupported[name], None))
                raise RequestError(f"{name} is not supported: leave it out, or set it to {allowed}", name)
        return body

    def given(self) -> dict[str, object]:
        """The known fields that the client has set. Others may change between the attempts of one request."""
        return {name: value for name in type(self).model_fields if (value := getattr(self, name)) is not None}


class Body(Fields):
    """What both of OpenAI's routes take."""

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"response_format": ({"type": "text"},)}

    model: str | None = None
    state: str | None = None
    session_id: str | None = None
    session_turn: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=MAX_N)
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    penalty_decay: float | None = None
    alpha_presence: float | None = None
    alpha_frequency: float | None = None
    alpha_decay: float | None = None
    logit_bias: dict[Annotated[int, Strict(False)], float] | None = None  # JSON keys are strings
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    stop_tokens: list[int | str] | None = None
    ignore_eos: bool | None = None

    def job(self, service: Service, context: Context) -> Job:
        raise NotImplementedError

    def _params(self, default_max_tokens: int | None = None) -> SamplingParams:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        mixed = self.stop_tokens or []
        return SamplingParams(
            max_tokens=_first(self.max_completion_tokens, self.max_tokens, default_max_tokens),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            presence_penalty=_first(self.presence_penalty, self.alpha_presence),
            frequency_penalty=_first(self.frequency_penalty, self.alpha_frequency),
            penalty_decay=_first(self.penalty_decay, self.alpha_decay),
            logit_bias=self.logit_bias,
            stop=stop + [item for item in mixed if isinstance(item, str)],
            stop_token_ids=(self.stop_token_ids or []) + [item for item in mixed if isinstance(item, int)],
            ignore_eos=bool(self.ignore_eos),
        )


class ChatBody(Body):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = Body.unsupported | {
        "audio": (),
        "enable_think": (False,),
        "enable_thinking": (False,),
        "chat_template_kwargs": ({}, {"enable_thinking": False}),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "logprobs": (False,),
        "modalities": (["text"],),
        "reasoning_effort": ("none", "minimal"),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "top_logprobs": (0,),
        "web_search_options": (),
    }

    messages: Any

    def job(self, service: Service, context: Context) -> Job:
        return service.chat(self.messages, self._params(), context, n=self.n or 1)


class CompletionBody(Body):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = Body.unsupported | {
        "best_of": (1,),
        "echo": (False,),
        "logprobs": (False,),  # not 0, which asks for the chosen token's
        "prompt_logprobs": (),
        "suffix": ("",),
    }

    prompt: Any

    def job(self, service: Service, context: Context) -> Job:
        prompts, n = parse_prompts(self.prompt), self.n or 1
        if not prompts:
            raise RequestError("prompt must not be an empty list", "prompt")
        if len(prompts) * n > MAX_CHOICES:
            raise RequestError(f"the number of prompts times n must not exceed {MAX_CHOICES}", "prompt")
        return service.complete(prompts, self._params(default_max_tokens=16), context, n=n)


def _load_object(data: bytes) -> object:
    # Not pydantic's parser, which refuses half a surrogate pair: a client that cuts text in mid-emoji sends one.
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the request body must be a JSON object")
    return body


def _first(*values: T | None) -> T | None:
    for value in values:
        if value is not None:
            return value
    return None


def _among(value: object, options: tuple[object, ...]) -> bool:
    return any(type(value) is type(option) and value == option for option in options)  # False == 0 in Python


def _request_error(error: ValidationError) -> RequestError:
    problems = error.errors(include_url=False, include_input=False)
    name = str(problems[0]["loc"][0])
    # A field that takes several types has a complaint for each.
    complaints = dict.fromkeys(problem["msg"] for problem in problems if problem["loc"][0] == name)
    return RequestError(f"{name}: {', or '.join(complaints).lower()}", name)

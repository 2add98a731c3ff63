"""The requests of OpenAI's chat and completions."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rwkv7.chat.messages import parse_messages
from rwkv7.chat.prompts import RawPrompt, parse_prompts
from rwkv7.chat.reply import Reply
from rwkv7.errors import RequestError
from rwkv7.sampling_params import SamplingParams
from rwkv7.server.protocols.aliases import whole
from rwkv7.server.protocols.body import Body, ConversationBody, TopLogprobs
from rwkv7.server.protocols.choices_input import chat_messages
from rwkv7.server.protocols.choices_wire import ChatWire, CompletionWire, FullChatWire, FullCompletionWire, Layout
from rwkv7.server.protocols.toolset import Toolset
from rwkv7.server.protocols.wire import Wire
from rwkv7.server.schemas import Part
from rwkv7.server.settings import MAX_CHOICES, Limits
from rwkv7.service.generation import Generation
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service

_COMPLETION_TOKENS = 16  # OpenAI's default limit


class StreamOptions(Part):
    include_usage: bool | None = None


class ChoicesBody(Body):
    max_completion_tokens: Any = None
    n: Annotated[int, Field(ge=1), BeforeValidator(whole)] | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None

    def _check_values(self, limits: Limits) -> None:
        super()._check_values(limits)
        if (self.n or 1) > limits.max_n:
            raise RequestError(f"n must be from 1 to {limits.max_n}", "n")

    def _layout(self, model: str) -> Layout:
        include_usage = bool(self.stream_options and self.stream_options.include_usage)
        return Layout(
            model, self.n or 1, bool(self.return_token_ids), include_usage, bool(self.sampling.get("ignore_eos"))
        )


class ChatBody(ChoicesBody, ConversationBody):
    messages: Any
    chat_template_kwargs: dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None

    def _prepare(
        self, service: Service, base: GenerationRequest, model: str, params: SamplingParams
    ) -> tuple[Generation, Wire]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        toolset, layout = Toolset({"tools": self.tools}), self._layout(model)
        options = self._reply_options(toolset, (self.top_logprobs or 0) if self.logprobs else None)
        messages = parse_messages(chat_messages(self.system, self.messages))
        try:
            generation = service.prepare(replace(base, messages=messages, params=params, n=layout.n, **options))
        except RequestError as error:
            raise toolset.located(error) from None
        if type(generation.replies[0]) is Reply:
            return generation, ChatWire(layout)
        return generation, FullChatWire(layout, toolset, service.engine.tokenizer.pieces if self.logprobs else None)


class CompletionBody(ChoicesBody):
    prompt: Any
    suffix: str | None = None
    echo: bool | None = None
    logprobs: TopLogprobs | Literal[False] | None = None

    def _prepare(
        self, service: Service, base: GenerationRequest, model: str, params: SamplingParams
    ) -> tuple[Generation, Wire]:
        prompts, layout = self._prompts(), self._layout(model)
        if params.max_tokens is None:
            params = replace(params, max_tokens=max(_COMPLETION_TOKENS, params.min_tokens or 0))
        logprobs = None if self.logprobs is False else self.logprobs
        request = replace(
            base,
            prompts=prompts,
            params=params,
            n=layout.n,
            suffix=self.suffix or "",
            response_format=self.response_format,
            logprobs=logprobs,
            score_prompt=bool(self.echo) and logprobs is not None,
        )
        generation = service.prepare(request)
        if logprobs is None and not self.echo:
            return generation, CompletionWire(layout)
        tokenizer = service.engine.tokenizer
        echoes = [each if isinstance(each, str) else tokenizer.decode(each) for each in prompts] if self.echo else []
        return generation, FullCompletionWire(layout, None if logprobs is None else tokenizer.pieces, echoes)

    def _prompts(self) -> list[RawPrompt]:
        prompts = parse_prompts(self.prompt)
        if not prompts:
            raise RequestError("prompt must not be an empty list", "prompt")
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise RequestError(f"the number of prompts times n must not exceed {MAX_CHOICES}", "prompt")
        if self.suffix and self.echo:
            raise RequestError("suffix cannot be used with echo", "suffix")
        return prompts

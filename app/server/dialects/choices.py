"""The requests of OpenAI's chat and completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rwkv7.chat.options import ChatOptions
from rwkv7.chat.prompts import Prompt, parse_prompts
from rwkv7.chat.reply import Reply
from rwkv7.engine.errors import RequestError
from rwkv7.engine.params import MAX_LOGPROBS
from rwkv7.server.dialects.body import Body, first
from rwkv7.server.dialects.choices_wire import ChatWire, CompletionWire, FullChatWire, FullCompletionWire, Layout
from rwkv7.server.dialects.wire import Wire
from rwkv7.server.schemas import Part
from rwkv7.server.settings import MAX_CHOICES, Limits
from rwkv7.sessions.context import Context
from rwkv7.sessions.job import Job
from rwkv7.sessions.service import Service


class StreamOptions(Part):
    include_usage: bool | None = None


class TemplateArguments(Part):
    enable_thinking: bool | None = None


class ChoicesBody(Body):
    schema_fields: ClassVar[tuple[str, ...]] = ("tools", "response_format")

    max_completion_tokens: int | None = None
    n: int | None = Field(None, ge=1)
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    response_format: Any = None

    @property
    def slow(self) -> bool:
        return self.response_format not in (None, {"type": "text"})

    def _check_counts(self, limits: Limits) -> None:
        super()._check_counts(limits)
        if (self.n or 1) > limits.max_n:
            raise RequestError(f"n must be from 1 to {limits.max_n}", "n")

    def _layout(self, model: str) -> Layout:
        include_usage = bool(self.stream_options and self.stream_options.include_usage)
        return Layout(model, self.n or 1, bool(self.return_token_ids), include_usage)


class ChatBody(ChoicesBody):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "audio": (),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    messages: Any
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    enable_thinking: bool | None = None
    enable_think: bool | None = None
    chat_template_kwargs: TemplateArguments | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    @property
    def slow(self) -> bool:
        return super().slow or bool(self.tools)

    def _prepare(self, service: Service, context: Context, model: str) -> tuple[Job, Wire]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        options = ChatOptions(
            reasoning_effort=self._effort(),
            thinking_budget=self.thinking_budget,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            response_format=self.response_format,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
        params, layout = self._params(first(self.max_completion_tokens, self.max_tokens)), self._layout(model)
        job = service.chat(self.messages, params, context, options, n=layout.n)
        if type(job.replies[0]) is Reply:
            return job, ChatWire(layout)
        return job, FullChatWire(layout, service.engine.tokenizer.pieces if self.logprobs else None)

    def _effort(self) -> str | None:
        nested = self.chat_template_kwargs.enable_thinking if self.chat_template_kwargs else None
        switch = first(self.enable_thinking, self.enable_think, nested)
        return first(self.reasoning_effort, None if switch is None else "medium" if switch else "none")


class CompletionBody(ChoicesBody):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"best_of": (1,), "prompt_logprobs": ()}

    prompt: Any
    suffix: str | None = None
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | Literal[False] | None = None

    def _prepare(self, service: Service, context: Context, model: str) -> tuple[Job, Wire]:
        prompts, layout = self._prompts(), self._layout(model)
        logprobs = None if self.logprobs is False else self.logprobs
        job = service.complete(
            prompts,
            self._params(first(self.max_completion_tokens, self.max_tokens, 16)),
            context,
            n=layout.n,
            suffix=self.suffix or "",
            response_format=self.response_format,
            logprobs=logprobs,
            score_prompt=bool(self.echo) and logprobs is not None,
        )
        if logprobs is None and not self.echo:
            return job, CompletionWire(layout)
        tokenizer = service.engine.tokenizer
        echoes = [each if isinstance(each, str) else tokenizer.decode(each) for each in prompts] if self.echo else []
        return job, FullCompletionWire(layout, None if logprobs is None else tokenizer.pieces, echoes)

    def _prompts(self) -> list[Prompt]:
        prompts = parse_prompts(self.prompt)
        if not prompts:
            raise RequestError("prompt must not be an empty list", "prompt")
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise RequestError(f"the number of prompts times n must not exceed {MAX_CHOICES}", "prompt")
        if self.suffix and self.echo:
            raise RequestError("suffix cannot be used with echo", "suffix")
        return prompts

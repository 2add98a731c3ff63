"""The requests of OpenAI's chat and completions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SkipValidation

from rwkv7.chat.messages import parse_messages
from rwkv7.chat.raw_prompts import RawPrompt, parse_prompts
from rwkv7.chat.reply import Reply
from rwkv7.copying import replace
from rwkv7.errors import RequestError
from rwkv7.options.server import MAX_CHOICES, Limits
from rwkv7.sampling_params import SamplingParams
from rwkv7.server.protocols.aliases import as_integer
from rwkv7.server.protocols.body import Json, JsonList, NestedObject
from rwkv7.server.protocols.generation_body import ConversationBody, GenerationBody, Prepared, TopLogprobs
from rwkv7.server.protocols.openai.input import chat_messages
from rwkv7.server.protocols.openai.writer import (
    ChatWriter,
    CompletionWriter,
    OutputOptions,
    PlainChatWriter,
    PlainCompletionWriter,
)
from rwkv7.server.protocols.toolset import Toolset
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service

_COMPLETION_TOKENS = 16  # OpenAI's default limit


class StreamOptions(NestedObject):
    include_usage: bool | None = None


class OpenAIBody(GenerationBody):
    max_completion_tokens: SkipValidation[int | None] = None
    """Wins over `max_tokens`."""
    n: Annotated[int, Field(ge=1), BeforeValidator(as_integer)] | None = None
    """Choices for each prompt."""
    stream_options: StreamOptions | None = None
    """`include_usage` ends the stream with a chunk that has `usage` and no choices."""
    return_token_ids: bool | None = None
    """Add `token_ids` to each choice."""
    return_progress: bool | None = None
    """Until the first token, stream chunks with no choices and `prompt_progress`: `processed` of `total` tokens."""

    def _check_values(self, limits: Limits) -> None:
        super()._check_values(limits)
        if (self.n or 1) > limits.max_n:
            raise RequestError(f"n must be from 1 to {limits.max_n}", "n")

    def _output_options(self, model: str) -> OutputOptions:
        include_usage = bool(self.stream_options and self.stream_options.include_usage)
        is_load_test = bool(self.sampling.get("ignore_eos"))
        token_ids, progress = bool(self.return_token_ids), bool(self.return_progress)
        return OutputOptions(model, self.n or 1, token_ids, include_usage, is_load_test, progress)


class ChatBody(OpenAIBody, ConversationBody):
    messages: JsonList
    """The conversation, in text. A final assistant message is continued."""
    chat_template_kwargs: Json | None = None
    """May hold `enable_thinking`."""
    logprobs: bool | None = None
    """Report log-probabilities."""
    top_logprobs: TopLogprobs | None = None
    """The number of alternatives to report for each token."""

    def _prepare(self, service: Service, base: GenerationRequest, model: str, params: SamplingParams) -> Prepared:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        toolset, options = Toolset({"tools": self.tools}), self._output_options(model)
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        messages = parse_messages(chat_messages(self.system, self.messages))
        generation = self._reply_to(messages, toolset, service, base, params=params, n=options.n, logprobs=logprobs)
        if type(generation.replies[0]) is Reply:
            return generation, PlainChatWriter(options)
        return generation, ChatWriter(options, toolset, service.engine.tokenizer.pieces if self.logprobs else None)


class CompletionBody(OpenAIBody):
    prompt: SkipValidation[str | list[Any]]
    """Text, token ids, or a list of either."""
    suffix: str | None = None
    """The text after the gap that the model is to fill."""
    echo: bool | None = None
    """Put the prompt before the text, and its log-probabilities before the text's."""
    logprobs: TopLogprobs | Literal[False] | None = None
    """Report log-probabilities, with this many alternatives for each token."""

    def _prepare(self, service: Service, base: GenerationRequest, model: str, params: SamplingParams) -> Prepared:
        prompts, options = self._prompts(), self._output_options(model)
        if params.max_tokens is None:
            params = replace(params, max_tokens=max(_COMPLETION_TOKENS, params.min_tokens or 0))
        logprobs = None if self.logprobs is False else self.logprobs
        request = replace(
            base,
            prompts=prompts,
            params=params,
            n=options.n,
            suffix=self.suffix or "",
            response_format=self.response_format,
            logprobs=logprobs,
            score_prompt=bool(self.echo) and logprobs is not None,
        )
        generation = service.prepare(request)
        if logprobs is None and not self.echo:
            return generation, PlainCompletionWriter(options)
        tokenizer = service.engine.tokenizer
        echoed = prompts if self.echo else []
        echoes = [each if isinstance(each, str) else tokenizer.decode(each) for each in echoed]
        return generation, CompletionWriter(options, None if logprobs is None else tokenizer.pieces, echoes)

    def _prompts(self) -> list[RawPrompt]:
        prompts = parse_prompts(self.prompt)
        if not prompts:
            raise RequestError("prompt must not be an empty list", "prompt")
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise RequestError(f"the number of prompts times n must not exceed {MAX_CHOICES}", "prompt")
        if self.suffix and self.echo:
            raise RequestError("suffix cannot be used with echo", "suffix")
        return prompts

"""The Python API."""

import os
import weakref
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, overload

from rwkv7.chat.messages import parse_messages
from rwkv7.chat.prompts import is_batch, parse_prompts
from rwkv7.chat.reply import Reply
from rwkv7.errors import RequestError
from rwkv7.llm_sessions import Sessions
from rwkv7.options.declare import describe_keywords, from_keywords
from rwkv7.options.engine import EngineOptions
from rwkv7.options.sessions import SessionOptions
from rwkv7.sampling_params import SamplingParams
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What a model generated for one prompt.

    Attributes:
        text: The reply, without the stop string or stop token that ended it.
        token_ids: Every generated token, those that stopped the reply included.
        finish_reason: "stop" at the model's own ending or a stop of yours; "length" at `max_tokens`.
        prompt_tokens: The length of the prompt, with a session's whole history.
        cached_tokens: The part of that which was not read again.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int


class LLM:
    """A loaded model. Calls from several threads share one batch.

    Raises:
        LoadError: The model cannot be loaded with these options.

    Args:
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        template: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        device: str | None = None,
        dtype: str | None = None,
        state_dtype: str | None = None,
        quantize: str | None = None,
        max_batch: int | None = None,
        data_dir: str | os.PathLike[str] | None = None,
        states: Mapping[str, str | os.PathLike[str]] | None = None,
        allow_state_mismatch: bool = False,
        prefix_cache: bool = True,
        device_cache: int | str | None = None,
        host_cache: int | str | None = None,
        disk_cache: int | str | None = None,
    ) -> None:
        keywords = locals()
        self._service = Service.load(from_keywords(EngineOptions, keywords), from_keywords(SessionOptions, keywords))
        self._close = weakref.finalize(self, self._service.close)  # also runs when the program exits

    @property
    def sessions(self) -> Sessions:
        """The sessions in the data folder."""
        return Sessions(self._service, self)

    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is also a sequence of strings
        self,
        prompt: str | Sequence[int],
        params: SamplingParams | None = None,
        *,
        session_id: str | None = None,
        session_turn: int | None = None,
        state: str | None = None,
        add_special_tokens: bool = True,
    ) -> Completion: ...

    @overload
    def generate(
        self,
        prompt: Sequence[str | Sequence[int]],
        params: SamplingParams | None = None,
        *,
        session_id: str | None = None,
        session_turn: int | None = None,
        state: str | None = None,
        add_special_tokens: bool = True,
    ) -> list[Completion]: ...

    def generate(
        self,
        prompt: str | Sequence[int] | Sequence[str | Sequence[int]],
        params: SamplingParams | None = None,
        *,
        session_id: str | None = None,
        session_turn: int | None = None,
        state: str | None = None,
        add_special_tokens: bool = True,
    ) -> Completion | list[Completion]:
        """Continue a text or a list of token ids. A list of prompts runs as a batch and gives a list, in order.

        With `session_id`, the prompt follows that session's earlier prompts and replies. `state` names a tuned state
        to start from. `add_special_tokens=False` leaves out the token 0 that otherwise comes first.
        """
        request = _text_request(prompt, params, session_id, session_turn, state, add_special_tokens)
        completions = [_completion(reply) for reply in self._service.prepare(request).wait()]
        return completions if is_batch(prompt) else completions[0]

    def stream(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams | None = None,
        *,
        session_id: str | None = None,
        session_turn: int | None = None,
        state: str | None = None,
        add_special_tokens: bool = True,
    ) -> Generator[str, None, None]:
        """Like `generate` for one prompt, yielding text as it comes. Closing or dropping the stream cancels it."""
        if is_batch(prompt):
            raise RequestError("stream takes one prompt: a string or a non-empty list of token ids", "prompt")
        request = _text_request(prompt, params, session_id, session_turn, state, add_special_tokens)
        yield from self._service.prepare(request).stream_text()

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams | None = None,
        *,
        session_id: str | None = None,
        session_turn: int | None = None,
        state: str | None = None,
    ) -> Completion:
        """Reply to messages such as `{"role": "user", "content": "Hi"}`. A final assistant message is continued.

        With `session_id`, pass only the new messages: the session holds the earlier ones. `session_turn` continues from
        that many of its first turns and replaces the later ones, which is how a reply is retried.
        """
        request = _chat_request(messages, params, session_id, session_turn, state)
        return _completion(self._service.prepare(request).wait()[0])

    def stream_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams | None = None,
        *,
        session_id: str | None = None,
        session_turn: int | None = None,
        state: str | None = None,
    ) -> Generator[str, None, None]:
        """Like `chat`, yielding text as it comes. Closing or dropping the stream cancels it."""
        request = _chat_request(messages, params, session_id, session_turn, state)
        yield from self._service.prepare(request).stream_text()

    def close(self) -> None:
        """Save the sessions' states and free the model. Calls that are still running raise `EngineError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


LLM.__doc__ = describe_keywords(LLM, EngineOptions, SessionOptions)


def _text_request(
    prompt: object,
    params: SamplingParams | None,
    session_id: str | None,
    session_turn: int | None,
    state: str | None,
    add_special_tokens: bool,
) -> GenerationRequest:
    return GenerationRequest(
        prompts=parse_prompts(prompt),
        params=_checked(params),
        session_id=session_id,
        session_turn=session_turn,
        state=state,
        add_special_tokens=add_special_tokens,
    )


def _chat_request(
    messages: object, params: SamplingParams | None, session_id: str | None, session_turn: int | None, state: str | None
) -> GenerationRequest:
    return GenerationRequest(
        messages=parse_messages(messages),
        params=_checked(params),
        session_id=session_id,
        session_turn=session_turn,
        state=state,
    )


def _checked(params: SamplingParams | None) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise RequestError(f"params must be SamplingParams, not {type(params).__name__}", "params")
    return params or SamplingParams()


def _completion(reply: Reply) -> Completion:
    assert reply.finish_reason is not None
    return Completion(
        text=reply.text,
        token_ids=reply.token_ids,
        finish_reason=reply.finish_reason,
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.cached_tokens,
    )

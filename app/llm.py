"""The Python API."""

import math
import os
import weakref
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, Self, overload

from rwkv7.chat.messages import parse_messages
from rwkv7.chat.prompts import is_batch, parse_prompts
from rwkv7.chat.reply import Reply
from rwkv7.engine.options import EngineOptions
from rwkv7.engine.units import in_bytes
from rwkv7.errors import RequestError
from rwkv7.llm_sessions import Sessions
from rwkv7.sampling_params import SamplingParams
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service
from rwkv7.sessions.options import SessionOptions, data_folder
from rwkv7.weights.errors import LoadError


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

    Args:
        model: A file, a folder, `owner/repo`, `owner/repo/file`, a size such as "1.5b", "demo" or "synthetic:1.5B".
        template: "g1" or "world". By default "world" if the checkpoint's name says so.
        tokenizer: "world", "bytes" or a file. By default it follows from the checkpoint.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        dtype: "float16" or "float32", for the weights.
        state_dtype: The same for the recurrent state.
        quantize: "int8", "w8a8" or "fp8" for eight-bit weights, or "int6" or "int4".
        max_batch: The most sequences that run at once; others wait their turn.
        data_dir: Where sessions are kept. By default the platform's folder for user data.
        states: Tuned starting states: a name for each file.
        allow_state_mismatch: Load a state that was tuned for other weights, with a warning.
        prefix_cache: Let calls without a session resume from states that earlier calls left.
        device_cache: Room for idle states on the device: bytes, or a size such as "2GiB".
        host_cache: The same in host memory.
        disk_cache: The same in files.

    Raises:
        LoadError: The model cannot be loaded with these options.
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
        if states and not hasattr(states, "items"):
            raise LoadError(f"states must map each name to a file, not be a {type(states).__name__}.")
        options = EngineOptions(
            model=None if model is None else os.fspath(model),
            tokenizer=None if tokenizer is None else os.fspath(tokenizer),
            device=device,
            dtype=dtype,
            state_dtype=state_dtype,
            quantize=quantize,
            max_batch=max_batch,
            states=tuple((name, os.fspath(file)) for name, file in (states or {}).items()),
            allow_state_mismatch=allow_state_mismatch,
            device_cache=_budget("device_cache", device_cache),
            host_cache=_budget("host_cache", host_cache),
            disk_cache=_budget("disk_cache", disk_cache),
        )
        folder = data_folder(None if data_dir is None else os.fspath(data_dir))
        self._service = Service.load(options, template, SessionOptions(data_dir=folder, prefix_cache=prefix_cache))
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


def _budget(name: str, size: int | str | None) -> int | None:
    if isinstance(size, str):
        try:
            return in_bytes(size)
        except ValueError as error:
            raise LoadError(f"{name} must be a size: {error}.") from None
    if size is None:
        return None
    # -1 and True may be meant as "no limit", but would empty the cache.
    if size is True or not (isinstance(size, Real) and size >= 0):
        raise LoadError(f"{name} must be a size: {size!r} is not a number of bytes.")
    return size if size == math.inf else int(size)  # a float, as in 2e9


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

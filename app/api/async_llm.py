"""`AsyncLLM`, whose calls wait in an event loop."""

import asyncio
import functools
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, overload

from rwkv7 import thread_offload
from rwkv7.api import calls
from rwkv7.api.calls import (
    Call,
    ChatOptions,
    Conversation,
    Params,
    Prompt,
    TextOptions,
    ThinkingOptions,
    listed,
    listed_twice,
)
from rwkv7.api.completion import Completion
from rwkv7.api.llm import LLM
from rwkv7.api.progress import progress_bar
from rwkv7.api.sessions import Sessions
from rwkv7.api.states import States
from rwkv7.sampling_params import SamplingParams
from rwkv7.service.generation import Generation
from rwkv7.service.request import append_request
from rwkv7.sessions.records import LOCAL, make_key

if TYPE_CHECKING:
    from rwkv7.api.forward import ForwardResult, Output, State

T = TypeVar("T")
P = ParamSpec("P")


def _on_thread(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Make a method that calls this one of `self._blocking` on a thread. Cancelling it only ends the wait."""

    @functools.wraps(method)
    async def awaitable(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return await asyncio.to_thread(method, self._blocking, *arguments, **keywords)

    return awaitable


class AsyncSessions:
    """`AsyncLLM.sessions`: the methods of `LLM.sessions`, to be awaited."""

    def __init__(self, llm: LLM) -> None:
        self._blocking, self._service = llm.sessions, llm._service

    async def append(
        self,
        session_id: str,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        text: str | None = None,
        state: str | None = None,
    ) -> dict[str, Any]:
        """Read messages or raw text as a turn without a reply, creating the session if need be."""
        key = make_key(LOCAL, session_id)
        request = append_request(messages, text, session_id=session_id, state=state)
        await _wait(Call(await thread_offload.run(self._service.prepare, request), lambda: None))
        return (await thread_offload.run(self._service.sessions.load, key)).describe()

    list = _on_thread(Sessions.list)
    search = _on_thread(Sessions.search)
    get = _on_thread(Sessions.get)
    update = _on_thread(Sessions.update)
    fork = _on_thread(Sessions.fork)
    rewind = _on_thread(Sessions.rewind)
    select = _on_thread(Sessions.select)
    export = _on_thread(Sessions.export)
    import_ = _on_thread(Sessions.import_)
    delete = _on_thread(Sessions.delete)


class AsyncStates:
    """`AsyncLLM.states`: the methods of `LLM.states`, to be awaited."""

    def __init__(self, llm: LLM) -> None:
        self._blocking = llm.states

    put = _on_thread(States.put)
    get = _on_thread(States.get)
    list = _on_thread(States.list)
    delete = _on_thread(States.delete)


class AsyncLLM:
    """The methods of `LLM`, for `await` and `async for`. Calls from all tasks share one batch.

    Cancelling a task frees its slots. The constructor takes `LLM`'s arguments, and blocks while the model loads.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._blocking = LLM(model, **options)
        self._service = self._blocking._service
        self.sessions = AsyncSessions(self._blocking)
        self.states = AsyncStates(self._blocking)

    @overload
    async def generate(  # type: ignore[overload-overlap]  # a str is also an iterable of strings
        self, prompt: Prompt, params: Params = None, *, use_tqdm: bool = True, **options: Unpack[TextOptions]
    ) -> Completion: ...

    @overload
    async def generate(
        self, prompt: Iterable[Prompt], params: Params = None, *, use_tqdm: bool = True, **options: Unpack[TextOptions]
    ) -> list[Completion]: ...

    async def generate(
        self, prompt: object, params: Params = None, *, use_tqdm: bool = True, **options: Unpack[TextOptions]
    ) -> Any:
        """See `LLM.generate`."""
        call = await thread_offload.run(calls.generate, self._service, listed_twice(prompt), listed(params), options)
        return await _wait(call, use_tqdm)

    @overload
    async def chat(
        self, messages: Conversation, params: Params = None, *, use_tqdm: bool = True, **options: Unpack[ChatOptions]
    ) -> Completion: ...

    @overload
    async def chat(
        self,
        messages: Iterable[Conversation],
        params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...

    async def chat(
        self, messages: object, params: Params = None, *, use_tqdm: bool = True, **options: Unpack[ChatOptions]
    ) -> Any:
        """See `LLM.chat`."""
        call = await thread_offload.run(calls.chat, self._service, listed_twice(messages), listed(params), options)
        return await _wait(call, use_tqdm)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[TextOptions]
    ) -> AsyncGenerator[str, None]:
        """See `LLM.stream`."""
        return self._stream(calls.stream, listed(prompt), params, options)

    def stream_chat(
        self, messages: Conversation, params: SamplingParams | None = None, **options: Unpack[ThinkingOptions]
    ) -> AsyncGenerator[str, None]:
        """See `LLM.stream_chat`."""
        return self._stream(calls.stream_chat, listed(messages), params, options)

    async def score(
        self,
        context: Prompt,
        continuations: Iterable[Prompt],
        *,
        add_special_tokens: bool = True,
        state: str | None = None,
        use_tqdm: bool = True,
    ) -> list[float]:
        """See `LLM.score`."""
        texts = listed(context), listed_twice(continuations)
        return await _wait(
            await thread_offload.run(calls.score, self._service, *texts, state, add_special_tokens), use_tqdm
        )

    async def forward(
        self,
        tokens: Sequence[int],
        state: "State | str | None" = None,
        *,
        output: "Output" = "logits",
        all_tokens: bool = False,
    ) -> "ForwardResult":
        """See `LLM.forward`."""
        from rwkv7.api.forward import forward

        return await _wait(await asyncio.to_thread(forward, self._service, listed(tokens), state, output, all_tokens))

    tokenize = _on_thread(LLM.tokenize)
    detokenize = _on_thread(LLM.detokenize)
    tokenize_chat = _on_thread(LLM.tokenize_chat)
    render_chat = _on_thread(LLM.render_chat)
    close = _on_thread(LLM.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _stream(self, prepare: Callable[..., Generation], *arguments: object) -> AsyncGenerator[str, None]:
        async with await thread_offload.run(prepare, self._service, *arguments) as generation:
            async for _ in generation:
                text = generation.replies[0].take_text()
                if text:
                    yield text


async def _wait(call: Call[T], use_tqdm: bool = False) -> T:
    with progress_bar(call, use_tqdm):
        async with call.generation:
            async for _ in call.generation:
                call.after_round()
    return await asyncio.to_thread(call.result) if call.has_many_replies else call.result()

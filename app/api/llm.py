"""`LLM`, whose calls block."""

import os
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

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
from rwkv7.api.progress import progress_bar
from rwkv7.api.sessions import Sessions
from rwkv7.api.states import States
from rwkv7.engine.token_ids import checked_ids
from rwkv7.errors import RequestError
from rwkv7.options.declare import describe_keywords, from_keywords
from rwkv7.options.engine import EngineOptions
from rwkv7.options.sessions import SessionOptions
from rwkv7.sampling_params import SamplingParams
from rwkv7.service.service import Service
from rwkv7.weights.tokenizer import END_OF_TEXT

if TYPE_CHECKING:  # it imports torch, which a bad option should not have to wait for
    from rwkv7.api.forward import ForwardResult, Output, State

T = TypeVar("T")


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
        attention_window: int | None = None,
        speculate: str | os.PathLike[str] | None = None,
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

    @property
    def states(self) -> States:
        """The tuned states in the data folder, which can change while the model runs."""
        return States(self._service, self)

    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is also an iterable of strings
        self, prompt: Prompt, params: Params = None, *, use_tqdm: bool = True, **options: Unpack[TextOptions]
    ) -> Completion: ...

    @overload
    def generate(
        self, prompt: Iterable[Prompt], params: Params = None, *, use_tqdm: bool = True, **options: Unpack[TextOptions]
    ) -> list[Completion]: ...

    def generate(
        self, prompt: object, params: Params = None, *, use_tqdm: bool = True, **options: Unpack[TextOptions]
    ) -> Any:
        """Continue a text or a list of token ids. Several prompts run as one batch and give a list, in order.

        Args:
            params: One for all prompts, or one for each.
            use_tqdm: Show a progress bar during a long call, on a terminal or in a notebook.
            session_id: The prompt follows this session's earlier prompts and replies.
            session_turn: Continue from this many of the session's first turns, and replace the later ones.
            keep_alternatives: Keep the turns that `session_turn` replaces, for `sessions.select`.
            state: The name of a tuned state to start from.
            add_special_tokens: False leaves out the token 0 that otherwise comes first.
            response_format: A pydantic model, or a dictionary as over HTTP.
            suffix: The text after a gap that the model is to fill.
        """
        return _wait(calls.generate(self._service, listed_twice(prompt), listed(params), options), use_tqdm)

    @overload
    def chat(
        self, messages: Conversation, params: Params = None, *, use_tqdm: bool = True, **options: Unpack[ChatOptions]
    ) -> Completion: ...

    @overload
    def chat(
        self,
        messages: Iterable[Conversation],
        params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...

    def chat(
        self, messages: object, params: Params = None, *, use_tqdm: bool = True, **options: Unpack[ChatOptions]
    ) -> Any:
        """Reply to messages such as `{"role": "user", "content": "Hi"}`. A final assistant message is continued.

        Several conversations run as one batch and give a list, in order. With `session_id`, pass only the new messages.
        It takes the keywords of `generate` but `suffix`, and these as over HTTP: `tools`, `tool_choice`,
        `parallel_tool_calls`, `reasoning_effort` and `thinking_budget`.
        """
        return _wait(calls.chat(self._service, listed_twice(messages), listed(params), options), use_tqdm)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[TextOptions]
    ) -> Generator[str, None, None]:
        """Like `generate` for one prompt, yielding text as it comes. Closing or dropping the stream cancels it."""
        yield from calls.stream(self._service, listed(prompt), params, options).stream_text()

    def stream_chat(
        self, messages: Conversation, params: SamplingParams | None = None, **options: Unpack[ThinkingOptions]
    ) -> Generator[str, None, None]:
        """Like `chat` without tools, yielding the reply's text as it comes. Closing or dropping it cancels it."""
        yield from calls.stream_chat(self._service, listed(messages), params, options).stream_text()

    def score(
        self,
        context: Prompt,
        continuations: Iterable[Prompt],
        *,
        add_special_tokens: bool = True,
        state: str | None = None,
        use_tqdm: bool = True,
    ) -> list[float]:
        """Return each continuation's log-probability after the context, summed over its tokens.

        The context is read once. Each text is tokenised by itself, so put the space before a word in the continuation.
        """
        call = calls.score(self._service, listed(context), listed_twice(continuations), state, add_special_tokens)
        return _wait(call, use_tqdm)

    def forward(
        self,
        tokens: Sequence[int],
        state: "State | str | None" = None,
        *,
        output: "Output" = "logits",
        all_tokens: bool = False,
    ) -> "ForwardResult":
        """Read exactly these tokens, and return the logits after the last one together with the new state.

        Args:
            state: One that this method has returned, which stays as it is, or the name of a tuned state.
            output: "hidden" gives the vector that the head reads, in place of the logits.
            all_tokens: Give a row for each token.
        """
        from rwkv7.api.forward import forward

        return _wait(forward(self._service, listed(tokens), state, output, all_tokens))

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return a text's token ids, by default after a token 0."""
        if not isinstance(text, str):
            raise RequestError(f"text must be a string, not {type(text).__name__}", "text")
        start = [END_OF_TEXT] if add_special_tokens else []
        token_ids = self._service.engine.tokenizer.encode(text)
        return token_ids if token_ids[:1] == start else start + token_ids

    def detokenize(self, tokens: Iterable[int]) -> str:
        """Return the text of token ids. Token 0 has none."""
        engine = self._service.engine
        token_ids = listed(tokens)
        if not isinstance(token_ids, list):
            raise RequestError("tokens must be a list of token ids", "tokens")
        return engine.tokenizer.decode(checked_ids(token_ids, engine.vocab_size, "tokens"))

    def tokenize_chat(self, messages: Conversation, **options: Unpack[ChatOptions]) -> list[int]:
        """Return exactly the token ids that `chat` would have the model read before its reply."""
        return calls.chat_prompt(self._service, listed(messages), options)

    def render_chat(self, messages: Conversation, **options: Unpack[ChatOptions]) -> str:
        """Return the text of `tokenize_chat`."""
        return self.detokenize(self.tokenize_chat(messages, **options))

    def close(self) -> None:
        """Save the sessions' states and free the model. Calls that are still running raise `EngineError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


LLM.__doc__ = describe_keywords(LLM, EngineOptions, SessionOptions)


def _wait(call: Call[T], use_tqdm: bool = False) -> T:
    with progress_bar(call, use_tqdm), closing(iter(call.generation)) as rounds:
        for _ in rounds:
            call.after_round()
    return call.result()

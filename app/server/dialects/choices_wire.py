"""The responses of chat and of completions, which are lists of choices."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quote
from typing import ClassVar, NamedTuple

from rwkv7.chat.calls import CallDelta
from rwkv7.chat.reply import Reply, Score
from rwkv7.engine.messages import Logprobs
from rwkv7.server.dialects.logprobs import Columns, entries
from rwkv7.server.dialects.wire import Wire, compact, compact_in_steps
from rwkv7.server.errors import describe

_DONE = "data: [DONE]\n\n"


class Layout(NamedTuple):
    """What a request says about the form of its response."""

    model: str
    n: int
    token_ids: bool
    include_usage: bool


def usage(replies: Sequence[Reply], n: int = 1) -> dict[str, object]:
    prompts = replies[::n]  # a prompt counts once, however many choices it has
    prompt_tokens = sum(reply.prompt_tokens for reply in prompts)
    completion_tokens = sum(len(reply.token_ids) for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in prompts)},
        "completion_tokens_details": {"reasoning_tokens": sum(reply.reasoning_tokens for reply in replies)},
    }


class ChoicesWire(Wire):
    """Plain text. Subclasses that write more override `chunk`, so that plain tokens pay nothing for it."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, layout: Layout) -> None:
        model, self.n, self._token_ids, self._include_usage = layout
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        fixed = self._head | {"object": self.chunk_object} | ({"usage": None} if self._include_usage else {})
        self._chunk_start = f'data: {compact(fixed)[:-1]},"choices":[{{"index":'
        self._begun: set[int] = set()

    def whole(self, replies: Sequence[Reply]) -> dict[str, object]:
        choices = [
            {"index": reply.index, "logprobs": None, **self._content(reply), "finish_reason": reply.outcome}
            | ({"token_ids": reply.token_ids} if self._token_ids else {})
            for reply in replies
        ]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": usage(replies, self.n)}

    def opening(self, replies: Sequence[Reply]) -> str:
        """These APIs have no opening event. The role goes out with the first token, for the reason in `keep_alive`."""
        return ""

    def keep_alive(self) -> str:
        """A comment: load testers count a chunk with choices as a token, and many programs fail on one without."""
        return ": keep-alive\n\n"

    def chunk(self, reply: Reply) -> str:
        text = reply.take_text()
        first = reply.index not in self._begun
        if first:
            self._begun.add(reply.index)
        elif not (text or reply.finish_reason or self._token_ids):
            return ""
        finish = f'"{reply.finish_reason}"' if reply.finish_reason else "null"
        token_ids = f',"token_ids":{reply.take_tokens()}' if self._token_ids else ""
        return (
            f"{self._chunk_start}{reply.index},{self._delta(quote(text), first)},"
            f'"logprobs":null,"finish_reason":{finish}{token_ids}}}]}}\n\n'
        )

    def ending(self, replies: Sequence[Reply]) -> str:
        if not self._include_usage:
            return _DONE
        last = self._head | {"object": self.chunk_object, "choices": [], "usage": usage(replies, self.n)}
        return f"data: {compact(last)}\n\n{_DONE}"

    def failure(self, error: Exception) -> str:
        return f"data: {compact(describe(error)[1])}\n\n{_DONE}"

    def _event(self, reply: Reply, content: dict[str, object]) -> str:
        choice = {"logprobs": None, **content, "finish_reason": reply.outcome}
        if self._token_ids:
            choice["token_ids"] = reply.take_tokens()
        fields = compact_in_steps(choice) if self.slow else compact(choice)
        return f"{self._chunk_start}{reply.index},{fields[1:]}]}}\n\n"

    @abstractmethod
    def _content(self, reply: Reply) -> dict[str, object]: ...

    @abstractmethod
    def _delta(self, quoted: str, first: bool) -> str: ...


class ChatWire(ChoicesWire):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, reply: Reply) -> dict[str, object]:
        message = reply.message().to_json()
        return {"message": message | {"content": None} if reply.tool_calls and not message["content"] else message}

    def _delta(self, quoted: str, first: bool) -> str:
        return f'"delta":{{"role":"assistant","content":{quoted}}}' if first else f'"delta":{{"content":{quoted}}}'


class FullChatWire(ChatWire):
    """With thoughts and tool calls, and with log-probabilities if it is given the vocabulary's `pieces`."""

    def __init__(self, layout: Layout, pieces: Sequence[bytes] | None) -> None:
        super().__init__(layout)
        self.slow = pieces is not None
        self._pieces = pieces

    def chunk(self, reply: Reply) -> str:
        delta: dict[str, object] = {}
        if reply.index not in self._begun:
            self._begun.add(reply.index)
            delta["role"] = "assistant"
        if reasoning := reply.take_reasoning():
            delta["reasoning_content"] = reasoning
        if (text := reply.take_text()) or (reply.finish_reason and not reply.tool_calls):
            delta["content"] = text
        if calls := reply.take_calls():
            delta["tool_calls"] = list(map(_call_delta, calls))
        if not (delta or reply.finish_reason or self._token_ids):
            return ""
        return self._event(reply, {"delta": delta, "logprobs": self._logprobs(reply.take_scores())})

    def _content(self, reply: Reply) -> dict[str, object]:
        return super()._content(reply) | {"logprobs": self._logprobs(reply.scores)}

    def _logprobs(self, scores: Sequence[Score]) -> dict[str, object] | None:
        return None if self._pieces is None else {"content": entries(scores, self._pieces), "refusal": None}


class CompletionWire(ChoicesWire):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _content(self, reply: Reply) -> dict[str, object]:
        return {"text": reply.text}

    def _delta(self, quoted: str, first: bool) -> str:
        return f'"text":{quoted}'


class FullCompletionWire(CompletionWire):
    """With the text of each prompt in `echoes`, if there are any, and log-probabilities if it is given `pieces`."""

    def __init__(self, layout: Layout, pieces: Sequence[bytes] | None, echoes: Sequence[str]) -> None:
        super().__init__(layout)
        self.slow = True
        self._pieces = pieces
        self._echoes = echoes
        self._columns: dict[int, Columns] = {}

    def chunk(self, reply: Reply) -> str:
        return self._event(reply, self._content(reply))

    def _content(self, reply: Reply) -> dict[str, object]:
        echo = reply.index not in self._begun and bool(self._echoes)
        self._begun.add(reply.index)
        text = (self._echoes[reply.index // self.n] if echo else "") + reply.take_text()
        if self._pieces is None:
            return {"text": text}
        scores: list[tuple[int, Logprobs | None]] = [*(reply.prompt_scores if echo else ()), *reply.take_scores()]
        if reply.index not in self._columns:
            self._columns[reply.index] = Columns(self._pieces)
        return {"text": text, "logprobs": self._columns[reply.index].of(scores)}


def _call_delta(delta: CallDelta) -> dict[str, object]:
    fields = delta.call.to_json() if delta.first else {"function": {"arguments": delta.call.arguments}}
    return {"index": delta.position, **fields}

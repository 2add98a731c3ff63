"""The responses of chat and of completions, which are lists of choices."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quote
from typing import ClassVar, NamedTuple

from rwkv7.chat.messages import ToolCall
from rwkv7.chat.reply import Reply, Score
from rwkv7.engine.messages import Logprobs
from rwkv7.server.errors import describe
from rwkv7.server.protocols.logprobs import CompletionLogprobs, chat_logprobs
from rwkv7.server.protocols.toolset import Toolset, custom_input
from rwkv7.server.protocols.writer import ResponseWriter, compact, compact_in_steps

_DONE = "data: [DONE]\n\n"


class OutputOptions(NamedTuple):
    """What a request says about the form of its response."""

    model: str
    n: int
    token_ids: bool
    include_usage: bool
    is_load_test: bool  # it has `ignore_eos`
    progress: bool = False


def usage(replies: Sequence[Reply], n: int = 1) -> dict[str, object]:
    prompts = replies[::n]  # a prompt counts once, however many choices it has
    prompt_tokens = sum(reply.prompt_tokens for reply in prompts)
    completion_tokens = sum(len(reply.token_ids) for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in prompts)},
        "completion_tokens_details": {
            "reasoning_tokens": sum(reply.reasoning_tokens for reply in replies),
            "accepted_prediction_tokens": sum(reply.accepted_prediction_tokens for reply in replies),
            "rejected_prediction_tokens": sum(reply.rejected_prediction_tokens for reply in replies),
        },
    }


class OpenAIWriter(ResponseWriter):
    """Writes plain text. Subclasses that write more override `chunk`, so that plain tokens pay nothing for it."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, options: OutputOptions) -> None:
        model, self.n, self._token_ids, self._include_usage, self._is_load_test, self.reports_progress = options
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
        """Write nothing. The role goes out with the first token, as load testers time that."""
        return ""

    def keep_alive(self) -> str:
        """Write a chunk with no text. A load tester would count that as a token, so it gets a comment."""
        if self._is_load_test:
            return ": keep-alive\n\n"
        return f'{self._chunk_start}0,{self._delta(quote(""), False)},"logprobs":null,"finish_reason":null}}]}}\n\n'

    def progress(self, processed: int, total: int) -> str:
        fields = {
            "object": self.chunk_object,
            "choices": [],
            "prompt_progress": {"processed": processed, "total": total},
        }
        return f"data: {compact(self._head | fields)}\n\n"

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
        fields = compact_in_steps(choice) if self.has_scores else compact(choice)
        return f"{self._chunk_start}{reply.index},{fields[1:]}]}}\n\n"

    @abstractmethod
    def _content(self, reply: Reply) -> dict[str, object]: ...

    @abstractmethod
    def _delta(self, quoted: str, first: bool) -> str: ...


class PlainChatWriter(OpenAIWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, reply: Reply) -> dict[str, object]:
        return {"message": {"role": "assistant", "content": reply.text}}

    def _delta(self, quoted: str, first: bool) -> str:
        return f'"delta":{{"role":"assistant","content":{quoted}}}' if first else f'"delta":{{"content":{quoted}}}'


class ChatWriter(PlainChatWriter):
    """Writes thoughts and tool calls too, and log-probabilities if it is given the vocabulary's `pieces`."""

    def __init__(self, options: OutputOptions, toolset: Toolset, pieces: Sequence[bytes] | None) -> None:
        super().__init__(options)
        self.has_scores = pieces is not None
        self._toolset = toolset
        self._pieces = pieces

    def chunk(self, reply: Reply) -> str:
        delta: dict[str, object] = {}
        if reply.index not in self._begun:
            self._begun.add(reply.index)
            delta["role"] = "assistant"
        reasoning, text, scores = reply.take_reasoning(), reply.take_text(), reply.take_scores()
        if reasoning:
            delta["reasoning_content"] = reasoning
        if text or (reply.finish_reason and not reply.tool_calls):
            delta["content"] = text
        if calls := self._call_deltas(reply):
            delta["tool_calls"] = calls
        if not (delta or scores or reply.finish_reason or self._token_ids):
            return ""
        return self._event(reply, {"delta": delta, "logprobs": self._logprobs(scores)})

    def _content(self, reply: Reply) -> dict[str, object]:
        message = reply.message().to_json()
        if reply.tool_calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = list(map(self._call, reply.tool_calls))
        return {"message": message, "logprobs": self._logprobs(reply.scores)}

    def _call(self, call: ToolCall) -> dict[str, object]:
        if self._is_custom(call):
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        return call.to_json()

    def _call_deltas(self, reply: Reply) -> list[dict[str, object]]:
        """List what is new in the calls. A custom tool's input comes at the end, when its JSON can be taken off."""
        deltas = []
        for position, call, first in reply.take_calls():
            if self._is_custom(call):
                deltas += [{"index": position, **self._call(call._replace(arguments=""))}] if first else []
            else:
                fields = call.to_json() if first else {"function": {"arguments": call.arguments}}
                deltas.append({"index": position, **fields})
        if reply.finish_reason:
            for position, call in enumerate(reply.tool_calls):
                if self._is_custom(call):
                    deltas.append({"index": position, "custom": {"input": custom_input(call.arguments)}})
        return deltas

    def _is_custom(self, call: ToolCall) -> bool:
        return self._toolset.client_tool(call.name).custom

    def _logprobs(self, scores: Sequence[Score]) -> dict[str, object] | None:
        return None if self._pieces is None else {"content": chat_logprobs(scores, self._pieces), "refusal": None}


class PlainCompletionWriter(OpenAIWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _content(self, reply: Reply) -> dict[str, object]:
        return {"text": reply.text}

    def _delta(self, quoted: str, first: bool) -> str:
        return f'"text":{quoted}'


class CompletionWriter(PlainCompletionWriter):
    """Writes each prompt's text in `echoes` too, if there are any, and log-probabilities if it is given `pieces`."""

    def __init__(self, options: OutputOptions, pieces: Sequence[bytes] | None, echoes: Sequence[str]) -> None:
        super().__init__(options)
        self.has_scores = True
        self._pieces = pieces
        self._echoes = echoes
        self.echo_size = options.n * sum(map(len, echoes))
        self._logprobs: dict[int, CompletionLogprobs] = {}

    def chunk(self, reply: Reply) -> str:
        return self._event(reply, self._content(reply))

    def _content(self, reply: Reply) -> dict[str, object]:
        echo = reply.index not in self._begun and bool(self._echoes)
        self._begun.add(reply.index)
        text = (self._echoes[reply.index // self.n] if echo else "") + reply.take_text()
        if self._pieces is None:
            return {"text": text}
        scores: list[tuple[int, Logprobs | None]] = [*(reply.prompt_scores if echo else ()), *reply.take_scores()]
        if reply.index not in self._logprobs:
            self._logprobs[reply.index] = CompletionLogprobs(self._pieces)
        return {"text": text, "logprobs": self._logprobs[reply.index].of(scores)}

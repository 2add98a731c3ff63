"""OpenAI's response objects, whole and as server-sent events.

Events are pasted together from strings, because a busy server writes tens of thousands a second. All text is escaped
to ASCII: some clients split lines at U+2028 and U+0085.
"""

import json
import secrets
import time
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quote
from typing import ClassVar

from rwkv7.chat.reply import Reply
from rwkv7.server.schemas import Body

DONE = "data: [DONE]\n\n"


def event(body: object) -> str:
    return f"data: {_compact(body)}\n\n"


def usage(replies: Sequence[Reply], n: int = 1) -> dict[str, object]:
    prompts = replies[::n]  # a prompt counts once, however many choices it has
    prompt_tokens = sum(reply.prompt_tokens for reply in prompts)
    completion_tokens = sum(len(reply.token_ids) for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in prompts)},
    }


class Wire:
    """The response to one request."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, body: Body) -> None:
        self._n = body.n or 1
        self._token_ids = bool(body.return_token_ids)
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        fixed = self._head | {"object": self.chunk_object} | ({"usage": None} if self._include_usage else {})
        self._chunk_start = f'data: {_compact(fixed)[:-1]},"choices":[{{"index":'
        self._begun: set[int] = set()

    def whole(self, replies: Sequence[Reply]) -> dict[str, object]:
        choices = [
            {"index": reply.index, **self._content(reply.text), "logprobs": None, "finish_reason": reply.finish_reason}
            | ({"token_ids": reply.token_ids} if self._token_ids else {})
            for reply in replies
        ]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": usage(replies, self._n)}

    def chunk(self, reply: Reply) -> str:
        """One event with all that is new in a reply, or nothing if there is nothing to tell."""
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
            return DONE
        last = {"object": self.chunk_object, "choices": [], "usage": usage(replies, self._n)}
        return event(self._head | last) + DONE

    def _content(self, text: str) -> dict[str, object]:
        raise NotImplementedError

    def _delta(self, quoted: str, first: bool) -> str:
        raise NotImplementedError


class ChatWire(Wire):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, text: str) -> dict[str, object]:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, quoted: str, first: bool) -> str:
        # The role goes out with the first token, since load testers take any chunk for a token.
        return f'"delta":{{"role":"assistant","content":{quoted}}}' if first else f'"delta":{{"content":{quoted}}}'


class CompletionWire(Wire):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str) -> dict[str, object]:
        return {"text": text}

    def _delta(self, quoted: str, first: bool) -> str:
        return f'"text":{quoted}'


def _compact(body: object) -> str:
    return json.dumps(body, separators=(",", ":"))

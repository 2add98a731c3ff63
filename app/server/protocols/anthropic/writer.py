"""The message objects, events and errors of Anthropic's Messages API."""

import json
import secrets
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quote

from rwkv7.chat.reply import Reply
from rwkv7.server.errors import describe
from rwkv7.server.protocols.block_writer import BlockKind, BlockWriter, ContentBlock, blocks_of
from rwkv7.server.protocols.body import Json
from rwkv7.server.protocols.writer import compact
from rwkv7.weights.tokenizer import Tokenizer

_DELTAS = {
    "thought": '"type":"thinking_delta","thinking"',
    "text": '"type":"text_delta","text"',
    "call": '"type":"input_json_delta","partial_json"',
}
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def in_anthropic_shape(status: int, body: Json) -> Json:
    """Turn an error's body from OpenAI's shape into Anthropic's."""
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": body["error"] | {"type": kind}}


class MessagesWriter(BlockWriter):
    def __init__(self, model: str, tokenizer: Tokenizer, stop_sequences: Sequence[str]) -> None:
        super().__init__()
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._tokenizer = tokenizer
        self._stops = stop_sequences

    def whole(self, replies: Sequence[Reply]) -> dict[str, object]:
        (reply,) = replies
        content = list(map(_content, blocks_of(reply.message())))
        return {**self._head, "content": content, **self._stop_reason(reply), "usage": _usage(reply)}

    def keep_alive(self) -> str:
        return _event("ping")

    def ending(self, replies: Sequence[Reply]) -> str:
        (reply,) = replies
        return _event("message_delta", delta=self._stop_reason(reply), usage=_usage(reply)) + _event("message_stop")

    def failure(self, error: Exception) -> str:
        return f"event: error\ndata: {compact(in_anthropic_shape(*describe(error)))}\n\n"

    def opening(self, replies: Sequence[Reply]) -> str:
        empty: dict[str, object] = {"content": [], "stop_reason": None, "stop_sequence": None}
        return _event("message_start", message={**self._head, **empty, "usage": _usage(replies[0])})

    def _open(self, block: ContentBlock) -> str:
        return _event("content_block_start", index=self._position, content_block=_content(block))

    def _fill(self, reply: Reply, kind: BlockKind, text: str) -> str:
        return (
            'event: content_block_delta\ndata: {"type":"content_block_delta",'
            f'"index":{self._position},"delta":{{{_DELTAS[kind]}:{quote(text)}}}}}\n\n'
        )

    def _close(self, reply: Reply, block: ContentBlock, last: bool) -> str:
        return _event("content_block_stop", index=self._position)

    def _stop_reason(self, reply: Reply) -> dict[str, str | None]:
        if reply.outcome == "stop" and self._stops:
            # What stopped the reply follows its text among the last tokens.
            longest = max(len(stop.encode(errors="replace")) for stop in self._stops)
            tail, end = self._tokenizer.decode(reply.token_ids[-longest - 32 :]), reply.text[-4:]
            for stop in self._stops:
                if end + stop in tail:
                    return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": _REASONS[reply.outcome], "stop_sequence": None}


def _content(block: ContentBlock) -> dict[str, object]:
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        arguments = json.loads(block.text)
    except (ValueError, RecursionError):  # not begun, or cut off
        arguments = {}
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}


def _usage(reply: Reply) -> dict[str, int]:
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,  # in this API the two add up to the prompt
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(reply.token_ids),
    }


def _event(name: str, /, **fields: object) -> str:
    return f"event: {name}\ndata: {compact({'type': name, **fields})}\n\n"

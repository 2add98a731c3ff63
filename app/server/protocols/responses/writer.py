"""The response objects and events of OpenAI's Responses API."""

import re
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii as quote
from typing import Any

from rwkv7.chat.reply import Reply
from rwkv7.server.errors import describe
from rwkv7.server.protocols.block_writer import BlockKind, BlockWriter, ContentBlock, blocks_of
from rwkv7.server.protocols.logprobs import chat_logprobs
from rwkv7.server.protocols.toolset import Toolset, custom_input
from rwkv7.server.protocols.writer import compact

# Of each kind of block: the prefix of its item's id, the stem of its events' names, and the field for its whole text.
_NAMES = {
    "thought": ("rs", "response.reasoning_text", "text"),
    "text": ("msg", "response.output_text", "text"),
    "call": ("fc", "response.function_call_arguments", "arguments"),
    "custom": ("ctc", "response.custom_tool_call_input", "input"),
}


def locate_item(item_id: str) -> tuple[str, int] | None:
    """Return the id of the response that made an item, and the item's position in its output."""
    found = re.fullmatch(r"[a-z]+_([0-9a-f]+)_([0-9]{1,6})", item_id)
    return (f"resp_{found[1]}", int(found[2])) if found else None


class ResponsesWriter(BlockWriter):
    """Writes a response. `head` has its id and the request's settings. With `pieces`, text has log-probabilities."""

    def __init__(self, head: Mapping[str, Any], toolset: Toolset, pieces: Sequence[bytes] | None = None) -> None:
        super().__init__()
        self.has_scores = pieces is not None
        self._head = head
        self._toolset = toolset
        self._pieces = pieces
        self._in_custom_call = False
        self._sequence = -1
        self._delta_start = ""

    def whole(self, replies: Sequence[Reply]) -> dict[str, object]:
        (reply,) = replies
        blocks, cut_off = blocks_of(reply.message()), reply.finish_reason == "length"
        output = [self._item(reply, block, at, last=at == len(blocks) - 1) for at, block in enumerate(blocks)]
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(reply.token_ids),
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + len(reply.token_ids),
        }
        details = {"reason": "max_output_tokens"} if cut_off else None
        status = "incomplete" if cut_off else "completed"
        return self._response(status, output=output, usage=usage, incomplete_details=details)

    def keep_alive(self) -> str:
        """Send a real event, because Codex does not count comments as activity."""
        if self._kind is None:
            return self._event("response.in_progress", response=self._response("in_progress"))
        # Some clients replace what they have gathered with the response in such an event, so an empty delta serves.
        return self._delta("", ',"logprobs":[]' if self._kind == "text" else "")

    def ending(self, replies: Sequence[Reply]) -> str:
        # Also when its status is incomplete: the official client's stream helper takes no other event for the end.
        return self._event("response.completed", response=self.whole(replies))

    def failure(self, error: Exception) -> str:
        cause = describe(error)[1]["error"]
        failed = self._response("failed", error={"code": "server_error", "message": cause["message"]})
        # The official client raises on an event that has `error`; others wait for the failed response.
        fields = {"code": cause["code"], "message": cause["message"], "param": cause["param"], "error": cause}
        return self._event("error", **fields) + self._event("response.failed", response=failed)

    def opening(self, replies: Sequence[Reply]) -> str:
        response = self._response("in_progress")
        return "".join(self._event(f"response.{name}", response=response) for name in ("created", "in_progress"))

    def _open(self, block: ContentBlock) -> str:
        self._in_custom_call = self._is_custom(block)
        name, place = f"{self._names(block)[1]}.delta", self._place(block)
        self._delta_start = f"event: {name}\ndata: {compact({'type': name, **place})[:-1]}"
        item = self._shell(block, self._position) | {"status": "in_progress"}
        events = self._event("response.output_item.added", output_index=self._position, item=item)
        if block.kind != "call":
            events += self._event("response.content_part.added", **place, part=self._part(block, []))
        return events

    def _fill(self, reply: Reply, kind: BlockKind, text: str) -> str:
        if self._in_custom_call:
            return ""  # its input comes in one piece, at the end, when the JSON around it can be taken off
        if kind != "text":
            return self._delta(text, "")
        logprobs = compact(chat_logprobs(reply.take_scores(), self._pieces)) if self._pieces else "[]"
        return self._delta(text, f',"logprobs":{logprobs}')

    def _delta(self, text: str, logprobs: str) -> str:
        self._sequence += 1
        return f'{self._delta_start},"sequence_number":{self._sequence},"delta":{quote(text)}{logprobs}}}\n\n'

    def _close(self, reply: Reply, block: ContentBlock, last: bool) -> str:
        _, stem, field = self._names(block)
        place, item = self._place(block), self._item(reply, block, self._position, last)
        events, done = "", {field: block.text}
        if self._in_custom_call:
            events, done = self._delta(item["input"], ""), {field: item["input"]}
        elif block.kind == "call":
            done["name"] = item["name"]
        elif block.kind == "text":
            done["logprobs"] = item["content"][0]["logprobs"]
        events += self._event(f"{stem}.done", **place, **done)
        if block.kind != "call":
            events += self._event("response.content_part.done", **place, part=item["content"][0])
        return events + self._event("response.output_item.done", output_index=self._position, item=item)

    def _item(self, reply: Reply, block: ContentBlock, position: int, last: bool) -> dict[str, Any]:
        item = self._shell(block, position)
        item["status"] = "incomplete" if last and reply.finish_reason == "length" else "completed"
        if block.kind != "call":
            scored = chat_logprobs(reply.scores, self._pieces) if self._pieces and block.kind == "text" else []
            item["content"] = [self._part(block, scored)]
        return item

    def _shell(self, block: ContentBlock, position: int) -> dict[str, Any]:
        shell = {"id": self._item_id(block, position)}
        if block.kind == "call":
            tool = self._toolset.client_tool(block.call.name)
            shell |= {"call_id": block.call.id, "name": tool.name}
            if tool.namespace:
                shell["namespace"] = tool.namespace
            if tool.custom:
                return {**shell, "type": "custom_tool_call", "input": custom_input(block.text)}
            return {**shell, "type": "function_call", "arguments": block.text}
        if block.kind == "thought":
            return {**shell, "type": "reasoning", "summary": [], "content": []}
        return {**shell, "type": "message", "role": "assistant", "content": []}

    def _part(self, block: ContentBlock, logprobs: Sequence[object]) -> dict[str, object]:
        if block.kind == "thought":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _place(self, block: ContentBlock) -> dict[str, object]:
        place = {"item_id": self._item_id(block, self._position), "output_index": self._position}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item_id(self, block: ContentBlock, position: int) -> str:
        return f"{self._names(block)[0]}_{self._head['id'].removeprefix('resp_')}_{position}"

    def _names(self, block: ContentBlock) -> tuple[str, str, str]:
        return _NAMES["custom" if self._is_custom(block) else block.kind]

    def _is_custom(self, block: ContentBlock) -> bool:
        return block.kind == "call" and self._toolset.client_tool(block.call.name).custom

    def _response(self, status: str, **fields: object) -> dict[str, object]:
        empty: dict[str, object] = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**self._head, "object": "response", "status": status, **empty, **fields}

    def _event(self, name: str, /, **fields: object) -> str:
        self._sequence += 1
        return f"event: {name}\ndata: {compact({'type': name, 'sequence_number': self._sequence, **fields})}\n\n"

"""Writing a reply as blocks that are opened, filled and closed in turn, as Responses and Messages both do."""

from abc import abstractmethod
from typing import Literal, NamedTuple

from rwkv7.chat.messages import Message, ToolCall
from rwkv7.chat.reply import Reply
from rwkv7.server.protocols.writer import ResponseWriter

BlockKind = Literal["thought", "text", "call"]

_NO_CALL = ToolCall("", "", "")


class ContentBlock(NamedTuple):
    kind: BlockKind
    text: str  # of a call, its arguments
    call: ToolCall = _NO_CALL


def blocks_of(message: Message) -> list[ContentBlock]:
    """Split a reply into its blocks. One that has nothing else has an empty text."""
    thought = [ContentBlock("thought", message.reasoning)] if message.reasoning else []
    calls = [ContentBlock("call", call.arguments, call) for call in message.tool_calls]
    text = [ContentBlock("text", message.content)] if message.content or not (thought or calls) else []
    return thought + text + calls


class BlockWriter(ResponseWriter):
    def __init__(self) -> None:
        self._kind: BlockKind | None = None  # of the open block
        self._position = -1

    def chunk(self, reply: Reply) -> str:
        events = ""
        thought = reply.take_reasoning() if reply.reasoning else ""
        if thought:
            if self._kind != "thought":
                events += self._next(reply, ContentBlock("thought", ""))
            events += self._fill(reply, "thought", thought)
        if text := reply.take_text():
            if self._kind != "text":
                events += self._next(reply, ContentBlock("text", ""))
            events += self._fill(reply, "text", text)
        if reply.tool_calls:
            for _, call, first in reply.take_calls():
                if first:
                    events += self._next(reply, ContentBlock("call", "", call))
                if call.arguments:
                    events += self._fill(reply, "call", call.arguments)
        if reply.finish_reason:
            if self._kind is None:
                events += self._next(reply, ContentBlock("text", ""))
            events += self._close(reply, blocks_of(reply.message())[self._position], last=True)
        return events

    def _next(self, reply: Reply, block: ContentBlock) -> str:
        closing = self._close(reply, blocks_of(reply.message())[self._position], last=False) if self._kind else ""
        self._kind = block.kind
        self._position += 1
        return closing + self._open(block)

    @abstractmethod
    def _open(self, block: ContentBlock) -> str: ...

    @abstractmethod
    def _fill(self, reply: Reply, kind: BlockKind, text: str) -> str: ...

    @abstractmethod
    def _close(self, reply: Reply, block: ContentBlock, last: bool) -> str: ...

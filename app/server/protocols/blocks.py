"""Responses and Messages both send a reply as blocks, each of which is opened, filled and closed in turn."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rwkv7.chat.messages import Message, ToolCall
from rwkv7.chat.reply import Reply
from rwkv7.server.protocols.wire import Wire

Kind = Literal["thought", "text", "call"]

_NO_CALL = ToolCall("", "", "")


class Block(NamedTuple):
    kind: Kind
    text: str  # of a call, its arguments
    call: ToolCall = _NO_CALL


def blocks_of(message: Message) -> list[Block]:
    """A reply that has nothing else has an empty text."""
    thought = [Block("thought", message.reasoning)] if message.reasoning else []
    calls = [Block("call", call.arguments, call) for call in message.tool_calls]
    return [*thought, *([Block("text", message.content)] if message.content or not (thought or calls) else []), *calls]


class BlockWire(Wire):
    def __init__(self) -> None:
        self._started = False
        self._kind: Kind | None = None  # of the open block
        self._position = -1

    def opening(self, replies: Sequence[Reply]) -> str:
        if self._started:
            return ""
        self._started = True
        return self._start(replies[0])

    def chunk(self, reply: Reply) -> str:
        events = "" if self._started else self.opening([reply])
        if reply.reasoning and (thought := reply.take_reasoning()):
            if self._kind != "thought":
                events += self._next(reply, Block("thought", ""))
            events += self._fill(reply, "thought", thought)
        if text := reply.take_text():
            if self._kind != "text":
                events += self._next(reply, Block("text", ""))
            events += self._fill(reply, "text", text)
        if reply.tool_calls:
            for _, call, first in reply.take_calls():
                if first:
                    events += self._next(reply, Block("call", "", call))
                events += self._fill(reply, "call", call.arguments) if call.arguments else ""
        if reply.finish_reason:
            if self._kind is None:
                events += self._next(reply, Block("text", ""))
            events += self._close(reply, blocks_of(reply.message())[self._position], last=True)
        return events

    def _next(self, reply: Reply, block: Block) -> str:
        closing = self._close(reply, blocks_of(reply.message())[self._position], last=False) if self._kind else ""
        self._kind = block.kind
        self._position += 1
        return closing + self._open(block)

    @abstractmethod
    def _start(self, reply: Reply) -> str: ...

    @abstractmethod
    def _open(self, block: Block) -> str: ...

    @abstractmethod
    def _fill(self, reply: Reply, kind: Kind, text: str) -> str: ...

    @abstractmethod
    def _close(self, reply: Reply, block: Block, last: bool) -> str: ...

"""Reading tool calls as they arrive. A grammar has shaped them, so each is one line that begins with its name."""

import json
import re
from typing import NamedTuple

from rwkv7.chat.messages import ToolCall
from rwkv7.chat.tools import CallForm

_START = re.compile(r'\{"name":("(?:[^"\\]|\\.)*"),"arguments":')


class CallDelta(NamedTuple):
    position: int  # among the reply's calls
    call: ToolCall  # with only the new part of its arguments
    first: bool


class CallReader:
    def __init__(self, form: CallForm) -> None:
        self.calls: list[ToolCall] = []
        self._form = form
        self._held = ""
        self._in_arguments = False
        self._taken: list[int] = []  # how much of each call's arguments has been taken

    def add(self, text: str) -> None:
        self._held += text
        while self._in_arguments or self._open():
            line, newline, rest = self._held.partition("\n")
            arguments = line.removesuffix("}")  # that brace closes the call, unless more follows on the line
            self.calls[-1] = self.calls[-1]._replace(arguments=self.calls[-1].arguments + arguments)
            if not newline:
                self._held = line[len(arguments) :]
                return
            self._held, self._in_arguments = rest, False

    def take(self) -> list[CallDelta]:
        """What was added since the last call."""
        known = len(self._taken)
        self._taken += [0] * (len(self.calls) - known)
        deltas = []
        for position in range(max(known - 1, 0), len(self.calls)):
            call = self.calls[position]
            fresh = call.arguments[self._taken[position] :]
            if fresh or position >= known:
                deltas.append(CallDelta(position, call._replace(arguments=fresh), position >= known))
                self._taken[position] = len(call.arguments)
        return deltas

    def _open(self) -> bool:
        """Begin the next call, if all of its name has arrived."""
        if start := _START.search(self._held):
            self.calls.append(ToolCall(self._form.new_id(), json.loads(start[1]), ""))
            self._held, self._in_arguments = self._held[start.end() :], True
        return self._in_arguments

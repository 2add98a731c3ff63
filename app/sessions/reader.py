"""How the loaded model reads a log: its tokens, and the marks that its turns leave."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from rwkv7.chat.messages import Message, parse_messages
from rwkv7.chat.template import Template
from rwkv7.chat.tools import parse_tools
from rwkv7.engine.engine import Engine
from rwkv7.engine.messages import END_OF_TEXT
from rwkv7.engine.token_ids import checked_ids, in_vocabulary
from rwkv7.sessions.errors import UnknownState
from rwkv7.sessions.log import Mark, Setup, Turn
from rwkv7.sessions.names import digest, name_after

# Its tokens stand for the template, so that a release which renders turns differently voids the older marks.
_PROBE = (Message("user", " a\r\n\n\nb "), Message("assistant", "<think>c</think> d\n\ne "), Message("system", "f"))


class History(NamedTuple):
    token_ids: list[int]
    marks: list[Mark]  # before the first turn, and then after each


class Reader:
    def __init__(self, engine: Engine, template: Template) -> None:
        self.template = template
        self.tokenizer = engine.tokenizer
        self.vocabulary = digest([piece.hex() for piece in engine.tokenizer.pieces])
        self._engine = engine
        self._style = digest([self.vocabulary, self.message_ids(_PROBE), template.head("g")])

    def encode(self, text: str) -> list[int]:
        """Text of a chat."""
        token_ids = self.tokenizer.encode(text)
        # In a vocabulary of bytes NUL is token 0, which would end the document in mid-conversation.
        return [token for token in token_ids if token != END_OF_TEXT] if "\0" in text else token_ids

    def message_ids(self, messages: Sequence[Message]) -> list[int]:
        return [token for text in self.template.turns(messages) for token in self.encode(text)]

    def opening(self, setup: Setup) -> list[int]:
        """The tokens before the first turn."""
        start = [END_OF_TEXT] if setup.add_special_tokens and not setup.state else []
        if not (setup.system or setup.tools):
            return start
        return start + self.encode(self.template.head(setup.system, parse_tools(list(setup.tools))))

    def starting_name(self, state: str) -> str:
        """The name of a state that has read nothing: the tuned one called `state`, or zeros."""
        states = self._engine.states
        if state and not (isinstance(state, str) and state in states):
            known = f"use {' or '.join(map(repr, states))}" if states else "none is"
            raise UnknownState(f"state {state!r:.100} is not loaded; {known}", "state")
        return states[state] if state else "0"

    def origin(self, setup: Setup) -> Mark:
        return Mark(self._reading(setup), self.starting_name(setup.state), 0, self.opening(setup))

    def holds(self, mark: Mark, setup: Setup) -> bool:
        """Whether a stored mark is one that this model would have made."""
        return mark.reading == self._reading(setup) and in_vocabulary(mark.unread, self._engine.vocab_size)

    def advance(self, mark: Mark, setup: Setup, token_ids: Sequence[int]) -> Mark:
        """The mark after a turn of these tokens."""
        tokens = [*mark.unread, *token_ids]
        # A prediction takes reading a token, and the next prompt of a raw session may be empty.
        read = tokens[:-1] if setup.kind == "raw" else tokens
        name, position = name_after(mark.name, read), mark.position + len(read)
        return dataclasses.replace(mark, name=name, position=position, unread=tokens[len(read) :])

    def replay(self, setup: Setup, turns: Sequence[Turn]) -> History:
        marks = [self.origin(setup)]
        history = list(marks[0].unread)
        for turn in turns:
            history += (token_ids := self._turn_ids(turn))
            marks.append(self.advance(marks[-1], setup, token_ids))
        return History(history, marks)

    def check(self, token_ids: Sequence[int]) -> None:
        checked_ids(token_ids, self._engine.vocab_size, "prompt")

    def _turn_ids(self, turn: Turn) -> Sequence[int]:
        if turn.messages:
            return self.message_ids(parse_messages(turn.messages))
        if turn.vocabulary == self.vocabulary and in_vocabulary(turn.token_ids, self._engine.vocab_size):
            return turn.token_ids
        return self.tokenizer.encode(turn.text)

    def _reading(self, setup: Setup) -> str:
        before = [self.starting_name(setup.state), setup.add_special_tokens, setup.system, setup.tools]
        return digest([self._style, setup.kind, *before])

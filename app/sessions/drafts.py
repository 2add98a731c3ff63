"""A turn in the making: the tokens that it adds to a history, and the record that it leaves once answered.

A request without a session is a draft on an empty history that is never committed. So both feed the model the same ids.
"""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from rwkv7.chat.messages import Message, split_begun, split_system
from rwkv7.chat.prompts import Prompt
from rwkv7.chat.reply import Reply
from rwkv7.chat.template import Lead
from rwkv7.engine.messages import END_OF_TEXT
from rwkv7.sessions.context import Context
from rwkv7.sessions.log import Kind, Setup, Turn
from rwkv7.sessions.reader import Reader


class Draft(Protocol):
    kind: Kind
    token_ids: list[int]  # what the model reads after the history
    checkpoint: int  # how many of those the recorded turn begins with, whatever the reply
    boundaries: list[int]  # where in them each message starts, and the last one ends
    lead: Lead

    def setup(self, current: Setup) -> Setup:
        """What is to come before the turns, given what has so far."""

    def record(self, reply: Reply) -> tuple[Turn, list[int]]:
        """The turn for the log, and the tokens that a later reading of it gives."""


class ChatDraft:
    """Unless `answered`, the messages are only read, and a last one from the assistant is not continued."""

    kind: Kind = "chat"

    def __init__(self, reader: Reader, messages: Sequence[Message], *, answered: bool = True) -> None:
        self._reader = reader
        self._answered = answered
        self._system, messages = split_system(messages)
        messages, self._begun = split_begun(messages) if answered else (messages, "")
        self._messages = messages

        self.token_ids: list[int] = []
        self.boundaries = [0]
        for text in reader.template.turns(messages):
            self.token_ids += reader.encode(text)
            self.boundaries.append(len(self.token_ids))
        self.checkpoint = len(self.token_ids)
        cue = reader.template.cue(self._begun)
        self.lead = cue.lead
        if answered:
            self.token_ids += reader.encode(cue.text)

    def setup(self, current: Setup) -> Setup:
        return current if self._system is None else dataclasses.replace(current, system=self._system)

    def record(self, reply: Reply) -> tuple[Turn, list[int]]:
        answer = [Message("assistant", self._begun + reply.text)] if self._answered else []
        turn = Turn([message.to_json() for message in (*self._messages, *answer)])
        return turn, self.token_ids[: self.checkpoint] + self._reader.message_ids(answer)


class RawDraft:
    kind: Kind = "raw"

    def __init__(self, reader: Reader, prompt: Prompt) -> None:
        self._reader = reader
        if isinstance(prompt, str):
            self.token_ids = reader.tokenizer.encode(prompt)
        else:
            reader.check(prompt)  # before they are hashed
            self.token_ids = list(prompt)
        self.checkpoint = len(self.token_ids)
        self.boundaries: list[int] = []
        self.lead = Lead()

    def setup(self, current: Setup) -> Setup:
        return current

    def record(self, reply: Reply) -> tuple[Turn, list[int]]:
        token_ids = self.token_ids + self._without_stop(reply)
        text = self._reader.tokenizer.decode(token_ids)
        return Turn(text=text, token_ids=token_ids, vocabulary=self._reader.vocabulary), token_ids

    def _without_stop(self, reply: Reply) -> list[int]:
        """The reply's ids, less the stop token or stop string that its caller never saw."""
        if reply.finish_reason == "length":
            return reply.token_ids
        tokenizer = self._reader.tokenizer
        text, kept = reply.text, reply.token_ids[:-1]
        while not text.startswith(covered := tokenizer.decode(kept)):
            kept.pop()
        # A stop string can begin inside a token.
        return kept + tokenizer.encode(text[len(covered) :])


def first_setup(draft: Draft, context: Context) -> Setup:
    """That of a new session, or of a request without one."""
    needs_start = context.add_special_tokens and draft.token_ids[:1] != [END_OF_TEXT]
    return Setup(draft.kind, needs_start, state=context.state or "")

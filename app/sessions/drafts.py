"""A turn in the making: the prompt that continues a history, and the record that it leaves once answered.

A request without a session is a draft on an empty history that is never committed. So both feed the model the same ids.
"""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from rwkv7.chat.messages import Message, split_system
from rwkv7.chat.prompts import Prompt
from rwkv7.chat.reply import Reply
from rwkv7.chat.template import Template, clean
from rwkv7.engine.messages import END_OF_TEXT
from rwkv7.sessions.store import Session, Turn
from rwkv7.weights.tokenizer import Tokenizer


class Draft(Protocol):
    session: Session  # the history that this turn continues
    prompt: list[int]  # that history and what is new
    history_end: int
    checkpoint: int  # the prompt up to here is also how the next turn's prompt will begin

    def record(self, reply: Reply) -> Turn: ...


class ChatDraft:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: Template,
        session: Session | None,
        messages: Sequence[Message],
        add_special_tokens: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        system, messages = split_system(messages)
        self._begun = ""
        if messages and messages[-1].role == "assistant":
            messages, self._begun = messages[:-1], messages[-1].content
        self._messages = messages
        self._message_ids = [token for message in messages for token in self._encode(template.render(message))]
        cue = template.cue(self._begun)

        session = session or Session("chat", start_ids=(END_OF_TEXT,) if add_special_tokens else ())
        self.session = session if system is None else self._with_system(session, system)
        self.prompt = self.session.token_ids()
        self.history_end = len(self.prompt)
        self.checkpoint = self.history_end + len(self._message_ids)
        self.prompt += self._message_ids + self._encode(cue.text)
        self.lead = cue.lead

    def record(self, reply: Reply) -> Turn:
        answer = Message("assistant", self._begun + reply.text)
        token_ids = self._message_ids + self._encode(self._template.render(answer))
        return Turn(tuple(token_ids), messages=(*self._messages, answer))

    def _with_system(self, session: Session, system: str) -> Session:
        if system == session.system:
            return session
        message = Message("system", system)
        system_ids = self._encode(self._template.render(message)) if clean(message) else []
        return dataclasses.replace(session, system=system, system_ids=tuple(system_ids))

    def _encode(self, text: str) -> list[int]:
        token_ids = self._tokenizer.encode(text)
        # In a vocabulary of bytes NUL is token 0, which would end the document in mid-conversation.
        return [token for token in token_ids if token != END_OF_TEXT] if "\0" in text else token_ids


class RawDraft:
    def __init__(self, tokenizer: Tokenizer, session: Session | None, prompt: Prompt, add_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._new_ids = tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
        needs_start = add_special_tokens and self._new_ids[:1] != [END_OF_TEXT]

        self.session = session or Session("raw", start_ids=(END_OF_TEXT,) if needs_start else ())
        self.prompt = self.session.token_ids()
        self.history_end = len(self.prompt)
        self.prompt += self._new_ids
        self.checkpoint = len(self.prompt)

    def record(self, reply: Reply) -> Turn:
        token_ids = self._new_ids + self._without_stop(reply)
        return Turn(tuple(token_ids), text=self._tokenizer.decode(token_ids))

    def _without_stop(self, reply: Reply) -> list[int]:
        """The reply's ids, less the stop token or stop string that its caller never saw."""
        if reply.finish_reason == "length":
            return reply.token_ids
        text, kept = reply.text, reply.token_ids[:-1]
        while not text.startswith(covered := self._tokenizer.decode(kept)):
            kept.pop()
        # A stop string can begin inside a token.
        return kept + self._tokenizer.encode(text[len(covered) :])

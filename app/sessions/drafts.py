"""A turn in the making: the tokens that it adds to a history, and the record that it leaves once answered.

A request without a session is a draft on an empty history that is never committed. So both feed the model the same ids.
"""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from rwkv7.chat.messages import Message
from rwkv7.chat.plan import Plan
from rwkv7.chat.prompts import Prompt
from rwkv7.chat.reply import Reply, ScoredReply
from rwkv7.chat.staged import new_reply
from rwkv7.chat.template import Lead
from rwkv7.chat.tools import Tool
from rwkv7.engine.messages import END_OF_TEXT
from rwkv7.engine.params import Sampling
from rwkv7.sessions.context import Context
from rwkv7.sessions.log import Kind, Setup, Turn
from rwkv7.sessions.reader import Reader
from rwkv7.sessions.states import READ_ONLY


class Draft(Protocol):
    kind: Kind
    token_ids: list[int]  # what the model reads after the history
    checkpoint: int  # how many of those the recorded turn begins with, whatever the reply
    boundaries: list[int]  # where in them each message starts, and the last one ends
    sampling: Sampling  # of the reply's first request
    has_sequels: bool  # further requests may follow that one
    score_prompt: bool
    begins_with_result: bool  # of a tool

    def setup(self, current: Setup) -> Setup:
        """What is to come before the turns, given what has so far."""

    def shown(self, setup: Setup) -> Setup:
        """What the model reads of that for this turn."""

    def reply(self, index: int, prompt_tokens: int) -> Reply: ...

    def record(self, reply: Reply) -> tuple[Turn, list[int]]:
        """The turn for the log, and the tokens that a later reading of it gives."""


class ChatDraft:
    """Without a `plan`, the messages are only read. `system` and `tools` replace a session's, unless they are None."""

    kind: Kind = "chat"
    score_prompt = False

    def __init__(
        self,
        reader: Reader,
        system: str | None,
        tools: Sequence[Tool] | None,
        messages: Sequence[Message],
        plan: Plan | None = None,
    ) -> None:
        self._reader = reader
        self._system = system
        self._tools = tools
        self._messages = messages
        self._plan = plan
        self.begins_with_result = bool(messages) and messages[0].role == "tool"
        self.sampling = plan.first if plan else READ_ONLY
        self.has_sequels = bool(plan and (plan.thinking or plan.tool_names))

        turns = reader.template.turns(messages)
        self._recorded: list[int] = []
        self.boundaries = [0]
        for text in turns:
            self._recorded += reader.encode(text)
            self.boundaries.append(len(self._recorded))
        self.token_ids, self.checkpoint = self._recorded.copy(), len(self._recorded)
        if plan and plan.suffix and turns:
            self._end_with(reader.template.turns(messages, plan.suffix)[-1])
        if plan:
            self.token_ids += reader.encode(plan.cue.text)

    def setup(self, current: Setup) -> Setup:
        if self._system is not None:
            current = dataclasses.replace(current, system=self._system)
        if self._tools is not None:
            current = dataclasses.replace(current, tools=[tool.to_json() for tool in self._tools])
        return current

    def shown(self, setup: Setup) -> Setup:
        # A model that sees tools calls them, whatever it is told.
        hidden = setup.tools and self._plan and not self._plan.tool_names
        return dataclasses.replace(setup, tools=()) if hidden else setup

    def reply(self, index: int, prompt_tokens: int) -> Reply:
        if self._plan is None:
            return Reply(index, prompt_tokens, Lead())
        return new_reply(index, prompt_tokens, self._plan, self._reader.tokenizer)

    def record(self, reply: Reply) -> tuple[Turn, list[int]]:
        answer = [reply.message(self._plan.begun)] if self._plan else []
        turn = Turn([message.to_json() for message in (*self._messages, *answer)])
        return turn, self._recorded + self._reader.message_ids(answer)

    def _end_with(self, last_turn: str) -> None:
        """The model reads this in place of the last turn, and the log does not keep the difference."""
        start = self.boundaries[-2]
        self.token_ids[start:] = self._reader.encode(last_turn)
        self.boundaries[-1] = len(self.token_ids)
        pairs = enumerate(zip(self.token_ids[start:], self._recorded[start:], strict=False), start)
        self.checkpoint = next((at for at, (read, kept) in pairs if read != kept), self.checkpoint)


class RawDraft:
    kind: Kind = "raw"
    has_sequels = begins_with_result = False

    def __init__(self, reader: Reader, prompt: Prompt, sampling: Sampling, *, score_prompt: bool = False) -> None:
        self._reader = reader
        if isinstance(prompt, str):
            self.token_ids = reader.tokenizer.encode(prompt)
        else:
            reader.check(prompt)  # before they are hashed
            self.token_ids = list(prompt)
        self.checkpoint = len(self.token_ids)
        self.boundaries: list[int] = []
        self.sampling = sampling
        self.score_prompt = score_prompt

    def setup(self, current: Setup) -> Setup:
        return current

    def shown(self, setup: Setup) -> Setup:
        return setup

    def reply(self, index: int, prompt_tokens: int) -> Reply:
        if self.sampling.logprobs is None:
            return Reply(index, prompt_tokens, Lead())
        return ScoredReply(index, prompt_tokens, self.token_ids if self.score_prompt else ())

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

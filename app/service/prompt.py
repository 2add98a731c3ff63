"""A turn in the making: the tokens that it adds to a history, and the record that it leaves once answered.

A request without a session is a draft on an empty history that is never committed. So both feed the model the same ids.
"""

import dataclasses
from array import array
from collections.abc import Sequence
from typing import Protocol

from rwkv7.chat.messages import Message
from rwkv7.chat.plan import Plan
from rwkv7.chat.prompts import RawPrompt
from rwkv7.chat.reply import Reply, ScoredReply
from rwkv7.chat.reply_parser import new_reply
from rwkv7.chat.tools import Tool
from rwkv7.engine.messages import END_OF_TEXT
from rwkv7.sampling_params import READ_ONLY, Sampling
from rwkv7.service.request import Context
from rwkv7.sessions.history import HistoryEncoder
from rwkv7.sessions.records import Kind, Setup, Turn
from rwkv7.weights.tokenizer import TooManyTokens

_MOST_TOKENS_PER_CHARACTER = 4  # one for each byte


class Draft(Protocol):
    """Making one raises `TooManyTokens` as soon as it has more than its `limit`."""

    kind: Kind
    token_ids: "array[int]"  # what the model reads after the history
    checkpoint: int  # how many of those the recorded turn begins with, whatever the reply
    boundaries: list[int]  # where in them each message starts, and the last one ends
    sampling: Sampling  # of the reply's first request
    has_follow_ups: bool  # further requests may follow that one
    score_prompt: bool
    begins_with_result: bool  # of a tool

    def setup(self, current: Setup) -> Setup:
        """The setup after this turn, given the `current` one: system text, tools and starting state."""

    def shown(self, setup: Setup) -> Setup:
        """The part of `setup` that the model reads for this turn."""

    def reply(self, index: int, prompt_tokens: int) -> Reply: ...

    def record(self, reply: Reply) -> tuple[Turn, list[int]]:
        """The turn for the log, and the tokens that a later reading of it gives."""


class ChatDraft:
    """Without a `plan`, the messages are only read. `system` and `tools` replace a session's, unless they are None."""

    kind: Kind = "chat"
    score_prompt = False

    def __init__(
        self,
        reader: HistoryEncoder,
        system: str | None,
        tools: Sequence[Tool] | None,
        messages: Sequence[Message],
        plan: Plan | None = None,
        limit: int | None = None,
    ) -> None:
        self._reader = reader
        self._system = system
        self._tools = tools
        self._messages = messages
        self._plan = plan
        self._hides_tools = bool(plan and not plan.tool_names)  # a model that sees tools calls them
        self.begins_with_result = bool(messages) and messages[0].role == "tool"
        self.sampling = plan.first if plan else READ_ONLY
        self.has_follow_ups = bool(plan and (plan.thinking or plan.tool_names))

        self.token_ids = array("I")
        self.boundaries = [0]
        turns = reader.template.turns(messages)
        for text in turns:
            self._extend(text, limit)
            self.boundaries.append(len(self.token_ids))
        self.checkpoint = len(self.token_ids)
        self._recorded_end = array("I")  # what the log's reading has after the checkpoint
        if plan and plan.suffix and turns:
            self._replace_last_turn(reader.template.turns(messages, plan.suffix)[-1], limit)
        if plan:
            self._extend(plan.generation_prompt.text, limit)
        if limit is not None and (system or tools):
            self._check_head(limit - len(self.token_ids))

    def setup(self, current: Setup) -> Setup:
        if self._system is not None:
            current = dataclasses.replace(current, system=self._system)
        if self._tools is not None:
            current = dataclasses.replace(current, tools=[tool.to_json() for tool in self._tools])
        return current

    def shown(self, setup: Setup) -> Setup:
        return dataclasses.replace(setup, tools=()) if setup.tools and self._hides_tools else setup

    def reply(self, index: int, prompt_tokens: int) -> Reply:
        if self._plan is None:
            return Reply(index, prompt_tokens)
        return new_reply(index, prompt_tokens, self._plan, self._reader.tokenizer)

    def record(self, reply: Reply) -> tuple[Turn, list[int]]:
        answer = [reply.message(self._plan.prefix)] if self._plan else []
        turn = Turn([message.to_json() for message in (*self._messages, *answer)])
        return turn, [*self.token_ids[: self.checkpoint], *self._recorded_end, *self._reader.message_ids(answer)]

    def _extend(self, text: str, limit: int | None) -> None:
        self.token_ids.fromlist(self._reader.encode(text, None if limit is None else limit - len(self.token_ids)))

    def _check_head(self, limit: int) -> None:
        """Count the tokens of the system turn, unless it is too short to pass `limit`."""
        tools = () if self._hides_tools else self._tools
        head = self._reader.template.head(self._system or "", tools or ())
        if len(head) * _MOST_TOKENS_PER_CHARACTER > limit:
            self._reader.encode(head, limit)

    def _replace_last_turn(self, text: str, limit: int | None) -> None:
        """Have the model read `text` in place of the last turn. The log does not keep the difference."""
        start = self.boundaries[-2]
        recorded = self.token_ids[start:]
        del self.token_ids[start:]
        self._extend(text, limit)
        self.boundaries[-1] = len(self.token_ids)
        pairs = enumerate(zip(self.token_ids[start:], recorded, strict=False))
        shared = next((at for at, (read, kept) in pairs if read != kept), len(recorded))
        self.checkpoint = start + shared
        self._recorded_end = recorded[shared:]


class RawDraft:
    kind: Kind = "raw"
    has_follow_ups = begins_with_result = False

    def __init__(
        self,
        reader: HistoryEncoder,
        prompt: RawPrompt,
        sampling: Sampling,
        *,
        score_prompt: bool = False,
        limit: int | None = None,
    ) -> None:
        self._reader = reader
        if isinstance(prompt, str):
            self.token_ids = array("I", reader.tokenizer.encode(prompt, limit))
        elif limit is not None and len(prompt) > limit:
            raise TooManyTokens
        else:
            self.token_ids = reader.check(prompt)  # before they are hashed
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
            return Reply(index, prompt_tokens)
        return ScoredReply(index, prompt_tokens, self.token_ids if self.score_prompt else ())

    def record(self, reply: Reply) -> tuple[Turn, list[int]]:
        token_ids = [*self.token_ids, *self._without_stop(reply)]
        text = self._reader.tokenizer.decode(token_ids)
        return Turn(text=text, token_ids=token_ids, vocabulary=self._reader.vocabulary), token_ids

    def _without_stop(self, reply: Reply) -> list[int]:
        """The reply's ids, less the stop token or stop string that its caller never saw."""
        if reply.finish_reason == "length":
            return reply.token_ids
        tokenizer = self._reader.tokenizer
        text, kept = reply.text, reply.token_ids[:-1]
        while not text.startswith(tokenizer.decode(kept)):
            kept.pop()
        # A stop string can begin inside a token.
        return kept + tokenizer.encode(text[len(tokenizer.decode(kept)) :])


def first_setup(draft: Draft, context: Context) -> Setup:
    """The setup of a new session, or of a request without one."""
    needs_start = context.add_special_tokens and END_OF_TEXT not in draft.token_ids[:1]
    return Setup(draft.kind, needs_start, state=context.state or "")

"""The tokens that a request adds to a history, and the record that it leaves once answered.

A request without a session adds them to an empty history and is never recorded. So both feed the model the same ids.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence

from rwkv7 import thread_offload
from rwkv7.chat.messages import split_prefix, split_system
from rwkv7.chat.raw_prompts import RawPrompt
from rwkv7.chat.reply import Reply, ScoredReply
from rwkv7.chat.reply_parser import new_reply
from rwkv7.chat.reply_plan import plan_reply, raw_sampling
from rwkv7.chat.tools import parse_tools
from rwkv7.copying import replace
from rwkv7.errors import PromptTooLong, RequestError
from rwkv7.sampling_params import PREFILL_ONLY, Sampling
from rwkv7.service.request import SEQUENCE_COST, GenerationRequest
from rwkv7.sessions.history import HistoryEncoder
from rwkv7.sessions.records import Json, Kind, SessionSetup, Turn
from rwkv7.weights.tokenizer import END_OF_TEXT, TooManyTokens

_MAX_TOKENS_PER_CHARACTER = 4  # one for each byte


class TokenizedPrompt(ABC):
    """One tokenised prompt. Making it raises `TooManyTokens` as soon as it has more than its limit."""

    kind: Kind
    token_ids: "array[int]"  # what the model reads after the history
    checkpoint: int  # how many of those the recorded turn begins with, whatever the reply
    sampling: Sampling  # of the reply's first engine request
    boundaries: Sequence[int] = ()  # where in the tokens each message starts, and the last one ends
    has_follow_ups = False  # further engine requests may follow the first
    begins_with_tool_result = False

    def updated(self, setup: SessionSetup) -> SessionSetup:
        """Return a session's setup with this prompt's system text and tools."""
        return setup

    def visible(self, setup: SessionSetup) -> SessionSetup:
        """Return the part of a setup that the model reads for this prompt."""
        return setup

    @abstractmethod
    def new_reply(self, index: int, prompt_tokens: int) -> Reply: ...

    @abstractmethod
    def record(self, reply: Reply) -> tuple[Turn, list[int]]:
        """Return the turn for the log, and the tokens that a later reading of it gives."""


def build_prompts(
    encoder: HistoryEncoder, request: GenerationRequest, session_tools: Sequence[Json] = ()
) -> list[TokenizedPrompt]:
    """Tokenise a request's conversation, or each of its raw prompts, within its limits."""
    if request.tools or session_tools or request.response_format is not None:
        thread_offload.leave_event_loop()  # to build and try grammars
    thread_offload.charge(max(len(request.prompts), 1) * request.n * SEQUENCE_COST)
    prompts: list[TokenizedPrompt] = []
    try:
        if request.messages is not None:
            return [ChatPrompt(encoder, request, session_tools, _token_limit(request, 0))]
        sampling = raw_sampling(request.params, request.response_format, request.logprobs)
        used = 0
        for raw in request.prompts:
            prompts.append(TextPrompt(encoder, request, raw, sampling, _token_limit(request, used)))
            used += len(prompts[-1].token_ids)
    except TooManyTokens:
        limit = _token_limit(request, sum(len(prompt.token_ids) for prompt in prompts))
        if limit and limit == request.max_prompt_tokens:
            raise PromptTooLong.of(None, limit) from None
        message = f"the request has more tokens, in all of its prompts, than the limit of {request.max_request_tokens}"
        raise PromptTooLong(message) from None
    return prompts


def first_setup(prompt: TokenizedPrompt, request: GenerationRequest) -> SessionSetup:
    """Return the setup of a new session, or of a request without one."""
    needs_start = request.add_special_tokens and END_OF_TEXT not in prompt.token_ids[:1]
    return SessionSetup(prompt.kind, needs_start, state=request.state or "")


def _token_limit(request: GenerationRequest, used: int) -> int | None:
    """Return the most tokens that a prompt may have, after `used` in the request's other prompts."""
    if request.max_request_tokens is None:
        return request.max_prompt_tokens
    left = request.max_request_tokens - used
    return min(left, request.max_prompt_tokens or left)


class ChatPrompt(TokenizedPrompt):
    """Messages in the chat template. Its system text and its tools, where it has them, replace a session's."""

    kind = "chat"

    def __init__(
        self, encoder: HistoryEncoder, request: GenerationRequest, session_tools: Sequence[Json], limit: int | None
    ) -> None:
        self._encoder, self._limit = encoder, limit
        self._system, self._messages = split_system(request.messages or ())
        self._tools = None if request.tools is None else parse_tools(request.tools)
        self._plan = plan = None
        self._earlier_thought = ""  # of the message that the reply continues
        if not request.append:
            tools = parse_tools(session_tools) if self._tools is None else self._tools
            given = self._messages
            self._messages, prefix = split_prefix(given)
            self._earlier_thought = given[-1].reasoning if prefix.strip() else ""
            self._plan = plan = plan_reply(encoder.template, request, tools, request.params, prefix)
        self._hides_tools = bool(plan and not plan.tool_names)  # a model that sees tools calls them
        self.sampling = plan.first if plan else PREFILL_ONLY
        self.has_follow_ups = bool(plan and (plan.thinking or plan.tool_names))
        self.begins_with_tool_result = bool(self._messages) and self._messages[0].role == "tool"

        self.token_ids = array("I")
        self.boundaries: list[int] = [0]
        for text in encoder.template.turns(self._messages):
            self._extend(text)
            self.boundaries.append(len(self.token_ids))
        self.checkpoint = len(self.token_ids)
        self._recorded_end = array("I")  # what the log's reading has after the checkpoint
        if plan and plan.suffix and self._messages:
            self._replace_last_turn(encoder.template.turns(self._messages, plan.suffix)[-1])
        if plan:
            self._extend(plan.generation_prompt.text)
        if limit is not None and (self._system or self._tools):
            self._check_system_turn(limit - len(self.token_ids))

    def updated(self, setup: SessionSetup) -> SessionSetup:
        if self._system is not None:
            setup = replace(setup, system=self._system)
        if self._tools is not None:
            setup = replace(setup, tools=[tool.to_json() for tool in self._tools])
        return setup

    def visible(self, setup: SessionSetup) -> SessionSetup:
        return replace(setup, tools=()) if setup.tools and self._hides_tools else setup

    def new_reply(self, index: int, prompt_tokens: int) -> Reply:
        if self._plan is None:
            return Reply(index, prompt_tokens)
        return new_reply(index, prompt_tokens, self._plan, self._encoder.tokenizer)

    def record(self, reply: Reply) -> tuple[Turn, list[int]]:
        answer = [reply.message(self._plan.prefix)] if self._plan else []
        if self._earlier_thought:
            answer = [answer[0]._replace(reasoning=self._earlier_thought)]
        turn = Turn([message.to_json() for message in (*self._messages, *answer)])
        return turn, [*self.token_ids[: self.checkpoint], *self._recorded_end, *self._encoder.message_ids(answer)]

    def _extend(self, text: str) -> None:
        left = None if self._limit is None else self._limit - len(self.token_ids)
        self.token_ids.fromlist(self._encoder.encode(text, left))

    def _check_system_turn(self, limit: int) -> None:
        """Count the tokens of the system text and the tools, unless they are too short to pass `limit`."""
        tools = () if self._hides_tools else self._tools
        text = self._encoder.template.head(self._system or "", tools or ())
        if len(text) * _MAX_TOKENS_PER_CHARACTER > limit:
            self._encoder.encode(text, limit)

    def _replace_last_turn(self, text: str) -> None:
        """Have the model read `text` in place of the last turn. The log does not keep the difference."""
        start = self.boundaries[-2]
        recorded = self.token_ids[start:]
        del self.token_ids[start:]
        self._extend(text)
        self.boundaries[-1] = len(self.token_ids)
        pairs = enumerate(zip(self.token_ids[start:], recorded, strict=False))
        shared = next((at for at, (read, kept) in pairs if read != kept), len(recorded))
        self.checkpoint = start + shared
        self._recorded_end = recorded[shared:]


class TextPrompt(TokenizedPrompt):
    """Raw text or token ids, which the model continues."""

    kind = "raw"

    def __init__(
        self, encoder: HistoryEncoder, request: GenerationRequest, raw: RawPrompt, sampling: Sampling, limit: int | None
    ) -> None:
        if request.tools is not None:
            raise RequestError("tools go with messages, not with text", "tools")
        if request.suffix:
            raw = encoder.template.fill_in_middle(raw, request.suffix)
        thread_offload.charge(len(raw))
        if isinstance(raw, str):
            self.token_ids = array("I", encoder.tokenizer.encode(raw, limit))
        elif limit is not None and len(raw) > limit:
            raise TooManyTokens
        else:
            self.token_ids = encoder.checked(raw)  # before they are hashed
        self.checkpoint = len(self.token_ids)
        self.sampling = PREFILL_ONLY if request.append else sampling
        self._encoder = encoder
        self._score_prompt = request.score_prompt

    def new_reply(self, index: int, prompt_tokens: int) -> Reply:
        if self.sampling.logprobs is None:
            return Reply(index, prompt_tokens)
        return ScoredReply(index, prompt_tokens, self.token_ids if self._score_prompt else ())

    def record(self, reply: Reply) -> tuple[Turn, list[int]]:
        token_ids = [*self.token_ids, *self._without_stop(reply)]
        text = self._encoder.tokenizer.decode(token_ids)
        return Turn(text=text, token_ids=token_ids, vocabulary=self._encoder.vocabulary), token_ids

    def _without_stop(self, reply: Reply) -> list[int]:
        """Return the reply's ids, less the stop token or stop string that its caller never saw."""
        if reply.finish_reason == "length":
            return reply.token_ids
        tokenizer = self._encoder.tokenizer
        text, kept = reply.text, reply.token_ids[:-1]
        while not text.startswith(tokenizer.decode(kept)):
            kept.pop()
        # A stop string can begin inside a token.
        return kept + tokenizer.encode(text[len(tokenizer.decode(kept)) :])

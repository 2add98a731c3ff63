"""A reply in parts: a thought, text and tool calls. `plan` explains why it can take several engine requests."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rwkv7.chat.calls import CallDelta, CallReader
from rwkv7.chat.plan import Plan
from rwkv7.chat.reply import Reply, Score, Sequel
from rwkv7.chat.scan import find_call, find_marker
from rwkv7.chat.scores import ScoreQueue
from rwkv7.chat.template import AFTER_TAG, END_THINK
from rwkv7.chat.tools import FENCED, TAGGED, CallForm
from rwkv7.engine.messages import Update
from rwkv7.engine.params import Sampling
from rwkv7.weights.tokenizer import Tokenizer

_THOUGHT_ENDS = (f"\n{END_THINK}", END_THINK)


def new_reply(index: int, prompt_tokens: int, plan: Plan, tokenizer: Tokenizer) -> Reply:
    if plan.plain:
        return Reply(index, prompt_tokens, plan.cue.lead, plan.stops)
    return StagedReply(index, prompt_tokens, plan, tokenizer)


class StagedReply(Reply):
    """Each `_read` method takes what it can of `_held`, the output that has not been assigned to a part yet."""

    _held: str
    _position: int  # of `_held` in the present request's output

    def __init__(self, index: int, prompt_tokens: int, plan: Plan, tokenizer: Tokenizer) -> None:
        super().__init__(index, prompt_tokens, plan.cue.lead)
        self.scores: list[Score] = []
        self._plan = plan
        self._tokenizer = tokenizer
        self._thinking = plan.thinking is not None
        self._budget = plan.thinking.budget if plan.thinking else None
        self._reasoning_taken = 0
        self._calls: CallReader | None = None
        self._begin_request()
        self._read: Callable[[Update], None] = self._read_thought if self._thinking else self._read_text
        if plan.forced and not self._thinking:
            self._begin_calls(plan.forced)

    @property
    def stops_itself(self) -> bool:
        return True

    def add(self, update: Update) -> bool:
        self.sequel = None
        if not self._first_token:  # a later request resumes from what the first has read
            self.cached_tokens = update.cached_tokens
        if update.token is not None:
            self.token_ids.append(update.token)
            self.reasoning_tokens += self._thinking
            if update.logprobs is not None:
                self._score_queue.add((update.token, update.logprobs))
        self._held += update.text
        self._skip_lead()
        self._read(update)
        if self.sequel is None:
            self.finish_reason = self.finish_reason or update.finish_reason
        return self.sequel is not None or self.finish_reason is not None

    def take_reasoning(self) -> str:
        start, self._reasoning_taken = self._reasoning_taken, len(self.reasoning)
        return self.reasoning[start:]

    def take_calls(self) -> Sequence[CallDelta]:
        return self._calls.take() if self._calls else ()

    def _read_thought(self, update: Update) -> None:
        end, marker = find_marker(self._held, _THOUGHT_ENDS, update.finish_reason is not None)
        self.reasoning += self._consume(end)
        plan = self._plan
        if marker and not (plan.forced or plan.text.grammar or update.finish_reason):
            self._consume(len(marker))
            self._thinking, self._lead, self._read = False, AFTER_TAG, self._read_text
            self._skip_lead()
            self._read(update)
        elif update.token in plan.thought.stop_token_ids:
            return
        elif marker or update.finish_reason == "stop" or self.reasoning_tokens == self._budget:
            # A model that ends its turn in mid-thought still owes an answer.
            closing = marker or _THOUGHT_ENDS[0]
            self._thinking = False
            if plan.forced:
                self._go_on(f"{closing}>\n{plan.forced.opening}", plan.calls[plan.forced])
                self._begin_calls(plan.forced)
            else:
                self._go_on(closing if self._position else f">{closing}", plan.text)
                self._lead, self._read = AFTER_TAG, self._read_text

    def _read_text(self, update: Update) -> None:
        plan, last = self._plan, update.finish_reason is not None
        end, stop = find_marker(self._held, plan.stops, last)
        before_call, form = len(self._held), None
        if plan.text.grammar:  # it allows JSON or else calls, and the first character tells which
            if not (self._fresh or any(self._taken)) and self._held.startswith(("<", "`")):
                self._begin_calls(TAGGED if self._held[0] == "<" else FENCED)
                self._read(update)
                return
        elif plan.tool_names:
            before_call, form = find_call(self._held, plan.tool_names, last)
        start = self._position
        if text := self._consume(min(end, before_call)):
            self._fresh += text
            self.scores += self._score_queue.take(start, self._position)
        if form and before_call <= end:
            gap = self._held[: len(self._held) - len(self._held.lstrip())]
            self._go_on(gap + form.opening, plan.calls[form])
            self._begin_calls(form)
        elif stop and end <= before_call:
            self.finish_reason = "stop"

    def _read_calls(self, update: Update) -> None:
        assert self._calls is not None
        self._calls.add(self._consume(len(self._held)))

    def _begin_calls(self, form: CallForm) -> None:
        self._calls = CallReader(form)
        self.tool_calls = self._calls.calls
        self._lead, self._read = None, self._read_calls

    def _skip_lead(self) -> None:
        if self._lead is not None:
            rest, self._lead = self._lead.skip(self._held)
            self._consume(len(self._held) - len(rest))

    def _consume(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        self._position += length
        return text

    def _begin_request(self) -> None:
        self._first_token = len(self.token_ids)
        self._held, self._position = "", 0
        self._score_queue = ScoreQueue(self._tokenizer.pieces)

    def _go_on(self, forced: str, sampling: Sampling) -> None:
        """Ask for a request that reads the output so far, with `forced` in place of what is held."""
        left = sampling.max_tokens - len(self.token_ids)
        if left <= 0:
            self.finish_reason = "length"
            return
        token_ids = _spliced(self._tokenizer, self.token_ids[self._first_token :], self._position, forced)
        self.sequel = Sequel(token_ids, replace(sampling, max_tokens=left))
        self._begin_request()


def _spliced(tokenizer: Tokenizer, token_ids: list[int], length: int, forced: str) -> list[int]:
    """Ids for the first `length` characters of `token_ids` and then `forced`. Only the joint is encoded anew."""
    pieces = tokenizer.pieces
    text = tokenizer.decode(token_ids)
    kept, dropped = len(token_ids), b""
    # Back to a token that starts a character before the cut, so that the text on both sides can merge.
    while kept and (len(dropped.decode(errors="replace")) <= len(text) - length or dropped[0] & 0xC0 == 0x80):
        kept -= 1
        dropped = pieces[token_ids[kept]] + dropped
    joint = text[len(text) - len(dropped.decode(errors="replace")) : length]
    return token_ids[:kept] + tokenizer.encode(joint + forced)

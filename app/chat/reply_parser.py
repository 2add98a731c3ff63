"""Splits a model's output into a thought, text and tool calls, and asks for the follow-ups that `plan` describes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rwkv7.chat.markers import find_call, find_leading_call, find_marker
from rwkv7.chat.pending_tokens import PendingTokens, Token
from rwkv7.chat.reply import FollowUp, Reply, Score
from rwkv7.chat.reply_plan import Plan
from rwkv7.chat.template import END_THINK
from rwkv7.chat.tool_call_parser import CallDelta, CallReader
from rwkv7.chat.tools import CallForm
from rwkv7.engine.messages import Update
from rwkv7.sampling_params import Sampling
from rwkv7.weights.tokenizer import Tokenizer

_THOUGHT_ENDS = (f"\n{END_THINK}", END_THINK)


def new_reply(index: int, prompt_tokens: int, plan: Plan, tokenizer: Tokenizer) -> Reply:
    """The simplest kind of reply that can follow `plan`."""
    if plan.plain:
        return Reply(index, prompt_tokens, plan.text_preamble, plan.stops)
    return ParsedReply(index, prompt_tokens, plan, tokenizer)


class ParsedReply(Reply):
    """A reply that may have a thought and tool calls.

    Each `_read` method takes what it can of `_unparsed`, the output that belongs to no part yet.

    `token_ids` is what the model has after its prompt: the tokens that it wrote and those that it was fed. A token
    enters it once no follow-up can replace it, which may be a few tokens after it was sampled.
    """

    def __init__(self, index: int, prompt_tokens: int, plan: Plan, tokenizer: Tokenizer) -> None:
        preamble = plan.generation_prompt.preamble if plan.thinking else plan.text_preamble
        super().__init__(index, prompt_tokens, preamble)
        self.scores: list[Score] = []
        self._plan = plan
        self._tokenizer = tokenizer
        self._thinking = plan.thinking is not None
        self._budget = plan.thinking.budget if plan.thinking else None
        self._reasoning_taken = 0
        self._has_text = False
        self._calls: CallReader | None = None
        self._fed: list[int] = []  # by the latest follow-up, until its first update brings their scores
        self._length = 0  # in tokens, pending ones included
        self._begin_request()
        self._read: Callable[[Update], None] = self._read_thought if self._thinking else self._read_text
        if plan.forced and not self._thinking:
            self._begin_calls(plan.forced)

    @property
    def stops_itself(self) -> bool:
        return True

    def add(self, update: Update) -> bool:
        self.follow_up = None
        if not self._request_start:  # a follow-up resumes from what the first request has read
            self.cached_tokens = update.cached_tokens
        if update.guesses:
            self._count_guesses(*update.guesses)
        if self._fed:
            scores = update.prompt_logprobs[-len(self._fed) :] if update.prompt_logprobs else [None] * len(self._fed)
            self._keep(list(zip(self._fed, scores, strict=True)))
            self._fed = []
        if update.token is not None:
            self._pending.add(update.token, update.logprobs)
            self._length += 1
            self.reasoning_tokens += self._thinking
        self._unparsed += update.text
        self._skip_preamble()
        self._read(update)
        if self.follow_up is not None:
            return True
        self.finish_reason = self.finish_reason or update.finish_reason
        self._keep(self._pending.take_all() if self.finish_reason else self._pending.take_until(self._position))
        return self.finish_reason is not None

    def take_reasoning(self) -> str:
        start, self._reasoning_taken = self._reasoning_taken, len(self.reasoning)
        return self.reasoning[start:]

    def take_calls(self) -> Sequence[CallDelta]:
        return self._calls.take() if self._calls else ()

    def _read_thought(self, update: Update) -> None:
        plan = self._plan
        end, marker = find_marker(self._unparsed, _THOUGHT_ENDS, update.finish_reason is not None)
        self.reasoning += self._consume(end)
        if marker and not (plan.forced or plan.text.grammar or update.finish_reason):
            self._consume(len(marker))
            self._begin_text()
            self._skip_preamble()
            self._read(update)
        elif update.token in plan.thought.stop_token_ids:
            return
        elif marker or update.finish_reason == "stop" or self.reasoning_tokens == self._budget:
            self._close_thought(marker or _THOUGHT_ENDS[0])  # a model that ends its turn here still owes an answer

    def _close_thought(self, closing: str) -> None:
        plan = self._plan
        if not self._position:
            closing = f">{closing}"  # the model has not even finished the opening tag
        if plan.forced:
            self._follow_up(f"{closing}>\n{plan.forced.opening}", plan.calls[plan.forced])
            self._begin_calls(plan.forced)
        else:
            self._follow_up(closing, plan.text)
            self._begin_text()

    def _read_text(self, update: Update) -> None:
        plan, last = self._plan, update.finish_reason is not None
        stops = plan.stops if self._length > plan.text.min_tokens else ()
        before_stop, stop = find_marker(self._unparsed, stops, last)
        before_call, form = self._find_call(last)
        if text := self._consume(min(before_stop, before_call)):
            self._fresh += text
            self._has_text = True
        if form and before_call <= before_stop:
            gap = self._unparsed[: len(self._unparsed) - len(self._unparsed.lstrip())]
            self._follow_up(gap + form.opening, plan.calls[form])
            self._begin_calls(form)
        elif stop and before_stop <= before_call:
            self.finish_reason = "stop"

    def _find_call(self, last: bool) -> tuple[int, CallForm | None]:
        plan = self._plan
        if plan.tool_names and not plan.text.grammar:
            return find_call(self._unparsed, plan.tool_names, last)
        if plan.tool_names and not self._has_text:
            return find_leading_call(self._unparsed, last)
        return len(self._unparsed), None

    def _read_calls(self, update: Update) -> None:
        assert self._calls is not None
        self._calls.add(self._consume(len(self._unparsed)))

    def _begin_text(self) -> None:
        self._thinking = False
        self._preamble = self._plan.text_preamble
        self._read = self._read_text

    def _begin_calls(self, form: CallForm) -> None:
        self._calls = CallReader(form)
        self.tool_calls = self._calls.calls
        self._thinking = False
        self._preamble = None
        self._read = self._read_calls

    def _begin_request(self) -> None:
        self._request_start = self._length
        self._pending = PendingTokens(self._tokenizer.pieces)
        self._unparsed = ""
        self._position = 0  # of `_unparsed` in this request's output

    def _skip_preamble(self) -> None:
        if self._preamble is not None:
            rest, self._preamble = self._preamble.skip(self._unparsed)
            self._consume(len(self._unparsed) - len(rest))

    def _consume(self, length: int) -> str:
        text, self._unparsed = self._unparsed[:length], self._unparsed[length:]
        self._position += length
        return text

    def _keep(self, tokens: Sequence[Token]) -> None:
        for token, logprobs in tokens:
            self.token_ids.append(token)
            if logprobs is not None:
                self.scores.append((token, logprobs))

    def _follow_up(self, text: str, sampling: Sampling) -> None:
        """Ask for a request that reads the parsed output and then `text`, in place of what is unparsed.

        The model's own tokens stay for as long as they agree with that, and the rest is fed to it.
        """
        pending, start = self._pending, self._pending.position
        wanted = pending.text[: self._position - start] + text
        self._keep(pending.take_start_of(wanted))
        fed = self._tokenizer.encode(wanted[pending.position - start :])
        length = len(self.token_ids) + len(fed)
        if max(length, self._length) >= sampling.max_tokens:
            self.finish_reason = "length"
            return
        sampling = replace(
            sampling, max_tokens=sampling.max_tokens - length, min_tokens=max(sampling.min_tokens - length, 0)
        )
        score_last = 0 if sampling.logprobs is None else len(fed)
        self.follow_up = FollowUp(self.token_ids[self._request_start :] + fed, sampling, score_last)
        self.reasoning_tokens = min(self.reasoning_tokens, len(self.token_ids))
        self._fed, self._length = fed, length
        self._begin_request()

"""Scoring several continuations of one context.

One engine request reads the context, saves its state, and gives the log-probability of every continuation's first
token. Each longer continuation is a request of its own that starts from a copy of that state.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rwkv7.chat.raw_prompts import RawPrompt, is_batch, parse_prompts
from rwkv7.chat.reply import Reply
from rwkv7.engine.client import Engine
from rwkv7.engine.messages import EngineRequest, Readout, Update
from rwkv7.engine.sequence import NOT_FINITE
from rwkv7.engine.token_ids import checked_ids
from rwkv7.errors import EngineError, RequestError
from rwkv7.service.generation import Generation
from rwkv7.service.request import GenerationRequest
from rwkv7.states.state_ref import StateRef


class ContinuationScore(NamedTuple):
    logprob: float  # the sum over its tokens
    tokens: int


class _LogprobsReply(Reply):
    logprobs: Sequence[float] = ()

    def add(self, update: Update) -> bool:
        if update.tensors:
            self.logprobs = update.tensors.rows[0].tolist()
        elif update.prompt_logprobs:
            self.logprobs = [each.logprob for each in update.prompt_logprobs]
        return super().add(update)


class Scoring:
    """Run `generation`, and then ask for `scores`. Its first reply is the context's."""

    def __init__(
        self,
        engine: Engine,
        request: GenerationRequest,
        context: EngineRequest,
        end: StateRef,
        continuations: Sequence[Sequence[int]],
    ) -> None:
        """`context` is the request that would only read it, and `end` names the state after that."""
        self._continuations = continuations
        self._first_tokens = list(dict.fromkeys(tokens[0] for tokens in continuations))
        # Each can read the context itself, should its state be evicted before their turn.
        following = replace(context, resume=(end,), save=(end,))
        others = [replace(following, continuation=tokens) for tokens in continuations if len(tokens) > 1]
        save = (*context.save, end) if others else context.save
        requests = [replace(context, save=save, readout=Readout("logprobs", candidates=self._first_tokens)), *others]
        lengths = [len(each.prompt) + len(each.continuation) for each in requests]
        self._replies = [_LogprobsReply(index, length) for index, length in enumerate(lengths)]
        self.generation = Generation(engine, request, self._replies, requests)

    def scores(self) -> list[ContinuationScore]:
        replies = iter(self._replies)
        first = dict(zip(self._first_tokens, next(replies).logprobs, strict=True))
        if not all(map(math.isfinite, first.values())):
            raise EngineError(NOT_FINITE)
        scores = []
        for tokens in self._continuations:
            rest = next(replies).logprobs if len(tokens) > 1 else ()
            scores.append(ContinuationScore(first[tokens[0]] + sum(rest), len(tokens)))
        return scores


def parse_texts(context: object, continuations: object, vocab_size: int) -> list[RawPrompt]:
    """Check a context and its continuations, and return them as one list, the context first."""
    if not is_batch(continuations):
        raise RequestError("continuations must be a list of strings, or of lists of token ids", "continuations")
    texts = _parse([context], "context", vocab_size) + _parse(continuations, "continuations", vocab_size)
    if len(texts) == 1 or not all(texts[1:]):
        raise RequestError("continuations must not be empty, nor any one of them", "continuations")
    return texts


def _parse(texts: object, param: str, vocab_size: int) -> list[RawPrompt]:
    try:
        parsed = parse_prompts(texts) if is_batch(texts) else None
    except RequestError:
        parsed = None
    if parsed is None:
        raise RequestError(f"{param} must be given as text, or as a list of token ids", param)
    return [text if isinstance(text, str) else checked_ids(text, vocab_size, param) for text in parsed]

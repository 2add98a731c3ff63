"""Following each constrained job through its grammar, on side threads, so that no free job waits for a mask."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import starmap
from typing import NamedTuple
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from rwkv7.engine.job import Job
from rwkv7.engine.messages import BAD_GRAMMAR, END_OF_TEXT
from rwkv7.engine.side import Callback, SideThreads
from rwkv7.weights.tokenizer import Tokenizer

_WIDEST_ROW = 10_000  # of the parser, where each optional property of an object takes four items
_KEPT_GRAMMARS = 4
_SLOW_SECONDS = 0.0005  # most masks take a tenth of this, and those of a `pattern` can take more


class _Position(NamedTuple):
    matcher: LLMatcher
    mask: bytes
    slow: bool = False  # to make, so the next one will probably be too


class _Vocabulary:
    """A tokenizer in the form that `TokenizerWrapper` takes."""

    eos_token_id, bos_token_id = END_OF_TEXT, None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.special_token_ids = [token for token, piece in enumerate(tokenizer.pieces) if not piece]
        self.tokens = [piece or b"<[%d]>" % token for token, piece in enumerate(tokenizer.pieces)]

    def __call__(self, text: str) -> Sequence[int]:
        return self._tokenizer.encode(text)


def index_vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)))


class Guides:
    def __init__(
        self, vocabulary: LLTokenizer, post: Callable[[Callback], None], fail: Callable[[Job, str], None]
    ) -> None:
        self._fail = fail
        self._compiled = lru_cache(_KEPT_GRAMMARS)(partial(_compile, vocabulary))  # the choices of a request share one
        # A new grammar can take a second, and a mask takes well under a millisecond.
        self._compilers, self._maskers = SideThreads("grammar", 1, post), SideThreads("mask", 2, post)
        self._slow_maskers = SideThreads("slow-mask", 2, post)
        self._positions: WeakKeyDictionary[Job, _Position] = WeakKeyDictionary()
        self.pending = 0  # tasks that are quick enough to wait for

    def begin(self, job: Job, grammar: str) -> None:
        self._compilers.run(partial(self._start, job, grammar), partial(self._resume, job))

    def advance(self, tokens: Mapping[Job, int]) -> None:
        """Quick masks share a task: with one for each, the threads keep the interpreter lock from the loop."""
        moves = {}
        for job, token in tokens.items():
            matcher, _, slow = self._positions[job]
            if slow:
                self._slow_maskers.run(partial(_consume, matcher, token), partial(self._resume, job))
            else:
                moves[job] = matcher, token
        if moves:
            self.pending += 1
            self._maskers.run(lambda: list(starmap(_consume, moves.values())), partial(self._advanced, list(moves)))

    def close(self) -> None:
        for threads in (self._compilers, self._maskers, self._slow_maskers):
            threads.close()

    def _start(self, job: Job, grammar: str) -> _Position | None:
        if job.ended:
            return None
        matcher, mask = self._compiled(grammar)
        return _Position(matcher.deep_copy(), mask)

    def _advanced(self, jobs: list[Job], positions: list[_Position]) -> None:
        self.pending -= 1
        for job, position in zip(jobs, positions, strict=True):
            self._resume(job, position)

    def _resume(self, job: Job, position: _Position | None) -> None:
        if position is None or job.ended:
            return
        matcher, job.mask, _ = self._positions[job] = position
        job.held = False
        if matcher.is_error():
            self._fail(job, f"{BAD_GRAMMAR}: {matcher.get_error().splitlines()[0]:.200}")


def _compile(vocabulary: LLTokenizer, grammar: str) -> tuple[LLMatcher, bytes]:
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(max_items_in_row=_WIDEST_ROW))
    return matcher, matcher.compute_bitmask()


def _consume(matcher: LLMatcher, token: int) -> _Position:
    start = time.thread_time()  # which leaves out waiting for the interpreter lock
    matcher.consume_token(token)
    mask = matcher.compute_bitmask()
    return _Position(matcher, mask, slow=time.thread_time() - start > _SLOW_SECONDS)

"""Following each constrained job through its grammar, on side threads, so that no free job waits for a mask."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import starmap
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from rwkv7.engine.background import Callback, SideThreads
from rwkv7.engine.messages import END_OF_TEXT
from rwkv7.engine.sequence import Job
from rwkv7.errors import RequestError
from rwkv7.weights.tokenizer import Tokenizer

# Each optional property of an object takes four items in a row of the parser, and each tool adds to the lexer.
PARSER_LIMITS: dict[str, Any] = {"max_items_in_row": 10_000, "initial_lexer_fuel": 2_000_000, "verbose_errors": False}
_STACK_BYTES = 2**24  # llguidance recurses, and platforms differ in what they give a thread
_KEPT_GRAMMARS = 8
_LONG_GRAMMAR = 2**14  # characters; a shorter one compiles in milliseconds
_SLOW_SECONDS = 0.0005  # most masks take a tenth of this, and those of a `pattern` can take more
_VERY_SLOW_SECONDS = 0.005  # a job with such a mask never shares a task again


class _Position(NamedTuple):
    matcher: LLMatcher
    mask: bytes
    seconds: float  # of CPU time, to get there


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


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(**PARSER_LIMITS))


class Guides:
    """Compiles grammars and makes masks. Slow work has its own threads, so quick work never queues behind it."""

    def __init__(
        self, vocabulary: LLTokenizer, post: Callable[[Callback], None], fail: Callable[[Job, Exception], None]
    ) -> None:
        self._fail = fail
        self._compiled = lru_cache(_KEPT_GRAMMARS)(partial(_compile, vocabulary))
        usual_stack = threading.stack_size(_STACK_BYTES)
        self._compilers = SideThreads("grammar", 4, post)
        self._long_compilers = SideThreads("long-grammar", 4, post)
        self._maskers = SideThreads("mask", 2, post)
        self._slow_maskers = SideThreads("slow-mask", 4, post)
        threading.stack_size(usual_stack)
        self._compiling: dict[str, list[Job]] = {}  # with the jobs that have come for the same grammar meanwhile
        self._positions: WeakKeyDictionary[Job, _Position] = WeakKeyDictionary()
        self._tokens: WeakKeyDictionary[Job, list[int]] = WeakKeyDictionary()  # of jobs that may still fall back
        self._very_slow: WeakSet[Job] = WeakSet()
        self.pending = 0  # tasks that are quick enough to wait for

    def begin(self, job: Job, grammar: str) -> None:
        """Compile the job's grammar and make its first mask. The choices of a request share one compilation."""
        if job.sampling.fallback_grammar is not None:
            self._tokens[job] = []
        if grammar in self._compiling:
            self._compiling[grammar].append(job)
        else:
            self._start([job], grammar)

    def advance(self, tokens: Mapping[Job, int]) -> None:
        """Make each job's mask after its new token.

        Quick masks share a task: with one for each, the threads keep the interpreter lock from the loop.
        """
        moves = {}
        for job, token in tokens.items():
            if job in self._tokens:
                self._tokens[job].append(token)
            matcher, _, seconds = self._positions[job]
            if seconds > _VERY_SLOW_SECONDS:
                self._very_slow.add(job)
            if seconds > _SLOW_SECONDS or job in self._very_slow:  # its next mask will probably be slow too
                self._slow_maskers.run(partial(_consume, matcher, token), partial(self._resume, job))
            else:
                moves[job] = matcher, token
        if moves:
            self.pending += 1
            self._maskers.run(lambda: list(starmap(_consume, moves.values())), partial(self._advanced, list(moves)))

    def close(self) -> None:
        for threads in (self._compilers, self._long_compilers, self._maskers, self._slow_maskers):
            threads.close()

    def _start(self, jobs: list[Job], grammar: str) -> None:
        def first_positions() -> list[_Position | None]:
            return [self._position_after(job, grammar, ()) for job in jobs]

        self._compiling[grammar] = []
        self._compilers_for(grammar).run(first_positions, partial(self._started, jobs, grammar))

    def _started(self, jobs: list[Job], grammar: str, positions: list[_Position | None]) -> None:
        for job, position in zip(jobs, positions, strict=True):
            self._resume(job, position)
        if later := self._compiling.pop(grammar):
            self._start(later, grammar)

    def _compilers_for(self, grammar: str) -> SideThreads:
        return self._long_compilers if len(grammar) > _LONG_GRAMMAR else self._compilers

    def _position_after(self, job: Job, grammar: str, tokens: Sequence[int]) -> _Position | None:
        if job.ended:  # its client has left
            return None
        first = self._compiled(grammar)
        matcher = first.matcher.deep_copy()
        return _consume(matcher, *tokens) if tokens else first._replace(matcher=matcher)

    def _advanced(self, jobs: list[Job], positions: list[_Position]) -> None:
        self.pending -= 1
        for job, position in zip(jobs, positions, strict=True):
            self._resume(job, position)

    def _resume(self, job: Job, position: _Position | None) -> None:
        if position is None or job.ended:
            return
        fallback = job.sampling.fallback_grammar
        if not position.matcher.is_error():
            self._positions[job] = position
            job.mask = position.mask
            job.held = False
        elif fallback is not None and job in self._tokens:
            catch_up = partial(self._position_after, job, fallback, self._tokens.pop(job))
            self._compilers_for(fallback).run(catch_up, partial(self._resume, job))
        else:
            cause = position.matcher.get_error().splitlines()[0]
            self._fail(job, RequestError(f"the grammar cannot be followed: {cause:.200}"))


def _compile(vocabulary: LLTokenizer, grammar: str) -> _Position:
    return _consume(compile_grammar(vocabulary, grammar))


def _consume(matcher: LLMatcher, *tokens: int) -> _Position:
    start = time.thread_time()  # which leaves out waiting for the interpreter lock
    for token in tokens:
        matcher.consume_token(token)
    mask = matcher.compute_bitmask()
    return _Position(matcher, mask, time.thread_time() - start)

"""Constrained decoding: token masks from grammars, made on background threads so that no other sequence waits."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import starmap
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from rwkv7.engine.background import BackgroundPool, Callback
from rwkv7.engine.sequence import Sequence
from rwkv7.errors import RequestError
from rwkv7.weights.tokenizer import END_OF_TEXT, Tokenizer

# Each optional property of an object takes four items in a row of the parser, and each tool adds to the lexer.
PARSER_LIMITS: dict[str, Any] = {"max_items_in_row": 10_000, "initial_lexer_fuel": 2_000_000, "verbose_errors": False}
_STACK_BYTES = 2**24  # llguidance recurses, and platforms differ in what they give a thread
_CACHED_GRAMMARS = 8
_LONG_GRAMMAR = 2**14  # characters; a shorter one compiles in milliseconds
_SLOW_SECONDS = 0.0005  # most masks take a tenth of this, and those of a `pattern` can take more
_VERY_SLOW_SECONDS = 0.005  # a sequence with such a mask never shares a task again


class _Parse(NamedTuple):
    matcher: LLMatcher  # after a sequence's tokens so far
    mask: bytes
    seconds: float  # of CPU time, for the last tokens and the mask
    length: int = 0  # the tokens so far
    masked_guesses: tuple[tuple[int, bytes], ...] = ()


class _Vocabulary:
    """A tokenizer in the form that `TokenizerWrapper` takes."""

    eos_token_id, bos_token_id = END_OF_TEXT, None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.special_token_ids = [token for token, piece in enumerate(tokenizer.pieces) if not piece]
        self.tokens = [piece or b"<[%d]>" % token for token, piece in enumerate(tokenizer.pieces)]

    def __call__(self, text: str) -> Iterable[int]:
        return self._tokenizer.encode(text)


def index_vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)))


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(**PARSER_LIMITS))


class GrammarMasker:
    """Compiles grammars and makes masks. Slow work has its own threads, so quick work never queues behind it."""

    def __init__(
        self, vocabulary: LLTokenizer, post: Callable[[Callback], None], fail: Callable[[Sequence, Exception], None]
    ) -> None:
        self._fail = fail
        self._compiled = lru_cache(_CACHED_GRAMMARS)(partial(_compile, vocabulary))
        usual_stack = threading.stack_size(_STACK_BYTES)
        self._compilers = BackgroundPool("grammar", 4, post)
        self._long_compilers = BackgroundPool("long-grammar", 4, post)
        self._maskers = BackgroundPool("mask", 2, post)
        self._slow_maskers = BackgroundPool("slow-mask", 4, post)
        threading.stack_size(usual_stack)
        self._compiling: dict[str, list[Sequence]] = {}  # with those that have come for it meanwhile
        self._parses: WeakKeyDictionary[Sequence, _Parse] = WeakKeyDictionary()
        self._fallen_back: WeakSet[Sequence] = WeakSet()
        self._very_slow: WeakSet[Sequence] = WeakSet()
        self.pending = 0  # tasks that are quick enough to wait for

    def add(self, sequence: Sequence, grammar: str) -> None:
        """Compile a sequence's grammar and make its first mask. The choices of a call share one compilation."""
        if grammar in self._compiling:
            self._compiling[grammar].append(sequence)
        else:
            self._start([sequence], grammar)

    def advance(self, sequences: Iterable[Sequence], guesses: Callable[[Sequence], list[int]]) -> None:
        """Make each sequence's mask after its new tokens and, if that is quick, those after its guesses.

        Quick masks share a task: with one for each, the threads keep the interpreter lock from the loop.
        """
        quick = {}
        for sequence in sequences:
            if sequence.finished:
                continue
            parse = self._parses[sequence]
            tokens = sequence.generated[parse.length :].tolist()
            if parse.seconds > _VERY_SLOW_SECONDS:
                self._very_slow.add(sequence)
            if parse.seconds > _SLOW_SECONDS or sequence in self._very_slow:  # its next mask will probably be slow too
                self._slow_maskers.run(partial(_advance, parse, tokens, []), partial(self._unblock, sequence))
            else:
                quick[sequence] = parse, tokens, guesses(sequence)
        if quick:
            self.pending += 1
            self._maskers.run(lambda: list(starmap(_advance, quick.values())), partial(self._advanced, list(quick)))

    def close(self) -> None:
        for pool in (self._compilers, self._long_compilers, self._maskers, self._slow_maskers):
            pool.close()

    def _start(self, sequences: list[Sequence], grammar: str) -> None:
        def first_parses() -> list[_Parse | None]:
            return [self._parse_after(sequence, grammar, []) for sequence in sequences]

        self._compiling[grammar] = []
        self._compilers_for(grammar).run(first_parses, partial(self._started, sequences, grammar))

    def _started(self, sequences: list[Sequence], grammar: str, parses: list[_Parse | None]) -> None:
        for sequence, parse in zip(sequences, parses, strict=True):
            self._unblock(sequence, parse)
        if later := self._compiling.pop(grammar):
            self._start(later, grammar)

    def _compilers_for(self, grammar: str) -> BackgroundPool:
        return self._long_compilers if len(grammar) > _LONG_GRAMMAR else self._compilers

    def _parse_after(self, sequence: Sequence, grammar: str, tokens: list[int]) -> _Parse | None:
        if sequence.finished:  # its client has left
            return None
        first = self._compiled(grammar)
        own = first._replace(matcher=first.matcher.deep_copy())
        return _advance(own, tokens, []) if tokens else own

    def _advanced(self, sequences: list[Sequence], parses: list[_Parse]) -> None:
        self.pending -= 1
        for sequence, parse in zip(sequences, parses, strict=True):
            self._unblock(sequence, parse)

    def _unblock(self, sequence: Sequence, parse: _Parse | None) -> None:
        if parse is None or sequence.finished:
            return
        fallback = sequence.sampling.fallback_grammar
        if not parse.matcher.is_error():
            self._parses[sequence] = parse
            sequence.mask, sequence.masked_guesses = parse.mask, parse.masked_guesses
            sequence.blocked = False
        elif fallback is not None and sequence not in self._fallen_back:
            self._fallen_back.add(sequence)
            catch_up = partial(self._parse_after, sequence, fallback, sequence.generated.tolist())
            self._compilers_for(fallback).run(catch_up, partial(self._unblock, sequence))
        else:
            cause = parse.matcher.get_error().splitlines()[0]
            self._fail(sequence, RequestError(f"the grammar cannot be followed: {cause:.200}"))


def _compile(vocabulary: LLTokenizer, grammar: str) -> _Parse:
    return _consume(compile_grammar(vocabulary, grammar))


def _consume(matcher: LLMatcher, *tokens: int) -> _Parse:
    start = time.thread_time()  # which leaves out waiting for the interpreter lock
    for token in tokens:
        matcher.consume_token(token)
    mask = matcher.compute_bitmask()
    return _Parse(matcher, mask, time.thread_time() - start)


def _advance(parse: _Parse, tokens: list[int], guesses: list[int]) -> _Parse:
    matcher, mask, seconds, *_ = _consume(parse.matcher, *tokens)
    return _Parse(matcher, mask, seconds, parse.length + len(tokens), tuple(_with_masks(matcher, guesses)))


def _with_masks(matcher: LLMatcher, guesses: list[int]) -> Iterator[tuple[int, bytes]]:
    """Yield each guess with the mask after it, for as long as the grammar allows them."""
    if guesses:
        matcher = matcher.deep_copy()  # a matcher does not recover from a token that it refuses
    for guess in guesses:
        mask = _consume(matcher, guess).mask
        if matcher.is_error():
            return
        yield guess, mask

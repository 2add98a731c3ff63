"""Following each constrained job through its grammar, on side threads, so that no free job waits for a mask."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import starmap
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from rwkv7.engine.job import Job
from rwkv7.engine.messages import BAD_GRAMMAR, END_OF_TEXT
from rwkv7.engine.side import Callback, SideThreads
from rwkv7.weights.tokenizer import Tokenizer

_WIDEST_ROW = 10_000  # of the parser, where each optional property of an object takes four items
_KEPT_GRAMMARS = 4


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
        self._matchers: WeakKeyDictionary[Job, LLMatcher] = WeakKeyDictionary()
        self.pending = 0

    def begin(self, job: Job, grammar: str) -> None:
        self._compilers.run(partial(self._start, job, grammar), partial(self._resume, job))

    def advance(self, tokens: Mapping[Job, int]) -> None:
        """One task for a whole step: with one for each job, the threads keep the interpreter lock from the loop."""
        self.pending += 1
        moves = [(self._matchers[job], token) for job, token in tokens.items()]
        self._maskers.run(lambda: list(starmap(_consume, moves)), partial(self._advanced, list(tokens)))

    def close(self) -> None:
        self._compilers.close()
        self._maskers.close()

    def _start(self, job: Job, grammar: str) -> tuple[LLMatcher, bytes] | None:
        if job.ended:
            return None
        matcher, mask = self._compiled(grammar)
        return matcher.deep_copy(), mask

    def _advanced(self, jobs: list[Job], results: list[tuple[LLMatcher, bytes]]) -> None:
        self.pending -= 1
        for job, result in zip(jobs, results, strict=True):
            self._resume(job, result)

    def _resume(self, job: Job, result: tuple[LLMatcher, bytes] | None) -> None:
        if result is None or job.ended:
            return
        matcher, job.mask = result
        self._matchers[job], job.held = matcher, False
        if matcher.is_error():
            self._fail(job, f"{BAD_GRAMMAR}: {matcher.get_error().splitlines()[0]:.200}")


def _compile(vocabulary: LLTokenizer, grammar: str) -> tuple[LLMatcher, bytes]:
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(max_items_in_row=_WIDEST_ROW))
    return matcher, matcher.compute_bitmask()


def _consume(matcher: LLMatcher, token: int) -> tuple[LLMatcher, bytes]:
    matcher.consume_token(token)
    return matcher, matcher.compute_bitmask()

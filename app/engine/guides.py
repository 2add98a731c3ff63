"""Following each constrained job through its grammar, on side threads, so that no other job waits for a mask."""

from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from rwkv7.engine.job import Job
from rwkv7.engine.messages import END_OF_TEXT
from rwkv7.engine.side import Callback, SideThreads
from rwkv7.weights.tokenizer import Tokenizer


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
        self._vocabulary, self._fail = vocabulary, fail
        # A new grammar can take a second, and a mask takes well under a millisecond.
        self._compilers, self._maskers = SideThreads("grammar", 1, post), SideThreads("mask", 2, post)
        self._matchers: WeakKeyDictionary[Job, LLMatcher] = WeakKeyDictionary()
        self.pending = 0

    def begin(self, job: Job, grammar: str) -> None:
        self._compilers.run(partial(self._compile, grammar), partial(self._resume, job))

    def advance(self, job: Job, token: int) -> None:
        self.pending += 1
        self._maskers.run(partial(_consume, self._matchers[job], token), partial(self._advanced, job))

    def close(self) -> None:
        self._compilers.close()
        self._maskers.close()

    def _compile(self, grammar: str) -> tuple[LLMatcher, bytes]:
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        return matcher, matcher.compute_bitmask()

    def _advanced(self, job: Job, result: tuple[LLMatcher, bytes]) -> None:
        self.pending -= 1
        self._resume(job, result)

    def _resume(self, job: Job, result: tuple[LLMatcher, bytes]) -> None:
        matcher, job.mask = result
        self._matchers[job], job.held = matcher, False
        if matcher.is_error() and not job.ended:
            self._fail(job, f"the grammar cannot be followed: {matcher.get_error().splitlines()[0]:.200}")


def _consume(matcher: LLMatcher, token: int) -> tuple[LLMatcher, bytes]:
    matcher.consume_token(token)
    return matcher, matcher.compute_bitmask()

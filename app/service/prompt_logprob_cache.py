"""Sharing work between prompts whose own log-probabilities are wanted, as with lm-eval's choices.

Such a request does not say where its context ends, and its answer has a score for every token. So a prompt takes the
scores of its start from the prompt that begins most like it, and resumes from a state where the two part.
"""

import threading
from array import array
from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from rwkv7.chat.reply import ScoredReply
from rwkv7.engine.messages import Logprobs, Update
from rwkv7.service.prefix_cache import MIN_SAVING

_BUDGET = 2**19  # remembered log-probabilities, alternatives included, of about 130 bytes each
_LOOKBACK = 32  # states that a prompt takes over from its source

_token_ids = attrgetter("token_ids")


class ScoreScope(NamedTuple):
    """What prompts must have in common to share scores."""

    group: str  # that of the owner's cached prefixes
    starting_name: str
    alternatives: int


class ScoredPrompt:
    """The scores of its first `known` tokens come from `source`, and those of the others from its own request."""

    def __init__(self, token_ids: "array[int]") -> None:
        self.token_ids = token_ids
        self.source: ScoredPrompt | None = None
        self.known = 1  # the first token has no score
        self.own: Sequence[Logprobs] | None = None
        self.states: set[int] = set()  # positions at which a request saves one, or has done so

    def follow(self, source: "ScoredPrompt", common: int) -> None:
        """Take the scores of up to `common` tokens from `source`, if that spares enough to be worth a state."""
        branch = min(common, len(self.token_ids) - 1) - 1  # the token at this position scores the first that differs
        branch = max((at for at in source.states if branch - MIN_SAVING < at <= branch), default=branch)
        if branch < MIN_SAVING:
            return
        while source.source and branch < source.known:
            source = source.source
        source.states.add(branch)
        self.source, self.known = source, branch + 1
        self.states = set(sorted(at for at in source.states if at <= branch)[-_LOOKBACK:])

    def expect_other_last_tokens(self) -> None:
        """Save the state for choices of one token, which is the one place that can be guessed."""
        branch = len(self.token_ids) - 2
        if branch - max(self.states, default=0) >= 2 * MIN_SAVING:
            self.states.add(branch)

    def logprobs(self) -> list[Logprobs] | None:
        """Return the scores of all tokens but the first, or None while some are still to come."""
        parts: list[Sequence[Logprobs]] = []
        prompt: ScoredPrompt | None = self
        end = len(self.token_ids)
        while prompt:
            if prompt.own is None:
                return None
            parts.append(prompt.own[: end - prompt.known])
            end = prompt.known
            prompt = prompt.source
        return [logprobs for part in reversed(parts) for logprobs in part]


class ScoreCache:
    """Remembers the prompts that were scored last. Any thread may use it."""

    def __init__(self) -> None:
        self._scopes: defaultdict[ScoreScope, list[ScoredPrompt]] = defaultdict(list)  # each sorted by its tokens
        self._oldest_first: OrderedDict[ScoredPrompt, ScoreScope] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def link(self, scope: ScoreScope, prompts: Sequence[ScoredPrompt], *, to_each_other: bool) -> None:
        """Give each prompt its source: a remembered one or, if their results are sent together, an earlier one."""
        earlier: list[ScoredPrompt] = []
        for prompt in prompts:
            with self._lock:
                neighbours = _neighbours(self._scopes.get(scope, []), prompt) + _neighbours(earlier, prompt)
                common = {each: _common_length(each.token_ids, prompt.token_ids) for each in neighbours}
                if common:
                    source = max(common, key=common.__getitem__)
                    prompt.follow(source, common[source])
            if to_each_other:
                insort(earlier, prompt, key=_token_ids)

    def remember(self, scope: ScoreScope, prompt: ScoredPrompt) -> None:
        whole = ScoredPrompt(prompt.token_ids)  # without a source, which it would keep alive
        if not MIN_SAVING < len(prompt.token_ids) <= _BUDGET // (1 + scope.alternatives):
            return
        whole.own, whole.states = prompt.logprobs(), set(prompt.states)
        if whole.own is None:
            return
        with self._lock:
            insort(self._scopes[scope], whole, key=_token_ids)
            self._oldest_first[whole] = scope
            self._size += _size(scope, whole)
            while self._size > _BUDGET:
                self._remove(next(iter(self._oldest_first)))

    def forget(self, group: str) -> None:
        with self._lock:
            for scope in [scope for scope in self._scopes if scope.group == group]:
                for prompt in list(self._scopes[scope]):
                    self._remove(prompt)

    def _remove(self, prompt: ScoredPrompt) -> None:
        scope = self._oldest_first.pop(prompt)
        self._size -= _size(scope, prompt)
        prompts = self._scopes[scope]
        del prompts[prompts.index(prompt, bisect_left(prompts, prompt.token_ids, key=_token_ids))]
        if not prompts:
            del self._scopes[scope]


class LinkedReply(ScoredReply):
    """The reply to a `ScoredPrompt`. `on_scored` is called when the prompt's own scores have arrived."""

    def __init__(
        self, index: int, prompt: ScoredPrompt, echoed: Sequence[int], on_scored: Callable[[ScoredPrompt], None] | None
    ) -> None:
        super().__init__(index, len(prompt.token_ids), echoed)
        self._prompt, self._on_scored = prompt, on_scored

    @property
    def prompt_scores(self) -> Sequence[tuple[int, Logprobs | None]]:
        self._prompt_logprobs = self._prompt.logprobs() or ()
        return super().prompt_scores

    def add(self, update: Update) -> bool:
        if update.prompt_logprobs is not None and self._prompt.own is None:
            self._prompt.own = update.prompt_logprobs
            if self._on_scored:
                self._on_scored(self._prompt)
        return super().add(update)


def _size(scope: ScoreScope, prompt: ScoredPrompt) -> int:
    return len(prompt.token_ids) * (1 + scope.alternatives)


def _neighbours(prompts: list[ScoredPrompt], prompt: ScoredPrompt) -> list[ScoredPrompt]:
    """Of sorted prompts, one of these two begins most like `prompt`."""
    at = bisect_left(prompts, prompt.token_ids, key=_token_ids)
    return prompts[max(at - 1, 0) : at + 1]


def _common_length(first: "array[int]", second: "array[int]") -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])

"""Guessing that a sequence goes on as it did the last time that its latest tokens occurred."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from rwkv7.engine.speculation.policy import Acceptance
from rwkv7.kernels.sequence_feed import MOST_GUESSES

_KEY = 3  # tokens that must recur for a match
_NO_MATCH = 0
_SCORED = 16  # of many new tokens, only the last say anything about the recent acceptance
_INDEXED_AT_ONCE = 16384  # positions, which take about 0.1 ms. A longer prompt is indexed over several steps.
_ROOM_FOR_REPLY = 8192  # positions. A longer reply overwrites more of the oldest entries.


class Lookup:
    """Follows a match for as long as it holds, and then looks for the latest one of the last tokens.

    The index is a hash table of fixed size, from each key to the position after it. A newer entry replaces an older one
    whatever its key, so a match is checked against the tokens. Every token that follows a match counts towards the
    acceptance, whether or not it was verified as a guess.
    """

    def __init__(self, prompt: Sequence[int], max_tokens: int, fewest_guesses: int = 0) -> None:
        """It offers `fewest_guesses` even without a match."""
        self._fewest_guesses = fewest_guesses
        self.acceptance = Acceptance(0.4)
        self._tokens, self._prompt_length = array("I", prompt), len(prompt)
        size = 2 << (len(prompt) + min(max_tokens, _ROOM_FOR_REPLY)).bit_length()
        self._index, self._mask = np.zeros(size, np.int32).data, size - 1  # NumPy is slow for single entries
        self._indexed = _KEY  # the first position that has no entry yet
        self._source = _NO_MATCH  # the position of the token that is guessed to come next
        self._matched = 0  # how many tokens before that equal the last ones

    @property
    def available(self) -> int:
        """How many guesses it offers. A short match is more often a coincidence, so no more than its length."""
        return min(max(self._matched, self._fewest_guesses), MOST_GUESSES)

    def guesses(self, count: int) -> list[int]:
        """Return the tokens from the source on. Where they reach the end, the text is taken to repeat."""
        period = len(self._tokens) - self._source
        return [self._tokens[self._source + index % period] for index in range(count)]

    def follow(self, generated: Sequence[int]) -> None:
        """Take those of a reply's tokens that are new."""
        tokens = self._tokens
        new = generated[len(tokens) - self._prompt_length :]
        if len(new) > _SCORED:
            tokens.extend(new[:-_SCORED])
            new = new[-_SCORED:]
            self._source = self._matched = _NO_MATCH
        if self._indexed <= len(tokens):
            self._index_backlog()
        for token in new:
            if self._matched:
                self._score(token)
            tokens.append(token)
            if len(tokens) >= _KEY:
                self._index_last()

    def record(self, accepted: int, rejected: int) -> None:
        """Nothing: `follow` sees for itself which guesses were right."""

    def _score(self, token: int) -> None:
        right = token == self._tokens[self._source]
        self.acceptance.record(right)
        if right:
            self._source += 1
            self._matched += 1
        else:
            self._source = self._matched = _NO_MATCH

    def _index_last(self) -> None:
        """Enter the last tokens. Without a match, first take the one that they replace."""
        tokens, end = self._tokens, len(self._tokens)
        entry = _hash(*tokens[-_KEY:]) & self._mask
        if not self._matched and (source := self._index[entry]):
            self._match(source)
        self._index[entry] = end
        if self._indexed == end:
            self._indexed += 1

    def _match(self, source: int) -> None:
        tokens, length = self._tokens, 0
        while length < min(source, MOST_GUESSES) and tokens[source - 1 - length] == tokens[-1 - length]:
            length += 1
        if length >= _KEY:
            self._source, self._matched = source, length

    def _index_backlog(self) -> None:
        start, stop = self._indexed, min(self._indexed + _INDEXED_AT_ONCE, len(self._tokens) + 1)
        tokens = np.array(self._tokens[start - _KEY : stop - 1], np.int64)
        np.asarray(self._index)[_hash(tokens[:-2], tokens[1:-1], tokens[2:]) & self._mask] = np.arange(start, stop)
        self._indexed = stop


def _hash(first: Any, second: Any, third: Any) -> Any:
    """Hash a key, or arrays of keys. With ids below 2²⁹, the sum fits 64 bits."""
    return (first * 0x9E3779B1 + second * 0x85EBCA77 + third * 0xC2B2AE3D) >> 12

"""The tokens of a reply that a follow-up request may still replace."""

import codecs
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from rwkv7.engine.messages import Logprobs

Token = tuple[int, Logprobs | None]


class _Run(NamedTuple):
    """Tokens that together make whole characters."""

    tokens: list[Token]
    text: str


class PendingTokens:
    """The latest tokens of one engine request. Positions count the characters of that request's output."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.position = 0  # where the first pending token begins
        self._pieces = pieces
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._runs: deque[_Run] = deque()
        self._open_tokens: list[Token] = []
        self._open_text = ""

    @property
    def text(self) -> str:
        return "".join(run.text for run in self._runs) + self._open_text

    def add(self, token: int, logprobs: Logprobs | None) -> None:
        self._open_tokens.append((token, logprobs))
        self._open_text += self._decoder.decode(self._pieces[token])
        unfinished_character = self._decoder.getstate()[0]
        if self._open_text and not unfinished_character:
            self._runs.append(_Run(self._open_tokens, self._open_text))
            self._open_tokens, self._open_text = [], ""

    def take_until(self, end: int) -> list[Token]:
        """Remove and return the tokens whose text lies wholly before `end`."""
        taken = []
        while self._runs and self.position + len(self._runs[0].text) <= end:
            run = self._runs.popleft()
            self.position += len(run.text)
            taken += run.tokens
        return taken

    def take_start_of(self, text: str) -> list[Token]:
        """Remove and return the tokens that spell a beginning of `text`."""
        taken = []
        while self._runs and text.startswith(self._runs[0].text):
            text = text.removeprefix(self._runs[0].text)
            taken += self.take_until(self.position + len(self._runs[0].text))
        return taken

    def take_all(self) -> list[Token]:
        taken = self.take_until(self.position + len(self.text)) + self._open_tokens
        self._open_tokens = []
        return taken

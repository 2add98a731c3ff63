"""Picking, from the scores of all generated tokens, those of the tokens that make up a reply's text."""

import codecs
from collections import deque
from collections.abc import Sequence

from rwkv7.chat.reply import Score


class ScoreQueue:
    """The scores of one engine request, each with the characters of that request's output that its token is part of."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0
        self._waiting: deque[tuple[int, int, Score]] = deque()

    def add(self, score: Score) -> None:
        if piece := self._pieces[score[0]]:
            start = self._length
            self._length += len(self._decoder.decode(piece))
            unfinished = bool(self._decoder.getstate()[0])
            self._waiting.append((start, self._length + unfinished, score))

    def take(self, start: int, end: int) -> list[Score]:
        """Those that have a part in the characters from `start` to `end`. Earlier ones are dropped."""
        taken = []
        while self._waiting and self._waiting[0][0] < end:
            _, token_end, score = self._waiting.popleft()
            if token_end > start:
                taken.append(score)
        return taken

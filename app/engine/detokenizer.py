"""Turning a stream of tokens into a stream of text."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Releases whole characters only, and holds back text for as long as it could become a stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.stopped = False
        self.stops = stops
        self._pending_bytes = b""  # the start of a character
        self._pending_text = ""

    def add(self, piece: bytes, last: bool = False) -> str:
        """Take one token's bytes, and return the text that is now certain. The `last` call releases everything."""
        data = self._pending_bytes + piece
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._pending_bytes = data[used:]
        text = self._pending_text + text
        end = len(text)
        for stop in self.stops:
            if stop[0] not in text:
                continue
            if stop in text:
                self.stopped = True
                return text[: min(text.find(other) for other in self.stops if other in text)]
            if not last:
                end = min(end, _partial_match(text, stop))
        self._pending_text = text[end:]
        return text[:end]


def _partial_match(text: str, stop: str) -> int:
    """Return where the longest ending of `text` that begins `stop` starts; the length of `text` if there is none."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)

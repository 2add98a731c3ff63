"""Text to token ids and back. Nothing here imports torch, so a process that only handles text stays light."""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

END_OF_TEXT = 0
SURROGATE = re.compile("[\ud800-\udfff]")
WINDOW = 2**16  # characters that are encoded at once
_MARGIN = 512  # characters; several times the longest token


class TooManyTokens(Exception):
    """A text has more tokens than the caller's limit."""


class Tokenizer(ABC):
    """Encodes and decodes text, from any thread. A pickle holds the vocabulary, and its receiver builds an encoder."""

    pieces: list[bytes]
    """The bytes of each id: empty for id 0, which ends a text, and for other special tokens."""

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """The ids of `text` and no others: nothing goes before it, and a special token's name is plain text.

        Raises `TooManyTokens` as soon as there are more than `limit`, without reading the rest of the text.
        """
        ids: list[int] = []
        for part in self._encode_in_windows(text):
            ids += map(self._shared_ids.__getitem__, part)
            if limit is not None and len(ids) > limit:
                raise TooManyTokens
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Broken characters become U+FFFD, and ids outside `pieces` give nothing."""
        pieces, data = self.pieces, io.BytesIO()
        data.writelines(pieces[i] for i in ids if 0 <= i < len(pieces))  # `join` would take 80 bytes for each
        return data.getvalue().decode(errors="replace")

    def _encode_in_windows(self, text: str) -> Iterator[list[int]]:
        """Yield the ids a window at a time, since the library takes tens of bytes for each byte that it is given."""
        start, size = 0, WINDOW
        while start + size < len(text):
            window = text[start : start + size]
            ids, length = self._encode_start(window)
            yield ids
            start += length
            size = WINDOW if length else 2 * size
        yield self._encode(_without_surrogates(text[start:]))

    def _encode_start(self, window: str) -> tuple[list[int], int]:
        """The ids at a window's start that the text after it cannot change, and how many characters they spell.

        The cut is a margin before the end, at a place from which a fresh start gives the same ids as reading on does.
        """
        window = _without_surrogates(window)
        ids = self._encode(window)
        last_cut = len(window) - _MARGIN
        for cut in range(last_cut, last_cut - _MARGIN, -1):
            rest = self._encode(window[cut:])
            if ids[-len(rest) :] == rest:
                return ids[: -len(rest)], cut
        return [], 0

    @cached_property
    def _shared_ids(self) -> list[int]:
        """One object for each id. A list of these takes 8 bytes a token, where one of fresh integers takes 40."""
        return list(range(len(self.pieces)))

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...


class ByteTokenizer(Tokenizer):
    """One token for each byte. An id is the byte's value, so NUL doubles as the end of a text."""

    def __init__(self) -> None:
        self.pieces = [b"", *(bytes([byte]) for byte in range(1, 256))]

    def __reduce__(self) -> tuple[Any, ...]:
        return ByteTokenizer, ()

    def _encode(self, text: str) -> list[int]:
        return list(text.encode())


def _without_surrogates(text: str) -> str:
    """Replace lone surrogates with U+FFFD. They are legal in JSON, but have no UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return SURROGATE.sub("\ufffd", text)
    return text

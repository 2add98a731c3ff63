"""Text to token ids and back. Nothing here imports torch, so a process that only handles text stays light."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer(ABC):
    """Safe to share between threads. A pickle holds the vocabulary, from which the receiver builds its own encoder."""

    pieces: list[bytes]
    """The bytes of each id: empty for id 0, which ends a text, and for other special tokens."""

    def encode(self, text: str) -> list[int]:
        """The ids of `text` and no others: nothing goes before it, and a special token's name is plain text."""
        try:
            text.encode()
        except UnicodeEncodeError:  # lone surrogates are legal in JSON but have no UTF-8
            text = SURROGATE.sub("\ufffd", text)
        return self._encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Broken characters become U+FFFD, and ids outside `pieces` give nothing."""
        pieces = self.pieces
        return b"".join([pieces[i] for i in ids if 0 <= i < len(pieces)]).decode(errors="replace")

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...


class ByteTokenizer(Tokenizer):
    """An id is a byte's value, so NUL doubles as the end of a text."""

    def __init__(self) -> None:
        self.pieces = [b"", *(bytes([byte]) for byte in range(1, 256))]

    def __reduce__(self) -> tuple[Any, ...]:
        return ByteTokenizer, ()

    def _encode(self, text: str) -> list[int]:
        return list(text.encode())

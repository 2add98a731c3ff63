"""GPT-2's alphabet, in which `tokenizers` spells arbitrary bytes as printable characters."""

from collections.abc import Iterable

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_CHARACTER_OF = {byte: chr(byte) for byte in _PRINTABLE} | {byte: chr(256 + i) for i, byte in enumerate(_OTHERS)}
_BYTE_OF = {character: byte for byte, character in _CHARACTER_OF.items()}
_UTF8_BYTES = frozenset(range(0xF5)) - {0xC0, 0xC1}


def spell(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_CHARACTER_OF)


def unspell(token: str) -> bytes:
    """Return the bytes that a token spells. Raises KeyError for a character outside the alphabet."""
    return bytes([_BYTE_OF[character] for character in token])


def missing_bytes(pieces: Iterable[bytes]) -> list[int]:
    """The bytes that can occur in text but have no token of their own."""
    return sorted(_UTF8_BYTES - {piece[0] for piece in pieces if len(piece) == 1})

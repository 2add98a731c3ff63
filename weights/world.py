"""RWKV's World tokenizer: greedy longest match over UTF-8 bytes."""

import ast
import importlib.resources
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from rwkv7.weights.byte_level import missing_bytes, spell
from rwkv7.weights.errors import LoadError
from rwkv7.weights.folder import WORLD_VOCABULARY
from rwkv7.weights.sidecar_files import read_text
from rwkv7.weights.tokenizer import Tokenizer

Encoder = Callable[[str], list[int]]

# Id 0 needs a name that no text can spell: GPT-2's alphabet has no space, and Latin-1 no ellipsis.
_END_NAME = "end of text…"


class WorldTokenizer(Tokenizer):
    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces
        build = _word_piece_encoder if hasattr(tokenizers.Tokenizer, "compile") else _added_token_encoder
        self._encoder = build(pieces)

    def __reduce__(self) -> tuple[Any, ...]:
        return WorldTokenizer, (self.pieces,)

    def _encode(self, text: str) -> list[int]:
        return self._encoder(text)


def world_tokenizer(path: Path | None = None) -> WorldTokenizer:
    """The tokenizer of a vocabulary file; by default, of the one in the official `rwkv` package."""
    path = path or _packaged_vocabulary()
    pieces = [b""]
    # Not splitlines(): entries may hold the other characters at which it splits.
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            pieces.append(_parse_entry(line.strip(), expected_id=len(pieces)))
        except (ValueError, SyntaxError) as error:
            raise LoadError(
                f"Line {number} of {path} should read \"{len(pieces)} 'text' length\" but is {line[:60]!r}; "
                "use an unedited World vocabulary file or a tokenizer.json."
            ) from error
    if missing := missing_bytes(pieces):
        raise LoadError(f"{path} has no token for byte {missing[0]:#04x}; download the whole vocabulary again.")
    return WorldTokenizer(pieces)


def _packaged_vocabulary() -> Path:
    try:
        return Path(str(importlib.resources.files("rwkv") / WORLD_VOCABULARY))
    except (ImportError, TypeError) as error:
        raise LoadError(
            "The World vocabulary comes with the rwkv package, which cannot be found; run `pip install rwkv`, "
            f"or give --tokenizer the path of {WORLD_VOCABULARY}."
        ) from error


def _parse_entry(line: str, expected_id: int) -> bytes:
    """Parse `<id> <Python str or bytes literal> <length in bytes>`."""
    token_id, rest = line.split(maxsplit=1)
    literal, length = rest.rsplit(maxsplit=1)
    plain = literal[0] == literal[-1] == "'" and "\\" not in literal  # nearly all are, and evaluating is slow
    value = literal[1:-1] if plain else ast.literal_eval(literal)
    piece = value.encode() if isinstance(value, str) else value
    if not isinstance(piece, bytes) or not piece or len(piece) != int(length) or int(token_id) != expected_id:
        raise ValueError(line)
    return piece


def _word_piece_encoder(pieces: list[bytes]) -> Encoder:
    """Build the encoder for tokenizers 1.0 on: WordPiece over one endless word, which is greedy longest match."""
    vocab = {spell(piece) or _END_NAME: i for i, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordPiece(
            vocab, unk_token=_END_NAME, continuing_subword_prefix="", max_input_chars_per_word=2**31
        )
    )
    tokenizer.normalizer = tokenizers.normalizers.ByteLevel()
    compiled = tokenizer.compile()
    return lambda text: compiled.encode(text).ids


def _added_token_encoder(pieces: list[bytes]) -> Encoder:
    """Build the encoder for tokenizers before 1.0, of added tokens: only those are matched in linear time there."""
    vocab = {piece.decode("latin-1") or _END_NAME: i for i, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token=_END_NAME))
    tokenizer.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in vocab if token != _END_NAME])
    # Unlike encode(), the batch call releases the GIL.
    return lambda text: tokenizer.encode_batch_fast([text.encode().decode("latin-1")])[0].ids

"""Byte-level BPE from a `tokenizer.json`, such as the demo model's and GPT-NeoX's."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from rwkv7.weights.byte_level import missing_bytes, unspell
from rwkv7.weights.errors import LoadError, brief
from rwkv7.weights.sidecar_files import read_json
from rwkv7.weights.tokenizer import Tokenizer

COMPILES = hasattr(tokenizers.Tokenizer, "compile")  # tokenizers 1.0 and later
# Exposes lowercasing, stripping, added spaces and compatibility forms. NFC, which GPT-NeoX applies, leaves it alone.
PROBE = "Ab  c\t\r\n\n déjà ﬁ １２ 汉字 🦜 "


class BpeTokenizer(Tokenizer):
    def __init__(self, definition: str, pieces: list[bytes]) -> None:
        self.pieces = pieces
        self._definition = definition
        self._library = tokenizers.Tokenizer.from_str(definition)
        if COMPILES:
            self._library = self._library.compile()
        else:
            self._library.encode_special_tokens = True

    def __reduce__(self) -> tuple[Any, ...]:
        return BpeTokenizer, (self._definition, self.pieces)

    def _encode(self, text: str) -> list[int]:
        if COMPILES:
            encoding = self._library.encode(text, add_special_tokens=False, encode_special_tokens=True)
        else:  # unlike encode(), the batch call releases the GIL
            encoding = self._library.encode_batch_fast([text], add_special_tokens=False)[0]
        ids: list[int] = encoding.ids
        return ids


def is_bpe(definition: dict[str, Any]) -> bool:
    model = definition.get("model")
    return isinstance(model, dict) and "merges" in model  # older files do not state the model's type


def bpe_tokenizer(path: Path) -> BpeTokenizer:
    """Load a `tokenizer.json`, provided that each of its ids stands for exact bytes."""
    definition = read_json(path)
    if definition.get("version") == "2.0" and not COMPILES:
        raise LoadError(f"{path} was saved by tokenizers 1.0 or later; run `pip install -U tokenizers` to read it.")
    try:
        return _build(definition)
    except Exception as error:  # the library raises plain Exception, and the JSON may have any structure
        raise LoadError(
            f"Cannot use {path}: {brief(error)}; give --tokenizer a byte-level BPE tokenizer.json, "
            "a World vocabulary file, or `world`."
        ) from error


def _build(definition: dict[str, Any]) -> BpeTokenizer:
    if not is_bpe(definition):
        raise ValueError("it is not a BPE tokenizer")
    definition |= {"truncation": None, "padding": None}
    definition["model"]["dropout"] = None
    added = definition.get("added_tokens") or []
    tokenizer = BpeTokenizer(json.dumps(definition), _pieces(definition["model"], added))
    # An added token is tried between spaces, which some are set to swallow.
    for text in (PROBE, *(f"a {token['content']} b" for token in added), *(token["content"] for token in added)):
        if tokenizer.decode(tokenizer.encode(text)) != text:
            raise ValueError(f"the tokens of {text!r} do not spell that text")
    return tokenizer


def _pieces(model: dict[str, Any], added: list[dict[str, Any]]) -> list[bytes]:
    # Added tokens are plain text, even where the model's vocabulary repeats them.
    pieces = {token["id"]: b"" if token["special"] else token["content"].encode() for token in added}
    for token, i in model["vocab"].items():
        try:
            pieces[i] = pieces[i] if i in pieces else unspell(token)
        except KeyError:
            raise ValueError(f"it is not byte-level, as its token {token!r} shows") from None
    if pieces.get(0):
        raise ValueError(f"RWKV ends a text with id 0, but there it is the ordinary token {pieces[0]!r}")
    if missing := missing_bytes(pieces.values()):
        raise ValueError(f"it has no token for byte {missing[0]:#04x}, so some text would be lost")
    if max(pieces) >= 2 * len(pieces):
        raise ValueError(f"it has {len(pieces)} tokens but ids up to {max(pieces)}")
    return [pieces.get(i, b"") for i in range(max(pieces) + 1)]

"""Pieces of llguidance's dialect of Lark."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

# Otherwise llguidance spells out all the text that a grammar forces before its first mask, even for `a{1000000000}`.
NO_FORCING = '%llguidance {"no_forcing": true}'

# JSON stays on one line. Where any white space is allowed, a small model can write it until its tokens run out.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}
_CACHED_TEXTS = 1024
_LONGEST_CACHED_TEXT = 2**15


def literal(text: str) -> str:
    return without_surrogates(json.dumps(text, ensure_ascii=False)).replace("\x7f", r"\u007f")


def one_of(texts: Iterable[str]) -> str:
    return " | ".join(map(literal, texts))


def json_rule(schema: Mapping[str, Any]) -> str:
    """llguidance's own rule for a schema, which holds the keys of an object to the schema's order."""
    return "%json " + without_surrogates(json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False))


def embed(grammar: str, start: str = "@text") -> str:
    """A grammar whose `start` rule names a caller's `grammar` as `@text`. The names of their rules stay apart."""
    outer = f"{NO_FORCING}\nstart: {start}"
    return json.dumps({"grammars": [{"lark_grammar": outer}, {"name": "text", "lark_grammar": grammar}]})


def without_surrogates(text: str) -> str:
    """Replace each half of a surrogate pair. JSON text may hold one, but llguidance cannot take it."""
    return text.encode(errors="replace").decode()


def cache_by_text(function: Callable[[str], T]) -> Callable[[str], T]:
    """Cache the results for short texts, as an agent sends the same schemas with every request."""
    cached = functools.lru_cache(_CACHED_TEXTS)(function)
    return lambda text: cached(text) if len(text) <= _LONGEST_CACHED_TEXT else function(text)

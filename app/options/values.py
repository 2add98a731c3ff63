"""The types of the options' values, each with its parser.

A parser takes text as a user typed it, or a keyword argument. Its ValueError reads as the rest of a sentence that
begins with the option's name.
"""

import math
import os
import re
from collections.abc import Callable, Iterable
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

_BYTES = {"": 1, "b": 1} | {
    unit: base**power
    for power, letter in enumerate("kmgt", start=1)
    for unit, base in ((letter, 1024), (f"{letter}ib", 1024), (f"{letter}b", 1000))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class ValueType(NamedTuple):
    metavar: str
    parse: Callable[[Any], Any]
    collect: Callable[[Iterable[Any]], Any] | None = None  # joins the values of a repeatable option
    parse_keyword: Callable[[Any], Any] | None = None  # if Python gives the value in another form


def text(metavar: str) -> ValueType:
    """Text or a path, which the code that uses it checks."""
    return ValueType(metavar, lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)


def repeated(type: ValueType) -> ValueType:
    return type._replace(collect=tuple)


def integer(lowest: float = -math.inf, highest: float = math.inf) -> ValueType:
    def parse(value: str) -> int:
        number: int = _converted(int, value, "a whole number")
        if not lowest <= number <= highest:
            bounds = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
            raise ValueError(f"must be {bounds}, not {number}")
        return number

    return ValueType("N", parse, parse_keyword=lambda value: value)


def parse_size(value: object) -> float:
    """Return a number of bytes. Python may give infinity, for no limit."""
    if isinstance(value, str):
        return int(_quantity(value, _BYTES, "a size", "512MiB or 4GB"))
    # -1 and True may be meant as "no limit", but would empty a cache.
    if value is True or not (isinstance(value, Real) and float(value) >= 0):
        raise ValueError(f"must be a size: {value!r} is not a number of bytes")
    return math.inf if value == math.inf else int(float(value))


def parse_duration(value: str) -> float:
    """Return a number of seconds."""
    return _quantity(value, _SECONDS, "a duration", "90s, 30m, 12h or 7d")


def parse_named_state(value: str) -> tuple[str, str]:
    name, _, file = value.partition("=")
    if not (name and file):
        raise ValueError("must be NAME=FILE")
    return name, file


def _named_states(mapping: Any) -> list[tuple[str, str]]:
    if mapping and not hasattr(mapping, "items"):
        raise ValueError(f"must map each name to a file, not be a {type(mapping).__name__}")
    return [(name, os.fspath(file)) for name, file in (mapping or {}).items()]


def _parse_number(value: str) -> float:
    return float(_converted(float, value, "a number"))


def _parse_token_bias(value: str) -> tuple[int, float]:
    token, _, bias = value.partition("=")
    return _converted(int, token, "a token id before its ="), _converted(float, bias, "a number after its =")


def _positive(parse: Callable[[str], float]) -> Callable[[str], float]:
    def checked(value: str) -> float:
        number = parse(value)
        if not 0 < number < math.inf:
            raise ValueError("must be more than 0")
        return number

    return checked


def _converted(kind: type, value: str, noun: str) -> Any:
    try:
        return kind(value)
    except ValueError:
        raise ValueError(f"must be {noun}, not {value!r}") from None


def _quantity(value: str, units: dict[str, int], noun: str, examples: str) -> float:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z]*)", value.strip().lower(), re.ASCII)
    if not found or found[2] not in units:
        raise ValueError(f"must be {noun}: {value!r} is not like {examples}")
    return float(found[1]) * units[found[2]]


SWITCH = ValueType("", bool)
INTEGER = integer()
COUNT = integer(1)
NUMBER = ValueType("NUMBER", _parse_number)
RATE = ValueType("RATE", _positive(_parse_number))
SIZE = ValueType("SIZE", parse_size)
DURATION = ValueType("TIME", _positive(parse_duration))
DURATION_OR_ZERO = ValueType("TIME", parse_duration)
FILE = ValueType("FILE", lambda value: Path(os.path.expanduser(value)))
NAMED_STATES = ValueType("NAME=FILE", parse_named_state, tuple, _named_states)
TOKEN_BIASES = ValueType("ID=BIAS", _parse_token_bias, dict)

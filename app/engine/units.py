"""Sizes and durations as people write them. A text that is neither raises ValueError."""

import re

_BYTES = {"": 1, "b": 1} | {
    unit: base**power
    for power, letter in enumerate("kmgt", start=1)
    for unit, base in ((letter, 1024), (f"{letter}ib", 1024), (f"{letter}b", 1000))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def in_bytes(text: str) -> int:
    return int(_quantity(text, _BYTES, "512MiB or 4GB"))


def in_seconds(text: str) -> float:
    return _quantity(text, _SECONDS, "90s, 30m, 12h or 7d")


def _quantity(text: str, units: dict[str, int], examples: str) -> float:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z]*)", text.strip().lower(), re.ASCII)
    if not found or found[2] not in units:
        raise ValueError(f"{text!r} is not like {examples}")
    return float(found[1]) * units[found[2]]

"""Preparing message text for the template: prose is tidied, code is kept, and no text can begin a turn."""

import re
from collections.abc import Callable, Iterator

# A fence of backticks may follow other text on its line, as people type it.
_OPENING_FENCE = re.compile(r"^(?:(?:[^`\n]++|``?+(?!`))*+(`{3,}+)[^`\n]*+|[ \t]*+(~{3,}+).*+)\n", re.MULTILINE)
_CLOSING_FENCE = re.compile(r"^[ \t]*+(`{3,}+|~{3,}+)(?=[ \t]*+\r?$)", re.MULTILINE)
_BLANK_LINES = re.compile(r"\n{2,}")
_BEFORE_LABEL = re.compile(r"(?<=[\r\n])(?=(?:System|User|Assistant):)")


def clean_prose(text: str) -> str:
    """System or user text as the models saw it in training: stripped, and without blank lines outside fenced code."""
    return _outside_code(text, lambda prose: _BLANK_LINES.sub("\n", _unix_newlines(prose)), strip_end=True)


def clean_answer(text: str, finished: bool = True) -> str:
    """Assistant text, which keeps its blank lines. Unless it is `finished`, it keeps the white space at its end too."""
    return _outside_code(text, _unix_newlines, strip_end=finished)


def without_turn_breaks(text: str) -> str:
    """Remove each blank line that comes before a role label, since the model would read a new turn there."""
    *parts, last = _BEFORE_LABEL.split(text)
    kept = []
    for part in parts:
        body = part.rstrip()
        line_end = part[len(body) :].splitlines(keepends=True)[0]
        kept.append(body + line_end)
    return "".join([*kept, last])


def _outside_code(text: str, change: Callable[[str], str], strip_end: bool) -> str:
    parts = list(_split_at_fences(text.lstrip()))
    parts[::2] = map(change, parts[::2])
    if strip_end:
        parts[-1] = parts[-1].rstrip()
    return "".join(parts)


def _split_at_fences(text: str) -> Iterator[str]:
    """Prose and fenced code in turn, beginning and ending with prose. A fence that is never closed runs to the end."""
    position = 0
    while opening := _OPENING_FENCE.search(text, position):
        fence = opening[1] or opening[2]
        closings = (found for found in _CLOSING_FENCE.finditer(text, opening.end()) if found[1].startswith(fence))
        closing = next(closings, None)
        end = closing.end() if closing else len(text)
        yield text[position : opening.start()]
        yield text[opening.start() : end]
        position = end
    yield text[position:]


def _unix_newlines(text: str) -> str:
    return text.replace("\r\n", "\n")

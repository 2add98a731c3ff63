"""Finding markers in text that is still arriving.

Each function returns how much of the text is certain to be ordinary, and what follows it there, if that is known. The
caller keeps the rest and asks again with more. With `last`, no more will come.
"""

import json
import re
from collections.abc import Sequence

from rwkv7.chat.tools import CALL_OPENINGS, FENCED, TAGGED, CallForm

_MAY_OPEN_A_CALL = re.compile("[<`]")
_LONGEST_OPENING = 256  # a fence, a name and the white space between their parts
_LONGEST_NAME = 128  # a longer one is known by its beginning


def find_marker(text: str, markers: Sequence[str], last: bool) -> tuple[int, str | None]:
    """Find the earliest of `markers`."""
    markers = [marker for marker in markers if marker[0] in text]
    found = [(text.find(marker), marker) for marker in markers if marker in text]
    if found:
        return min(found)
    if markers and not last:
        for at in range(max(len(text) - max(map(len, markers)), 0), len(text)):
            if any(marker.startswith(text[at:]) for marker in markers):
                return at, None
    return len(text), None


def find_call(text: str, names: Sequence[str], last: bool) -> tuple[int, CallForm | None]:
    """Find the opening of a tool call in free text, with the white space before it.

    A fenced block is a call only if it begins with one of `names`; any other is code in an answer.
    """
    for candidate in _MAY_OPEN_A_CALL.finditer(text):
        rest = text[candidate.start() : candidate.start() + _LONGEST_OPENING]
        if rest.startswith(FENCED.opening):
            form, openings, seen = FENCED, list(map(_fenced_opening, names)), "".join(rest.split())
        elif FENCED.opening.startswith(rest):
            form, openings, seen = FENCED, [FENCED.opening], rest
        else:
            form, openings, seen = TAGGED, [f"{TAGGED.opening}>"], rest
        before = len(text[: candidate.start()].rstrip())
        if any(map(seen.startswith, openings)):
            return before, form
        if not last and len(rest) < _LONGEST_OPENING and any(opening.startswith(seen) for opening in openings):
            return before, None
    return len(text if last else text.rstrip()), None


def find_leading_call(text: str, last: bool) -> tuple[int, CallForm | None]:
    """Find the opening of a tool call at the very start, where a grammar allows one in place of formatted text."""
    for opening, form in CALL_OPENINGS.items():
        if text.startswith(opening):
            return 0, form
        if opening.startswith(text) and not last:
            return 0, None
    return len(text), None


def _fenced_opening(name: str) -> str:
    """How a fenced call of this tool begins, without white space."""
    quoted = "".join(json.dumps(name, ensure_ascii=False).split())
    return f'{FENCED.opening}{{"name":{quoted[:_LONGEST_NAME]}'

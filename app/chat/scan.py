"""Finding markers in text that is still arriving.

Each function returns how much of the text is certain to be ordinary, and what follows it there, if that is known. The
caller keeps the rest and asks again with more. With `last`, no more will come.
"""

import re
from collections.abc import Sequence

from rwkv7.chat.tools import FENCED, TAGGED, CallForm

_MAY_OPEN_A_CALL = re.compile("[<`]")
_LONGEST_OPENING = 256  # a fence, a name and the white space between their parts


def find_marker(text: str, markers: Sequence[str], last: bool) -> tuple[int, str | None]:
    """The earliest of `markers`."""
    markers = [marker for marker in markers if marker[0] in text]
    if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
        return min(found)
    if markers and not last:
        for at in range(max(len(text) - max(map(len, markers)), 0), len(text)):
            if any(marker.startswith(text[at:]) for marker in markers):
                return at, None
    return len(text), None


def find_call(text: str, names: Sequence[str], last: bool) -> tuple[int, CallForm | None]:
    """The opening of a tool call, with the white space before it.

    A fenced block is a call only if it begins with one of `names`; any other is code in an answer.
    """
    for candidate in _MAY_OPEN_A_CALL.finditer(text):
        rest = text[candidate.start() : candidate.start() + _LONGEST_OPENING]
        if rest[0] == "<":
            form, openings, seen = TAGGED, [f"{TAGGED.opening}>"], rest
        else:
            form, openings = FENCED, [f'{FENCED.opening}{{"name":"{name}"' for name in names]
            seen = "".join(rest.split()) if FENCED.opening.startswith(rest[: len(FENCED.opening)]) else rest
        before = len(text[: candidate.start()].rstrip())
        if any(map(seen.startswith, openings)):
            return before, form
        if not last and len(rest) < _LONGEST_OPENING and any(opening.startswith(seen) for opening in openings):
            return before, None
    return len(text if last else text.rstrip()), None

"""Finding sessions by the words in them. There is no index, which would be one more copy of the text to erase."""

import time
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence

from rwkv7.errors import RequestError
from rwkv7.sessions.manager import PAGE, SessionManager, check_limit
from rwkv7.sessions.records import Json, Key, SessionLog

MAX_QUERY = 200  # characters
_SECONDS = 1.0  # after which a search returns what it has, and where to go on
_BEFORE, _AFTER = 20, 80  # characters around a word, in an excerpt


def search(
    sessions: SessionManager, owner: str, query: str, after: Key | None = None, limit: int = PAGE, order: str = "id"
) -> tuple[list[Json], Key | None, bool]:
    """Describe the sessions that hold every word of `query`, each with an `excerpt`.

    Also returns the last session that it looked at, and whether any is left.
    """
    check_limit(limit)
    if len(query) > MAX_QUERY:
        raise RequestError(f"q must have at most {MAX_QUERY} characters", "q")
    words = _composed(query).casefold().split()
    deadline = time.monotonic() + _SECONDS
    found: list[Json] = []
    page, has_more = sessions.page(owner, after, max(limit, PAGE), order)
    for session in page:
        log = sessions.salvage(session.key)
        excerpt = _excerpt(log, words) if log else None
        if excerpt is not None:
            found.append(session.describe() | {"excerpt": excerpt})
        if session is not page[-1] and (len(found) == limit or time.monotonic() > deadline):
            return found, session.key, True
    return found, page[-1].key if page else None, has_more


def _excerpt(log: SessionLog, words: Sequence[str]) -> str | None:
    """Return the text around the first word, or None unless the title and the transcript hold all of them."""
    messages = (str(message["content"]) for turn in log.turns for message in turn.messages)
    raw_text = "".join(turn.text for turn in log.turns)
    text = _composed("\n".join([*messages, raw_text]))
    folded, title = text.casefold(), _composed(log.session.name).casefold()
    if not all(word in folded or word in title for word in words):
        return None
    position = next((folded.find(word) for word in words if word in folded), 0)
    if len(folded) != len(text):  # ß folds to two letters
        position = _unfolded_position(text, position)
    return " ".join(text[max(position - _BEFORE, 0) : position + _AFTER].split())


def _unfolded_position(text: str, folded_position: int) -> int:
    return bisect_left(range(len(text)), folded_position, key=lambda end: len(text[:end].casefold()))


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)

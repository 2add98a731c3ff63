"""Sessions in the Python API."""

import builtins
from collections.abc import Mapping, Sequence
from typing import Any

from rwkv7.errors import RequestError
from rwkv7.service.request import append_request
from rwkv7.service.service import Service
from rwkv7.sessions.manager import PAGE
from rwkv7.sessions.records import LOCAL, make_key
from rwkv7.sessions.search import search


class Sessions:
    """`LLM.sessions`. A session is described by a dictionary, the same as over HTTP.

    An unknown id, or one that should be new and is not, raises `RequestError`.
    """

    def __init__(self, service: Service, keep_alive: object) -> None:
        self._service = service
        self._sessions = service.sessions
        self._keep_alive = keep_alive

    def list(self, *, limit: int = PAGE, after: str | None = None, order: str = "id") -> builtins.list[dict[str, Any]]:
        """Up to `limit` sessions, starting after the id `after`. `order` is "id" or "recent"."""
        start = None if after is None else make_key(LOCAL, after, "after")
        sessions, _ = self._sessions.page(LOCAL, start, limit, order)
        return [session.describe() for session in sessions]

    def search(
        self, query: str, *, limit: int = PAGE, after: str | None = None, order: str = "id"
    ) -> builtins.list[dict[str, Any]]:
        """Like `list`, for the sessions whose title or transcript holds every word. Each has an `excerpt`."""
        if not (isinstance(query, str) and query.strip()):
            raise RequestError("query must be a string of one or more words", "query")
        start = None if after is None else make_key(LOCAL, after, "after")
        found, start, has_more = search(self._sessions, LOCAL, query, start, limit, order)
        while has_more and len(found) < limit:
            page, start, has_more = search(self._sessions, LOCAL, query, start, limit - len(found), order)
            found += page
        return found

    def get(self, session_id: str) -> dict[str, Any]:
        """A session with its `messages` or `text`."""
        return self._sessions.read(make_key(LOCAL, session_id)).describe()

    def append(
        self,
        session_id: str,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        text: str | None = None,
        state: str | None = None,
    ) -> dict[str, Any]:
        """Read messages or raw text as a turn without a reply, creating the session if need be."""
        key = make_key(LOCAL, session_id)
        self._service.prepare(append_request(messages, text, session_id=session_id, state=state)).wait()
        return self._sessions.load(key).describe()

    def update(
        self, session_id: str, *, title: str | None = None, system: str | None = None, state: str | None = None
    ) -> dict[str, Any]:
        """Change a session's title, system text or starting state. None keeps one, and "" removes it."""
        for name, value in {"title": title, "system": system, "state": state}.items():
            if not isinstance(value, str | None):
                raise RequestError(f"{name} must be a string", name)
        self._service.check_state(LOCAL, state)
        return self._sessions.update(make_key(LOCAL, session_id), title, system, state).describe()

    def fork(self, session_id: str, new_id: str, *, turn: int | None = None) -> dict[str, Any]:
        """Copy a session, or its first `turn` turns."""
        return self._sessions.fork(make_key(LOCAL, session_id), make_key(LOCAL, new_id, "new_id"), turn).describe()

    def rewind(self, session_id: str, turn: int) -> dict[str, Any]:
        """Drop all but the first `turn` turns."""
        return self._sessions.rewind(make_key(LOCAL, session_id), turn).describe()

    def select(self, session_id: str, turn: int, alternative: int) -> dict[str, Any]:
        """Go on with another of a turn's alternatives, which `keep_alternatives` makes. Both numbers count from 0."""
        return self._sessions.select(make_key(LOCAL, session_id), turn, alternative).describe()

    def export(self, session_id: str) -> bytes:
        """The contents of a safetensors file with the session's log and state."""
        return self._sessions.export(make_key(LOCAL, session_id))

    def import_(self, session_id: str, data: bytes) -> dict[str, Any]:
        """Make a new session from an export, which other weights may have made."""
        if not isinstance(data, bytes):
            raise RequestError(f"data must be the bytes of an export, not {type(data).__name__}", "data")
        return self._sessions.restore(make_key(LOCAL, session_id), data).describe()

    def delete(self, session_id: str) -> None:
        """Erase a session's log and states. If another program is reading the log, its text goes once that ends."""
        self._sessions.delete(make_key(LOCAL, session_id))

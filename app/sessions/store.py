"""The log of a session's turns. The log is the truth; the engine's recurrent states are only a cache of it."""

import re
import threading
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from rwkv7.chat.messages import Message
from rwkv7.engine.errors import RequestError

Kind = Literal["chat", "raw"]

_ID = re.compile(r"(?!\.)[A-Za-z0-9._:-]{1,128}")


class SessionConflict(RequestError):
    """Another request is writing the session, or has just done so."""

    def __init__(self, session_id: str) -> None:
        super().__init__(f"session {session_id!r} is in use by another request; retry when that ends", "session_id")


@dataclass(frozen=True)
class Turn:
    """One request with its reply: `messages` in a chat session, `text` in a raw one."""

    token_ids: tuple[int, ...]
    messages: tuple[Message, ...] = ()
    text: str = ""


@dataclass(frozen=True)
class Session:
    kind: Kind
    start_ids: tuple[int, ...]  # the leading token 0, or nothing
    system: str = ""
    system_ids: tuple[int, ...] = ()
    turns: tuple[Turn, ...] = ()
    checkpoint: int = 0  # how many tokens come before the last reply
    version: int = 0  # the number of commits so far

    def token_ids(self) -> list[int]:
        return list(chain(self.start_ids, self.system_ids, *(turn.token_ids for turn in self.turns)))


class MemoryStore:
    """Sessions that last as long as the process."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._writers: dict[str, object] = {}
        self._lock = threading.Lock()

    def load(self, session_id: str) -> Session | None:
        return self._sessions.get(session_id)

    def commit(self, session_id: str, session: Session) -> None:
        """Store `session` if its version is the next one, and raise `SessionConflict` if not."""
        with self._lock:
            if session.version != self._version(session_id) + 1:
                raise SessionConflict(session_id)
            self._sessions[session_id] = session

    def claim(self, session_id: str, version: int, writer: object) -> None:
        """Announce a commit on top of `version`, so that a second writer is refused before it generates anything."""
        if self._writers.setdefault(session_id, writer) is not writer or self._version(session_id) != version:
            self.release(session_id, writer)
            raise SessionConflict(session_id)

    def release(self, session_id: str, writer: object) -> None:
        # No lock: the garbage collector calls this for an abandoned stream, at any point of any thread.
        if self._writers.get(session_id) is writer:
            del self._writers[session_id]

    def _version(self, session_id: str) -> int:
        session = self._sessions.get(session_id)
        return session.version if session else 0


def check_session_id(session_id: object) -> None:
    if not isinstance(session_id, str) or not _ID.fullmatch(session_id):
        raise RequestError(
            "session_id must be 1 to 128 letters, digits and ._:- and must not start with a dot", "session_id"
        )

"""How a request about a session can fail."""

from rwkv7.errors import EngineError, RequestError
from rwkv7.sessions.records import SessionLog


class UnknownSession(RequestError):
    code = "session_not_found"

    def __init__(self, session_id: str) -> None:
        super().__init__(f"there is no session {session_id!r}", "session_id")


class SessionExists(RequestError):
    code = "session_exists"

    def __init__(self, session_id: str) -> None:
        super().__init__(f"session {session_id!r} already exists: choose another id, or delete it first", "id")


class SessionConflict(RequestError):
    """Another request is writing the session, or has just changed or deleted it."""

    code = "session_conflict"

    def __init__(self, session_id: str, *, deleted: bool = False) -> None:
        cause = "was deleted during this request" if deleted else "is in use by another request; retry when that ends"
        super().__init__(f"session {session_id!r} {cause}", "session_id")


class TooManySessions(RequestError):
    """An owner has as many sessions, or chains of stored responses, as one may have."""

    code = "too_many_sessions"


class UnknownState(RequestError):
    """A request, or the session that it continues, names a starting state that is not loaded."""

    code = "state_not_found"


class StoreError(EngineError):
    """The turn log cannot be read or written. What it held before is unchanged."""

    code = "storage_error"


class DamagedRecord(StoreError):
    """A session or one of its turns is stored, but cannot be decoded. `log` has stand-ins for the damaged parts."""

    code = "record_damaged"

    def __init__(self, log: SessionLog, name: str | None = None) -> None:
        name = name or f"Session {log.session.key.id!r}"
        super().__init__(f"{name} has a damaged record in the log, and cannot be read. It can still be deleted.")
        self.log = log


class StoreDown(StoreError):
    """A store on another machine does not answer. The message says so if the change may have been made even so."""


class StoreFull(StoreError):
    """There is no room for what was to be written."""

    code = "storage_full"

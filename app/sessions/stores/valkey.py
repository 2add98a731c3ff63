"""Turn logs in Valkey, for the replicas of many machines."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from rwkv7.sessions.encoding import SessionRow, decode_log, decode_receipt, decode_session, encode
from rwkv7.sessions.errors import StoreDown, StoreError
from rwkv7.sessions.records import DamagedSession, Key, Receipt, Session, SessionLog, Turn
from rwkv7.sessions.stores import valkey_scripts as scripts
from rwkv7.sessions.stores.base import Commit, CommitResult
from rwkv7.sessions.stores.valkey_connection import ValkeyPool

_CONNECTIONS = 32  # over which a batch's commits are sent at once, so that they share Valkey's sync
_SETTINGS_SECONDS = 1  # between two looks at Valkey's settings
_UNKNOWN = (
    "The session store stopped answering, and this change may or may not have been recorded. Read the session, or "
    "repeat the request with the same Idempotency-Key."
)


class ValkeyStore:
    """A `Store` on one primary server. It connects when it is used, and again after any failure."""

    failure = None  # all replicas share an outage of Valkey, so it is no reason to take one out of service

    def __init__(self, url: str, *, allow_lossy: bool = False) -> None:
        self._connection = ValkeyPool(url)
        self._allow_lossy = allow_lossy
        self._senders = ThreadPoolExecutor(_CONNECTIONS, "rwkv7-valkey")

    def check(self) -> None:
        self.load(Key("", ""))
        if not self._allow_lossy:
            self._connection.require_durable(max_age=0)

    def load(self, key: Key) -> Session | None:
        found = self._connection.run(scripts.READ, *key, 0, 0)
        return decode_log(_row(*found[0]), {}, 0, 0).session if found else None

    def read(self, key: Key, start: int = 0, stop: int | None = None) -> SessionLog | None:
        stop = 2**53 if stop is None else stop
        found = self._connection.run(scripts.READ, *key, start, stop)
        if not found:
            return None
        return decode_log(_row(*found[0]), dict(enumerate(map(_record, found[1:]), start)), start, stop)

    def receipt(self, session: Session, idempotency_key: str) -> Receipt | None:
        turn = self._connection.run(scripts.KEYED_TURN, *session.key, session.group, idempotency_key)
        return decode_receipt(session, _record(turn)) if turn else None

    def has_at_least(self, owner: str, count: int) -> bool:
        return bool(self._connection.run(scripts.COUNT, owner, "") >= count)

    def page(self, owner: str, after: str, limit: int) -> list[Session]:
        return self._sessions(scripts.PAGE, owner, after, limit)

    def recent(self, owner: str, after: Session | None, limit: int) -> list[Session]:
        bound = (after.updated, after.key.id) if after else (math.inf, "")
        sessions = self._sessions(scripts.RECENT, owner, "", limit, bound[0])
        return [session for session in sessions if (session.updated, session.key.id) < bound][:limit]

    def idle(self, since: float, limit: int) -> list[Session]:
        return self._sessions(scripts.IDLE, "", "", limit, since)

    def commit(self, commits: Sequence[Commit]) -> list[CommitResult]:
        sent = [self._senders.submit(self._commit, *commit) for commit in commits]
        return [_result(future) for future in sent]

    def drop_receipt(self, session: Session) -> None:
        self._connection.run(
            scripts.AMEND, *session.key, _at(session), encode(dataclasses.replace(session, receipt=None))
        )

    def delete(self, session: Session) -> bool:
        # A damaged session has no version, and perhaps no group.
        expected = session.group if isinstance(session, DamagedSession) else f"{_at(session)} "
        try:
            return bool(self._connection.run(scripts.DELETE, *session.key, expected) == scripts.WRITTEN)
        except StoreDown:
            raise StoreDown("The session store stopped answering, so the session may still exist.") from None

    def scrub(self) -> bool:
        """Valkey's files keep deleted text until it rewrites them, which is too much work to ask for each time."""
        return True

    def close(self) -> None:
        self._senders.shutdown(wait=False)
        self._connection.close()

    def _commit(self, session: Session, turns: Sequence[Turn], shortens: bool) -> bool:
        if not self._allow_lossy:  # it may have been down at start-up, or have been given other settings since
            self._connection.require_durable(max_age=_SETTINGS_SECONDS)
        before = f"{session.group} {session.version - 1}" if session.version > 1 else ""
        record, first, added = encode(session), session.turns - len(turns), list(map(_encode, turns))
        # A hung server runs what it was sent once it wakes. By then the client has heard that the turn failed, and may
        # send it again. So a commit lapses before we stop waiting for it.
        deadline = self._connection.time() + self._connection.timeout
        arguments: list[str | float] = [*session.key, deadline, before, _at(session), record, session.updated, first]
        arguments += [int(shortens), *added]
        try:
            outcome = self._connection.run(scripts.COMMIT, *arguments, insist=True)
        except StoreDown:
            outcome = self._settle(arguments)
        if outcome == scripts.LATE:
            raise StoreDown("The session store was too slow, so nothing was recorded. Try again shortly.")
        return bool(outcome == scripts.WRITTEN)

    def _settle(self, arguments: Sequence[str | float]) -> int:
        """Find out what became of a commit whose answer was lost, by sending it again. It applies at most once."""
        with contextlib.suppress(StoreError):
            outcome: int = self._connection.run(scripts.COMMIT, *arguments, insist=True)
            if outcome != scripts.CHANGED:  # which another writer could have done before this commit, or after it
                return scripts.WRITTEN if outcome == scripts.WRITTEN_BEFORE else outcome
        raise StoreDown(_UNKNOWN) from None

    def _sessions(self, script: str, *arguments: str | float) -> list[Session]:
        return [decode_session(_row(*row)) for row in self._connection.run(script, *arguments)]


def _result(future: Future[bool]) -> CommitResult:
    try:
        return future.result()
    except StoreError as error:
        return error


def _at(session: Session) -> str:
    return f"{session.group} {session.version}"


def _encode(turn: Turn) -> str:
    return f"{(turn.receipt and turn.receipt.key) or ''} {encode(turn)}"


def _record(turn: str) -> str:
    return turn.partition(" ")[2]


def _row(name: str, at: str, updated: str, record: str) -> SessionRow:
    owner, _, session_id = name.rpartition("/")
    group, _, version = at.partition(" ")
    return SessionRow(owner, session_id, group, version, float(updated), record)

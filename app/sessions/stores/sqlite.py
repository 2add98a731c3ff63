"""Turn logs in SQLite, for the processes of one machine."""

import dataclasses
import json
import math
import sqlite3
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from rwkv7 import thread_offload
from rwkv7.sessions.encoding import SessionRow, decode_log, decode_receipt, decode_session, encode
from rwkv7.sessions.records import DamagedSession, Key, Receipt, Session, SessionLog
from rwkv7.sessions.stores.base import Commit
from rwkv7.sessions.stores.sqlite_database import PADDING, Database

FORMAT = 1

# `record` is JSON and holds everything. The other columns repeat the parts of it that are searched for.
_SCHEMA = (
    f"""CREATE TABLE sessions (
        owner TEXT NOT NULL, id TEXT NOT NULL, grp TEXT NOT NULL, version INTEGER NOT NULL, updated REAL NOT NULL,
        {PADDING}, record TEXT NOT NULL, PRIMARY KEY (owner, id))""",
    f"""CREATE TABLE turns (
        grp TEXT NOT NULL, number INTEGER NOT NULL, idempotency_key TEXT,
        {PADDING}, record TEXT NOT NULL, PRIMARY KEY (grp, number))""",
    "CREATE INDEX sessions_by_age ON sessions (updated)",
    "CREATE INDEX sessions_by_owner_and_age ON sessions (owner, updated, id)",
    "CREATE INDEX turns_by_key ON turns (grp, idempotency_key) WHERE idempotency_key IS NOT NULL",
)
_AT_VERSION = "owner = ? AND id = ? AND grp = ? AND version = ?"
_VERSIONS = """
    SELECT json_group_array(json_array(owner, id, grp, version))
    FROM (VALUES {}) CROSS JOIN sessions ON owner = column1 AND id = column2"""
_PUT_SESSIONS = """
    INSERT INTO sessions (owner, id, grp, version, updated, record) VALUES {} ON CONFLICT (owner, id)
    DO UPDATE SET version = excluded.version, updated = excluded.updated, record = excluded.record"""
_ADD_TURNS = "INSERT INTO turns (grp, number, idempotency_key, record) VALUES {}"
_ROWS_AT_ONCE = 128  # within the 999 parameters that older versions of SQLite allow
_ROW = "owner, id, CAST(grp AS TEXT), version, CAST(updated AS REAL), CAST(record AS TEXT)"
_READ = f"""
    SELECT NULL, {_ROW} FROM sessions WHERE owner = ?1 AND id = ?2
    UNION ALL
    SELECT number, NULL, NULL, NULL, NULL, NULL, CAST(turns.record AS TEXT) FROM sessions JOIN turns USING (grp)
    WHERE owner = ?1 AND id = ?2 AND number >= ?3 AND number < ?4"""
_SCRUB_SECONDS = 0.5  # for a delete to wait for readers
# To count takes a pass over the owner's ids. So first see whether the rows of all owners could be that many.
_NTH_SESSION = """
    SELECT CASE WHEN (SELECT max(rowid) FROM sessions) - (SELECT min(rowid) FROM sessions) >= ?2
    THEN (SELECT 1 FROM sessions WHERE owner = ?1 LIMIT 1 OFFSET ?2) END"""


class SQLiteStore:
    """A `Store` in a file, or without a path in memory."""

    def __init__(self, path: Path | None = None, make_room: Callable[[], bool] = lambda: False) -> None:
        self._database = Database(path, _SCHEMA, FORMAT, make_room)

    @property
    def failure(self) -> str | None:
        return self._database.failure

    def check(self) -> None:
        self._database.check()

    def load(self, key: Key) -> Session | None:
        rows = self._rows("owner = ? AND id = ?", *key)
        return decode_log(rows[0], {}, 0, 0).session if rows else None

    def read(self, key: Key, start: int = 0, stop: int | None = None) -> SessionLog | None:
        thread_offload.leave_event_loop()
        stop = 2**62 if stop is None else stop
        rows = {number: SessionRow(*columns) for number, *columns in self._database.query(_READ, *key, start, stop)}
        session = rows.pop(None, None)
        if not session:
            return None
        return decode_log(session, {number: row.record for number, row in rows.items()}, start, stop)

    def receipt(self, session: Session, idempotency_key: str) -> Receipt | None:
        thread_offload.leave_event_loop()
        statement = "SELECT record FROM turns INDEXED BY turns_by_key WHERE grp = ? AND idempotency_key = ?"
        rows = self._database.query(statement, session.group, idempotency_key)
        return decode_receipt(session, rows[0][0]) if rows else None

    def has_at_least(self, owner: str, count: int) -> bool:
        return self._database.query(_NTH_SESSION, owner, min(count - 1, 2**62)) == [(1,)]

    def page(self, owner: str, after: str, limit: int) -> list[Session]:
        return self._sessions("owner = ? AND id > ? ORDER BY id LIMIT ?", owner, after, limit)

    def recent(self, owner: str, after: Session | None, limit: int) -> list[Session]:
        bound = (after.updated, after.key.id) if after else (math.inf, "")
        condition = "owner = ? AND (updated, id) < (?, ?) ORDER BY updated DESC, id DESC LIMIT ?"
        return self._sessions(condition, owner, *bound, limit)

    def idle(self, since: float, limit: int) -> list[Session]:
        return self._sessions("updated < ? ORDER BY updated LIMIT ?", since, limit)

    def commit(self, commits: Sequence[Commit]) -> list[bool]:
        written = self._database.write(lambda db: _commit(db, commits))
        if any(commit.shortens for commit in commits):
            self._database.scrub()
        return written

    def drop_receipt(self, session: Session) -> None:
        statement = f"UPDATE sessions SET record = ? WHERE {_AT_VERSION}"
        values = (encode(dataclasses.replace(session, receipt=None)), *session.key, session.group, session.version)
        self._database.write(lambda db: db.execute(statement, values))

    def delete(self, session: Session) -> bool:
        deleted = self._database.write(lambda db: _delete(db, session))
        self._database.scrub_later()  # in case the caller does not get as far as `scrub`
        return deleted

    def scrub(self) -> bool:
        return self._database.scrub(_SCRUB_SECONDS)

    def close(self) -> None:
        self._database.close()

    def _sessions(self, condition: str, *values: object) -> list[Session]:
        return [decode_session(row) for row in self._rows(condition, *values)]

    def _rows(self, condition: str, *values: object) -> list[SessionRow]:
        return [
            SessionRow(*row) for row in self._database.query(f"SELECT {_ROW} FROM sessions WHERE {condition}", *values)
        ]


def _commit(db: sqlite3.Connection, commits: Sequence[Commit]) -> list[bool]:
    """Write all in three statements. Each gives up the interpreter lock, which a busy server is slow to hand back."""
    stored = {
        (owner, name): (group, version)
        for (found,) in _for_rows(db, _VERSIONS, [commit.session.key for commit in commits])
        for owner, name, group, version in json.loads(found)
    }
    written = []
    session_rows: list[Sequence[object]] = []
    turn_rows: list[Sequence[object]] = []
    for session, turns, shortens in commits:
        key, group, version = session.key, session.group, session.version
        expected = (group, version - 1) if version > 1 else None
        written.append(stored.get(key) == expected)
        if not written[-1]:
            continue
        stored[key] = group, version
        session_rows.append((*key, group, version, session.updated, encode(session)))
        first = session.turns - len(turns)
        for number, turn in enumerate(turns, first):
            turn_rows.append((group, number, turn.receipt and turn.receipt.key, encode(turn)))
        if shortens:
            db.execute("DELETE FROM turns WHERE grp = ? AND number >= ?", (group, first))
    _for_rows(db, _PUT_SESSIONS, session_rows)
    _for_rows(db, _ADD_TURNS, turn_rows)
    return written


def _delete(db: sqlite3.Connection, session: Session) -> bool:
    condition, values = _AT_VERSION, [*session.key, session.group, session.version]
    if isinstance(session, DamagedSession):  # it has no version, and perhaps no group
        condition, values = "owner = ? AND id = ? AND ? IN ('', CAST(grp AS TEXT))", values[:3]
    db.execute(f"DELETE FROM turns WHERE grp = (SELECT grp FROM sessions WHERE {condition})", values)
    return bool(db.execute(f"DELETE FROM sessions WHERE {condition}", values).rowcount)


def _for_rows(db: sqlite3.Connection, statement: str, rows: Sequence[Sequence[object]]) -> list[Any]:
    """Run a statement with these rows as its `VALUES {}`."""
    found = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        found += db.execute(statement.format(marks), [*chain(*some)]).fetchall()
    return found

"""Turn logs in SQLite, for the processes of one machine."""

import dataclasses
import math
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from rwkv7.sessions.database import PADDING, Database
from rwkv7.sessions.log import Key, Log, Receipt, Session, Turn
from rwkv7.sessions.records import decode_session, decode_turn, encode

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
_ADD_SESSION = "INSERT OR IGNORE INTO sessions (owner, id, grp, version, updated, record) VALUES (?, ?, ?, ?, ?, ?)"
_ADD_TURN = "INSERT INTO turns (grp, number, idempotency_key, record) VALUES (?, ?, ?, ?)"
_READ = """
    SELECT -1, record FROM sessions WHERE owner = ?1 AND id = ?2
    UNION ALL
    SELECT number, turns.record FROM sessions JOIN turns USING (grp)
    WHERE owner = ?1 AND id = ?2 AND number >= ?3 AND number < ?4"""


class SQLiteStore:
    """A `Store` in a file, or without a path in memory."""

    def __init__(self, path: Path | None = None) -> None:
        self._database = Database(path, _SCHEMA, FORMAT)

    def load(self, key: Key) -> Session | None:
        return next(iter(self._sessions("owner = ? AND id = ?", *key)), None)

    def read(self, key: Key, start: int = 0, stop: int | None = None) -> Log | None:
        rows = sorted(self._database.query(_READ, *key, start, 2**62 if stop is None else stop))
        return Log(decode_session(rows[0][1]), [decode_turn(record) for _, record in rows[1:]]) if rows else None

    def receipt(self, session: Session, idempotency_key: str) -> Receipt | None:
        statement = "SELECT record FROM turns INDEXED BY turns_by_key WHERE grp = ? AND idempotency_key = ?"
        rows = self._database.query(statement, session.group, idempotency_key)
        return decode_turn(rows[0][0]).receipt if rows else None

    def page(self, owner: str, after: str, limit: int) -> list[Session]:
        return self._sessions("owner = ? AND id > ? ORDER BY id LIMIT ?", owner, after, limit)

    def recent(self, owner: str, after: Session | None, limit: int) -> list[Session]:
        bound = (after.updated, after.key.id) if after else (math.inf, "")
        condition = "owner = ? AND (updated, id) < (?, ?) ORDER BY updated DESC, id DESC LIMIT ?"
        return self._sessions(condition, owner, *bound, limit)

    def idle(self, since: float, limit: int) -> list[Session]:
        return self._sessions("updated < ? ORDER BY updated LIMIT ?", since, limit)

    def commit(self, session: Session, turns: Sequence[Turn] = (), *, shortens: bool = False) -> bool:
        key, group, kept = session.key, session.group, session.turns - len(turns)
        values = (session.version, session.updated, encode(session))
        rows = [(group, at, turn.receipt and turn.receipt.key, encode(turn)) for at, turn in enumerate(turns, kept)]

        def write(db: sqlite3.Connection) -> bool:
            if session.version == 1:
                cursor = db.execute(_ADD_SESSION, (*key, group, *values))
            else:
                statement = f"UPDATE sessions SET version = ?, updated = ?, record = ? WHERE {_AT_VERSION}"
                cursor = db.execute(statement, (*values, *key, group, session.version - 1))
            if not cursor.rowcount:
                return False
            if shortens:
                db.execute("DELETE FROM turns WHERE grp = ? AND number >= ?", (group, kept))
            db.executemany(_ADD_TURN, rows)
            return True

        return self._database.write(write)

    def drop_receipt(self, session: Session) -> None:
        statement = f"UPDATE sessions SET record = ? WHERE {_AT_VERSION}"
        values = (encode(dataclasses.replace(session, receipt=None)), *session.key, session.group, session.version)
        self._database.write(lambda db: bool(db.execute(statement, values).rowcount))

    def delete(self, session: Session) -> bool:
        def write(db: sqlite3.Connection) -> bool:
            statement = f"DELETE FROM sessions WHERE {_AT_VERSION}"
            if not db.execute(statement, (*session.key, session.group, session.version)).rowcount:
                return False
            db.execute("DELETE FROM turns WHERE grp = ?", (session.group,))
            return True

        return self._database.write(write)

    def scrub(self) -> None:
        self._database.scrub()

    def close(self) -> None:
        self._database.close()

    def _sessions(self, condition: str, *values: object) -> list[Session]:
        rows = self._database.query(f"SELECT record FROM sessions WHERE {condition}", *values)
        return [decode_session(record) for (record,) in rows]

"""Where uploaded tuned states are kept: beside the turn logs, since no log could rebuild one."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from rwkv7 import thread_offload
from rwkv7.options.sessions import SessionOptions
from rwkv7.sessions.records import Json, Key
from rwkv7.sessions.stores.sqlite_database import PADDING, Database
from rwkv7.states.file_store import is_url
from rwkv7.states.local import LocalFiles

FORMAT = 1

_FILE = "tuned-states.sqlite3"  # not the log's own, whose commits would wait for each upload
_SCHEMA = (
    f"""CREATE TABLE states (
        owner TEXT NOT NULL, name TEXT NOT NULL, sha256 TEXT NOT NULL, size INTEGER NOT NULL, created INTEGER NOT NULL,
        {PADDING}, file BLOB NOT NULL, PRIMARY KEY (owner, name))""",
)
_RECORD = "name, sha256, size, created"
_PUT = f"""
    INSERT OR REPLACE INTO states (owner, {_RECORD}, file) SELECT ?1, ?2, ?3, ?4, ?5, ?6
    WHERE (SELECT count(*) FROM states WHERE owner = ?1 AND name != ?2) < ?7
    OR EXISTS (SELECT 1 FROM states WHERE owner = ?1 AND name = ?2)"""


class TunedRecord(NamedTuple):
    name: str
    sha256: str  # of the file
    size: int
    created: int

    def describe(self) -> Json:
        return {"id": self.name, "object": "state", "bytes": self.size, "sha256": self.sha256, "created": self.created}


class TunedStore(Protocol):
    """Keeps each file as it was sent. Each call is atomic, also between processes, or raises `StoreError`."""

    def find(self, key: Key) -> TunedRecord | None: ...

    def records(self, owner: str) -> list[TunedRecord]:
        """Return the owner's, in the order of their names."""

    def read(self, key: Key) -> tuple[TunedRecord, bytes] | None: ...

    def put(self, owner: str, record: TunedRecord, file: bytes, limit: int) -> bool:
        """Add or replace a state. False if it is new, and the owner has `limit` already."""

    def delete(self, key: Key) -> bool:
        """False if there was none."""

    def close(self) -> None: ...


def open_tuned_store(options: SessionOptions) -> TunedStore:
    if options.session_store:
        from rwkv7.sessions.stores.tuned_valkey import ValkeyTunedStore  # needs the `replicas` extra

        return ValkeyTunedStore(options.session_store, allow_lossy=options.allow_lossy_store)
    path, cached = options.data_dir and options.data_dir / _FILE, options.state_folder
    if cached and not is_url(cached):
        return SQLiteTunedStore(path, make_room=LocalFiles(Path(cached), sys.maxsize).free_disk_space)
    return SQLiteTunedStore(path)


class SQLiteTunedStore:
    """A `TunedStore` in a file, or without a path in memory."""

    def __init__(self, path: Path | None, make_room: Callable[[], bool] = lambda: False) -> None:
        self._database = Database(path, _SCHEMA, FORMAT, make_room)

    def find(self, key: Key) -> TunedRecord | None:
        rows = self._database.query(f"SELECT {_RECORD} FROM states WHERE owner = ? AND name = ?", *key)
        return TunedRecord(*rows[0]) if rows else None

    def records(self, owner: str) -> list[TunedRecord]:
        rows = self._database.query(f"SELECT {_RECORD} FROM states WHERE owner = ? ORDER BY name", owner)
        return [TunedRecord(*row) for row in rows]

    def read(self, key: Key) -> tuple[TunedRecord, bytes] | None:
        thread_offload.leave_event_loop()
        statement = f"SELECT {_RECORD}, CAST(file AS BLOB) FROM states WHERE owner = ? AND name = ?"
        rows = self._database.query(statement, *key)
        return (TunedRecord(*rows[0][:-1]), rows[0][-1]) if rows else None

    def put(self, owner: str, record: TunedRecord, file: bytes, limit: int) -> bool:
        return self._change(_PUT, owner, *record, file, limit)

    def delete(self, key: Key) -> bool:
        return bool(self.find(key)) and self._change("DELETE FROM states WHERE owner = ? AND name = ?", *key)

    def close(self) -> None:
        self._database.close()

    def _change(self, statement: str, *values: object) -> bool:
        changed = self._database.write(lambda db: db.execute(statement, values).rowcount)
        self._database.scrub()
        return bool(changed)

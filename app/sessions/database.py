"""A SQLite file for many threads and processes: reads never wait, and writes that come together share one sync."""

import errno
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from rwkv7.sessions.errors import StoreError, StoreFull

# It takes all the items that have queued for it, and gives a result for each.
Write = Callable[[sqlite3.Connection, list[Any]], list[bool]]

# Of a new file. Larger pages waste space on padding. Smaller ones take more system calls, which a sandbox makes slow.
_PAGE_BYTES = 2048
_CHECKPOINT_BYTES = 2**22
# `secure_delete` zeroes a deleted row, but not the copies that it left behind whenever the tree was rebalanced. Only
# the start of a row is in the tree, less than a page: the rest is in overflow pages, which never move. So a table puts
# this column before its text. A file with smaller pages has its own padding in its schema.
PADDING = f"padding BLOB NOT NULL DEFAULT (zeroblob({_PAGE_BYTES}))"

_BUSY_SECONDS = 30  # to wait for another process


class Database:
    """The file is made by the first write. Without a path the database is in memory.

    `version` is kept as the file's `user_version`, and a file with a higher one is refused.
    """

    def __init__(self, path: Path | None, schema: Sequence[str], version: int) -> None:
        self._path = path
        self._schema = schema
        self._version = version
        self._lock = threading.Lock()  # for `_writer`
        self._writer: sqlite3.Connection | None = None
        self._readers: list[sqlite3.Connection] = []  # those not in use
        self._queue: deque[tuple[Write, object, Future[bool]]] = deque()
        self._synced = threading.Condition()
        self._leader: Future[bool] | None = None
        self._closed = False

    @property
    def is_open(self) -> bool:
        """From then on, a query of the file takes no lock."""
        return bool(self._path and self._writer)

    def query(self, statement: str, *values: object) -> list[Any]:
        """The rows of one statement, which sees one moment of the database."""
        with self._explained():
            if self._writer is None or self._path is None:
                with self._lock:
                    if self._path is None:
                        return self._open().execute(statement, values).fetchall()
                    try:
                        self._path.stat()  # not `exists`, which would hide that the data folder is a file
                    except FileNotFoundError:
                        return []
                    self._open()
            try:
                reader = self._readers.pop()
            except IndexError:
                reader = self._connect()
            try:
                return reader.execute(statement, values).fetchall()
            finally:
                self._readers.append(reader)

    def write(self, write: Write, item: object) -> bool:
        """Run `write` in a transaction, and return its result for `item` once that is on the disk."""
        return self.begin_write(write, item)()

    def begin_write(self, write: Write, item: object) -> Callable[[], bool]:
        """Queue a write, and return a function that does the rest. All that are queued by then go with it."""
        result: Future[bool] = Future()
        self._queue.append((write, item, result))
        return partial(self._finish_write, result)

    def scrub(self) -> None:
        """Empty the write-ahead log, which still holds pages as they were before a delete."""
        with self._explained(), self._lock:
            if self._open().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise StoreError("Deleted text is still in the write-ahead log, which another program is reading.")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._readers:
                self._readers.pop().close()
            if self._writer:
                self._writer.close()
                self._writer = None

    def _finish_write(self, result: Future[bool]) -> bool:
        try:
            # The leader writes for all who have queued behind the last sync. Had they waited for `_lock` instead,
            # each would hear of its result only after every later batch that got there first.
            with self._synced:
                self._synced.wait_for(lambda: result.done() or self._leader is None)
                if not result.done():
                    self._leader = result
            if self._leader is result:
                with self._lock:
                    self._write_queued()
        finally:
            result.cancel()  # after Ctrl-C, nobody else is to write it
            if self._leader is result:
                with self._synced:
                    self._leader = None
                    self._synced.notify_all()
        return result.result()

    def _write_queued(self) -> None:
        queued = [self._queue.popleft() for _ in range(len(self._queue))]
        batch = [(write, item, result) for write, item, result in queued if result.set_running_or_notify_cancel()]
        outcomes = []
        try:
            with self._explained(), _transaction(self._open()) as connection:
                for write, alike in groupby(batch, key=itemgetter(0)):
                    outcomes += write(connection, [item for _, item, _ in alike])
        except BaseException as error:
            for *_, result in batch:
                result.set_exception(error if isinstance(error, Exception) else StoreError("A write was interrupted."))
            raise
        for (*_, result), outcome in zip(batch, outcomes, strict=True):
            result.set_result(outcome)

    def _open(self) -> sqlite3.Connection:
        if self._closed:
            raise StoreError("The session log is closed.")
        if self._writer is None:
            if self._path:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    self._path.touch(0o600, exist_ok=False)
            connection = self._connect()
            try:
                self._prepare(connection)
            except BaseException:
                connection.close()
                raise
            self._writer = connection
        return self._writer

    def _connect(self) -> sqlite3.Connection:
        path = self._path or ":memory:"
        return sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)

    def _prepare(self, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA synchronous = FULL")  # a commit outlasts a power cut too
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("PRAGMA temp_store = MEMORY")  # or a statement's journal could leave text in another file
        if not self._has_schema(connection):
            self._create(connection)
        (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
        connection.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_BYTES // page_bytes}")

    def _create(self, connection: sqlite3.Connection) -> None:
        connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        _use_write_ahead_log(connection)
        with _transaction(connection):
            if not self._has_schema(connection):  # another process may have been quicker
                for statement in (*self._schema, f"PRAGMA user_version = {self._version}"):
                    connection.execute(statement)

    def _has_schema(self, connection: sqlite3.Connection) -> bool:
        (found,) = connection.execute("PRAGMA user_version").fetchone()
        if found > self._version:
            raise StoreError(
                f"The session log in the data folder has format {found}, and this release reads up to "
                f"{self._version}: upgrade rwkv7, or use another data folder."
            )
        return bool(found)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise storage_error(error) from error


def storage_error(error: sqlite3.Error | OSError) -> StoreError:
    """The message names no path, since a server's clients read it."""
    code = error.errno if isinstance(error, OSError) else getattr(error, "sqlite_errorcode", None)
    if code in ((errno.ENOSPC, errno.EDQUOT) if isinstance(error, OSError) else (sqlite3.SQLITE_FULL,)):
        return StoreFull("The disk of the data folder is full, so nothing was recorded. Earlier turns are safe.")
    cause = error.strerror if isinstance(error, OSError) else error
    return StoreError(f"The session log cannot be used ({cause}): check the data folder and the space on its disk.")


@contextmanager
def _transaction(connection: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    try:
        connection.execute("BEGIN IMMEDIATE")
        yield connection
        connection.commit()
    finally:
        connection.rollback()  # does nothing after a commit


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    # When two processes make this change at once, SQLite refuses one without waiting.
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)

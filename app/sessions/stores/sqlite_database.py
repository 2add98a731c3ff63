"""A SQLite file for many threads and processes: reads never wait, and a write is on the disk when it returns."""

import errno
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rwkv7 import thread_offload
from rwkv7.sessions.errors import StoreError, StoreFull
from rwkv7.sessions.stores import sqlite_files

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Of a new file. Larger pages waste space on padding. Smaller ones take more system calls, which a sandbox makes slow.
_PAGE_BYTES = 2048
_CHECKPOINT_BYTES = 2**22
# `secure_delete` zeroes a deleted row, but not the copies that it left behind whenever the tree was rebalanced. Only
# the start of a row is in the tree, less than a page: the rest is in overflow pages, which never move. So a table puts
# this column before its text. A file with smaller pages has its own padding in its schema.
PADDING = f"padding BLOB NOT NULL DEFAULT (zeroblob({_PAGE_BYTES}))"

_BUSY_SECONDS = 30  # to wait for another process
_MAINTENANCE_SECONDS = 0.5
_SCRUB_PAUSE = 0.02
_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)


class Database:
    """One connection that writes, and a pool that read. The first write makes the file; without a path there is none.

    `version` is kept as the file's `user_version`, and a file with a higher one is refused. After a failure,
    `make_room` may free space on the disk, and says whether it did.
    """

    def __init__(self, path: Path | None, schema: Sequence[str], version: int, make_room: Callable[[], bool]) -> None:
        self.failure: str | None = None  # why the file cannot be written
        self._path = path
        self._schema = schema
        self._version = version
        self._make_room = make_room
        self._lock = threading.Lock()  # for `_writer`
        self._writer: sqlite3.Connection | None = None
        self._readers: list[sqlite3.Connection] = []  # those not in use
        self._closed = threading.Event()
        self._identity: sqlite_files.Identity = None, None  # of the files that `_writer` has open
        self._needs_scrub = False
        self._data_version: int | None = None  # it changes when another process commits
        if path:
            threading.Thread(target=self._maintain, args=(path,), name="rwkv7-log", daemon=True).start()

    def query(self, statement: str, *values: object) -> list[Any]:
        """The rows of one statement, which sees one moment of the database."""
        with _as_store_errors():
            if not (self._writer and self._path and sqlite_files.inode(self._path) == self._identity[0]):
                thread_offload.leave_event_loop()
                with self._lock:
                    if self._path is None:
                        return self._open().execute(statement, values).fetchall()
                    if not self._open_existing(self._path):
                        return []
            readers = self._readers
            try:
                reader = readers.pop()
            except IndexError:
                reader = self._connect()
            try:
                return reader.execute(statement, values).fetchall()
            finally:
                if readers is self._readers:
                    readers.append(reader)
                else:  # the file has been closed meanwhile
                    reader.close()

    def write(self, change: Callable[[sqlite3.Connection], T]) -> T:
        """Run `change` in a transaction. It returns only if the commit is in the files that a restart would open."""

        def attempt() -> T:
            self._disconnect_if_replaced()
            with _transaction(self._open()) as connection:
                return change(connection)

        thread_offload.leave_event_loop()
        with self._lock, self._recording_failure():
            result = self._making_room(attempt)
            if self._disconnect_if_replaced():
                raise StoreError("The data folder was removed or replaced while this was being recorded. Try again.")
            self.failure = None
        return result

    def check(self) -> None:
        """Create the file if need be, and prove with a commit that it can be written."""
        self.write(lambda connection: connection.execute(f"PRAGMA user_version = {self._version}"))

    def scrub_later(self) -> None:
        self._needs_scrub = True

    def scrub(self, patience: float = 0) -> bool:
        """Move the write-ahead log into the file and empty it, as both hold pages from before a delete.

        A reader of those pages prevents that. Then this tries again for `patience` seconds, without holding writes up,
        returns False, and leaves the rest to the background.
        """
        deadline = time.monotonic() + patience
        while True:
            with self._lock:
                self._needs_scrub = True
                with suppress(StoreError):
                    self._needs_scrub = not self._making_room(self._checkpoint)
                if not self._needs_scrub:
                    return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(_SCRUB_PAUSE)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._disconnect(checkpoint=self._needs_scrub)

    def _maintain(self, path: Path) -> None:
        """Finish scrubs that had to wait, and keep `failure` up to date while nobody writes."""
        starting = True
        while not self._closed.wait(_MAINTENANCE_SECONDS):
            with suppress(StoreError), self._recording_failure():
                with self._lock:
                    if starting:  # a killed process may have left deleted text
                        starting = False
                        self._open_existing(path)
                    self._inspect(path)
                if self._writer and self.failure:
                    self.check()
                if self._needs_scrub:
                    self.scrub()

    def _inspect(self, path: Path) -> None:
        self._disconnect_if_replaced()
        if self._writer:
            (data_version,) = self._writer.execute("PRAGMA data_version").fetchone()
            if data_version != self._data_version:  # another process may have deleted text, and ended
                self._data_version, self._needs_scrub = data_version, True
        elif self.failure and path.exists():
            self._making_room(self._open)
        else:  # a folder that is gone is not made again yet, since a backup may be on its way there
            sqlite_files.check_writable(path)
            self.failure = None

    def _checkpoint(self) -> bool:
        """Whether the write-ahead log could be emptied at once."""
        if not self._writer:
            return True
        self._writer.execute("PRAGMA busy_timeout = 0")
        try:
            return not self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        finally:
            self._writer.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            with _as_store_errors():
                yield
        except StoreError as error:
            self.failure = str(error)
            self._needs_scrub = True  # a failed commit leaves its pages in the write-ahead log, taking up space
            raise

    def _making_room(self, action: Callable[[], T]) -> T:
        """Repeat a failed action for as long as space can be freed. A full disk shows as several kinds of error."""
        with _as_store_errors():
            while True:
                try:
                    return action()
                except (sqlite3.OperationalError, OSError):
                    if not self._make_room():
                        raise

    def _disconnect_if_replaced(self) -> bool:
        if not (self._writer and self._path) or sqlite_files.identity(self._path) == self._identity:
            return False
        logger.warning("%s was removed or replaced. Sessions go on with whatever is there.", self._path)
        # Otherwise a write-ahead log that stayed behind would be applied to another database, or a removed one be lost.
        self._disconnect(checkpoint=True)
        return True

    def _disconnect(self, *, checkpoint: bool) -> None:
        readers, self._readers = self._readers, []
        with suppress(IndexError):  # other threads take from the list too
            while True:
                readers.pop().close()
        if checkpoint:
            with suppress(sqlite3.Error):
                self._checkpoint()
        if self._writer:
            self._writer.close()
            self._writer = None

    def _open_existing(self, path: Path) -> bool:
        """Open the file if there is one, and say if there is."""
        self._disconnect_if_replaced()
        with self._recording_failure():
            try:
                path.stat()  # not `exists`, which would hide that the data folder is a file
            except FileNotFoundError:
                return False
            self._making_room(self._open)
        return True

    def _open(self) -> sqlite3.Connection:
        if self._closed.is_set():
            raise StoreError("The session log is closed.")
        if self._writer:
            return self._writer
        if self._path:
            sqlite_files.create_private(self._path)
        opened = sqlite_files.inode(self._path) if self._path else None  # first, so that any later swap is noticed
        connection = self._connect()
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        if self._path:
            self._identity = opened, sqlite_files.identity(self._path)[1]
        self._writer, self._data_version, self._needs_scrub = connection, None, True
        return connection

    def _connect(self) -> sqlite3.Connection:
        # With `rw`, SQLite does not create a missing file, which it would make readable by all.
        uri = f"{self._path.absolute().as_uri()}?mode=rw" if self._path else ":memory:"
        connection = sqlite3.connect(uri, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
        connection.text_factory = partial(str, errors="replace")  # so that one damaged record fails no query
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA synchronous = FULL")  # a commit outlasts a power cut too
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("PRAGMA temp_store = MEMORY")  # or a statement's journal could leave text in another file
        if not self._has_schema(connection):
            self._create(connection)
        _use_write_ahead_log(connection)  # a copy made by VACUUM INTO has none
        connection.execute("PRAGMA user_version").fetchone()  # a read creates its file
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
def _as_store_errors() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise _store_error(error) from error


def _store_error(error: sqlite3.Error | OSError) -> StoreError:
    """Describe a failure. The message names no path, since a server's clients read it."""
    code = error.errno if isinstance(error, OSError) else getattr(error, "sqlite_errorcode", None)
    if code in ((errno.ENOSPC, errno.EDQUOT) if isinstance(error, OSError) else _FULL):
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

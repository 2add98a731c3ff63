"""State files on a file system, within a budget."""

import contextlib
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from rwkv7.engine.messages import Room
from rwkv7.engine.state_file import SUFFIX

_SLACK = 16  # the folder is measured again whenever this fraction of the budget has been added, and trimmed by as much
_ABANDONED_SECONDS = 3600  # an unfinished file of this age belongs to a process that was killed
_OURS = re.compile(r"([0-9a-f]{2})/\1[0-9a-f]*/[0-9a-f]+\..*")  # a folder that the user names may hold other files


class LocalFiles:
    """`Files` in which a folder is open if it exists."""

    def __init__(self, path: Path, budget: int) -> None:
        self._path = path
        self._budget = budget
        self._measured: int | None = None
        self._added = 0
        self._accounting = threading.Lock()

    def check(self) -> None:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self._path).close()

    def open(self, folder: str) -> None:
        if not (path := self._path / folder).is_dir():  # every turn asks, and each call gives up the interpreter lock
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.mkdir(parents=True, exist_ok=True)

    def names(self, folder: str) -> list[str]:
        return [file.name for file in self._files(folder)]

    def read(self, folder: str, name: str) -> bytes:
        data = (file := self._path / folder / name).read_bytes()
        with contextlib.suppress(OSError):
            os.utime(file)
        return data

    def replace(self, folder: str, name: str, pieces: Sequence[bytes | memoryview]) -> None:
        file = self._path / folder / name
        unfinished = file.with_suffix(f".{secrets.token_hex(4)}.tmp")
        before = self._size(folder)
        try:
            with unfinished.open("xb") as stream:
                stream.writelines(pieces)
                stream.flush()
                os.fsync(stream.fileno())
            unfinished.replace(file)
        finally:
            unfinished.unlink(missing_ok=True)
        for other in self._files(folder):
            if other != file:
                other.unlink(missing_ok=True)
        self._account(self._size(folder) - before)

    def erase(self, folder: str) -> None:
        size, path = self._size(folder), self._path / folder
        for _ in range(3):  # a writer may add a file while the others are being removed
            shutil.rmtree(path, ignore_errors=True)
        if path.exists():
            shutil.rmtree(path)  # to raise the reason
        with self._accounting:
            self._added -= size

    def room(self) -> Room:
        """What other processes have added since the last measurement is not counted."""
        with contextlib.suppress(OSError):  # the last measurement has to do
            self._account(0)
        return Room(max((self._measured or 0) + self._added, 0), self._budget)

    def close(self) -> None:
        pass

    def _account(self, added: int) -> None:
        with self._accounting:
            self._added += added
            if self._measured is None or self._added > min(self._budget // _SLACK, self._budget - self._measured):
                self._measured, self._added = self._trim(), 0

    def _trim(self) -> int:
        """Remove the files that were used longest ago until the rest fit, and return their size."""
        files = []
        for file, status in _with_status(self._path.glob("??/*/*")):
            if not _OURS.fullmatch("/".join(file.parts[-3:])):
                continue
            if file.suffix == SUFFIX:
                files.append((status.st_mtime, status.st_size, file))
            elif file.suffix == ".tmp" and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                file.unlink(missing_ok=True)
        total = sum(size for _, size, _ in files)
        goal = total if total <= self._budget else self._budget - self._budget // _SLACK
        for _, size, file in sorted(files):
            if total <= goal:
                break
            file.unlink(missing_ok=True)
            total -= size
        return total

    def _size(self, folder: str) -> int:
        return sum(status.st_size for _, status in _with_status(self._files(folder)))

    def _files(self, folder: str) -> list[Path]:
        try:
            return [file for file in (self._path / folder).iterdir() if file.suffix == SUFFIX]
        except OSError:
            return []


def _with_status(files: Iterable[Path]) -> Iterable[tuple[Path, os.stat_result]]:
    for file in files:
        with contextlib.suppress(OSError):  # another process has removed it, which NFS reports as a stale handle
            yield file, file.stat()

"""State files on a file system, within a budget."""

import contextlib
import errno
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from rwkv7.private_files import make_private, make_private_folder, private_opener
from rwkv7.states.file import SUFFIX
from rwkv7.states.state_ref import TierUsage

_LARGEST_DEFAULT_BUDGET = 32 * 2**30
_LARGEST_RESERVE = 2**30
_SLACK = 16  # the folder is measured again whenever this fraction of the budget has been added, and trimmed by as much
_ABANDONED_SECONDS = 3600  # an unfinished file of this age belongs to a process that was killed
_OURS = re.compile(r"([0-9a-f]{2})/\1[0-9a-f]*/[0-9a-f]+\..*")  # a folder that the user names may hold other files


class LocalFiles:
    """`Files` in which a folder is open if it exists.

    They are only a cache, so they leave a reserve free for the log: a tenth of the disk, up to 1 GiB. Without a
    `budget`, they take half of the space that they and the disk's free space come to, up to 32 GiB.
    """

    def __init__(self, path: Path, budget: int | None = None) -> None:
        self._path = path
        self._has_default_budget = budget is None
        self._budget = _LARGEST_DEFAULT_BUDGET if budget is None else budget
        self._measured: int | None = None
        self._added = 0
        self._accounting = threading.Lock()

    def check(self) -> None:
        make_private_folder(self._path)
        tempfile.TemporaryFile(dir=self._path).close()

    def open(self, folder: str) -> None:
        path = self._path / folder
        if not path.is_dir():  # every turn asks, and each call gives up the interpreter lock
            make_private_folder(path)

    def names(self, folder: str) -> list[str]:
        return [file.name for file in self._files(folder)]

    def read(self, folder: str, name: str) -> bytes:
        file = self._path / folder / name
        data = file.read_bytes()
        with contextlib.suppress(OSError):
            os.utime(file)
        return data

    def replace(self, folder: str, name: str, pieces: Sequence[bytes | memoryview]) -> None:
        file = self._path / folder / name
        unfinished = file.with_suffix(f".{secrets.token_hex(4)}.tmp")
        self._keep_reserve(sum(memoryview(piece).nbytes for piece in pieces))
        before = self._size(folder)
        try:
            with open(unfinished, "xb", opener=private_opener) as stream:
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

    def room(self) -> TierUsage:
        """Return the bytes used, but for what other processes have added since the last measurement."""
        with contextlib.suppress(OSError):  # the last measurement has to do
            self._account(0)
        return TierUsage(max((self._measured or 0) + self._added, 0), self._budget)

    def free_disk_space(self) -> bool:
        """If less than the reserve is free, remove files until twice that is. Returns whether any was removed."""
        free, reserve = self._space()
        if free >= reserve:
            return False
        with self._accounting:
            return self._trim(shortfall=2 * reserve - free)

    def close(self) -> None:
        pass

    def _keep_reserve(self, size: int) -> None:
        """Make room for a file of that size, or raise OSError."""
        free, reserve = self._space()
        if free - size >= reserve:
            return
        with self._accounting:
            if self._measured is None or self._measured + self._added > 0:  # else a scan would find nothing
                self._trim(shortfall=reserve + size - free)
        if self._space()[0] - size < reserve:
            raise OSError(errno.ENOSPC, "the disk's last free space is kept for the session log")

    def _space(self) -> tuple[int, int]:
        """Return the disk's free bytes, and how many have to stay free."""
        disk = shutil.disk_usage(next(path for path in (self._path, *self._path.parents) if path.exists()))
        return disk.free, min(disk.total // 10, _LARGEST_RESERVE)

    def _account(self, added: int) -> None:
        with self._accounting:
            self._added += added
            if self._measured is None or self._added > min(self._budget // _SLACK, self._budget - self._measured):
                self._trim()

    def _trim(self, shortfall: int = 0) -> bool:
        """Remove the files used longest ago, until the rest fit the budget and `shortfall` bytes have been freed.

        Returns whether any was removed.
        """
        files = self._scan()
        total = before = sum(size for _, size, _ in files)
        if self._has_default_budget:
            self._budget = min((total + self._space()[0]) // 2, _LARGEST_DEFAULT_BUDGET)
        limit = min(self._budget, total - shortfall)
        goal = total if total <= limit else limit - limit // _SLACK
        for _, size, file in sorted(files):
            if total <= goal:
                break
            file.unlink(missing_ok=True)
            total -= size
        self._measured, self._added = total, 0
        return total < before

    def _scan(self) -> list[tuple[float, int, Path]]:
        """Return each state file's last use, size and path. Also make them private, and remove abandoned ones."""
        files = []
        for file, status in _with_status(self._path.glob("??/*/*")):
            if not _OURS.fullmatch("/".join(file.parts[-3:])):
                continue
            if status.st_mode & 0o077:
                make_private(file)
                make_private(file.parent)
            if file.suffix == SUFFIX:
                files.append((status.st_mtime, status.st_size, file))
            elif file.suffix == ".tmp" and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                file.unlink(missing_ok=True)
        return files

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

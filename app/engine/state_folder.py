"""State files, in a folder for each group. Processes may share them: a file never changes once it is there."""

import contextlib
import logging
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from rwkv7.engine import state_file
from rwkv7.engine.messages import Room, Snapshot
from rwkv7.engine.state_file import StateFileError, StoredState

log = logging.getLogger(__name__)

DEFAULT_BUDGET = 32 * 2**30
_SUFFIX = ".safetensors"
_SLACK = 16  # the folder is measured again whenever this fraction of the budget has been added, and trimmed by as much
_ABANDONED_SECONDS = 3600  # an unfinished file of this age belongs to a process that was killed


class StateFolder:
    def __init__(self, path: str | os.PathLike[str], budget: int | None = None) -> None:
        self._path = Path(path)
        self._budget = DEFAULT_BUDGET if budget is None else budget
        self._measured: int | None = None
        self._added = 0
        self._accounting = threading.Lock()

    def open_group(self, group: str) -> None:
        """Files go only into a group that is open, so that no late write, by any process, can undo `erase`."""
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder(group).mkdir(parents=True, exist_ok=True)

    def read(self, snapshot: Snapshot) -> StoredState | None:
        """None if the file is missing or damaged."""
        file = self._file(snapshot)
        try:
            state, _ = state_file.parse(file.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, StateFileError) as error:
            log.warning("Ignoring the state file %s, and reading its history again: %s", file, error)
            return None
        with contextlib.suppress(OSError):
            os.utime(file)
        return state if state and state.position == snapshot.position else None

    def present(self, snapshots: Iterable[Snapshot]) -> list[Snapshot]:
        """Those that have a file, at the cost of one listing a group."""
        snapshots = list(snapshots)
        names = {file.name for group in {s.group for s in snapshots} for file in self._files(group)}
        return [snapshot for snapshot in snapshots if snapshot.name + _SUFFIX in names]

    def write(self, snapshot: Snapshot, state: StoredState) -> None:
        """Replace the group's files with this one, wholly or not at all. FileNotFoundError if the group is not open."""
        file = self._file(snapshot)
        unfinished = file.with_suffix(f".{secrets.token_hex(4)}.tmp")
        before = self.size(snapshot.group)
        try:
            with unfinished.open("xb") as stream:
                stream.writelines(state_file.pieces(state))
                stream.flush()
                os.fsync(stream.fileno())
            unfinished.replace(file)
        finally:
            unfinished.unlink(missing_ok=True)
        for other in self._files(snapshot.group):
            if other != file:
                other.unlink(missing_ok=True)
        self._account(self.size(snapshot.group) - before)

    def erase(self, group: str) -> None:
        size, folder = self.size(group), self._folder(group)
        for _ in range(3):  # a writer may add a file while the others are being removed
            shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():
            shutil.rmtree(folder)  # to raise the reason
        with self._accounting:
            self._added -= size

    def size(self, group: str) -> int:
        return sum(status.st_size for _, status in _with_status(self._files(group)))

    def room(self) -> Room:
        """What other processes have added since the last measurement is not counted."""
        self._account(0)
        return Room(max((self._measured or 0) + self._added, 0), self._budget)

    def _account(self, added: int) -> None:
        with self._accounting:
            self._added += added
            if self._measured is None or self._added > min(self._budget // _SLACK, self._budget - self._measured):
                self._measured, self._added = self._trim(), 0

    def _trim(self) -> int:
        """Remove the files that were used longest ago until the rest fit, and return their size."""
        files = []
        for file, status in _with_status(self._path.glob("??/*/*")):
            if file.suffix == _SUFFIX:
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

    def _files(self, group: str) -> list[Path]:
        try:
            return [file for file in self._folder(group).iterdir() if file.suffix == _SUFFIX]
        except OSError:
            return []

    def _folder(self, group: str) -> Path:
        return self._path / _hex(group)[:2] / group

    def _file(self, snapshot: Snapshot) -> Path:
        return self._folder(snapshot.group) / (_hex(snapshot.name) + _SUFFIX)


def _hex(name: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{2,128}", name):
        raise ValueError(f"{name!r:.40} cannot name a state")
    return name


def _with_status(files: Iterable[Path]) -> Iterable[tuple[Path, os.stat_result]]:
    for file in files:
        with contextlib.suppress(FileNotFoundError):  # another process has removed it
            yield file, file.stat()

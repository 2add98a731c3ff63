"""Moving states between host slots and files, on side threads."""

import logging
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from rwkv7.engine.background import Callback, SideThreads
from rwkv7.engine.executor import Executor
from rwkv7.engine.scheduler import Scheduler
from rwkv7.engine.step import Search, Step
from rwkv7.states.file import StoredState
from rwkv7.states.s3_process import S3Process
from rwkv7.states.snapshot import Room, Snapshot
from rwkv7.states.store import StateStore

log = logging.getLogger(__name__)

_TRANSFERS = 16  # to a remote store at once, and as many from it


class Archive:
    """Carries out a step's reads and writes of state files.

    A file that cannot be written or read is no error: it costs only the time to prefill its history again.
    """

    def __init__(
        self, folder: StateStore, executor: Executor, scheduler: Scheduler, post: Callable[[Callback], None]
    ) -> None:
        self._room = folder.room
        self._folder = S3Process(folder.url, 2 * _TRANSFERS) if folder.url else folder
        self._host, self._info = executor.host, executor.info
        self._scheduler = scheduler
        self._readers = SideThreads("reader", _TRANSFERS if folder.url else 2, post)
        self._writer = SideThreads("writer", 1, post)  # one, so that a group's newest file is written last
        # For the same reason, a group's uploads all take the same thread.
        self._uploaders = [SideThreads("uploader", 1, post) for _ in range(2 * _TRANSFERS if folder.url else 0)]
        self._upload_permits = threading.Semaphore(_TRANSFERS)
        self._failing = False

    def start(self, step: Step) -> None:
        """Start a step's reads and writes. Call it after the launch, whose copies of host slots must come first."""
        for search in step.searches:
            self._readers.run(partial(self._load, search), partial(self._scheduler.finish_search, search))
        for snapshot, slot in step.writes:
            # A request that stays in prefill with no tokens left is waiting for a cached state to be evicted.
            slot_needed = any(not job.unread for job in self._scheduler.reading.values())
            self._writer.run(partial(self._save, snapshot, slot, slot_needed), self._scheduler.cache.finish_write)

    def measure(self, then: Callable[[Room], None]) -> None:
        self._readers.run(self._room, then)

    def close(self) -> None:
        for threads in (self._readers, self._writer, *self._uploaders):
            threads.close()
        self._folder.close()

    def _load(self, search: Search) -> Snapshot | None:
        """Read the longest usable state of a search into its host slot, and return which that was."""
        for snapshot in reversed(self._folder.present(search.snapshots)):
            state = self._folder.read(snapshot)
            if state and state.fingerprint == self._info.fingerprint and state.fits(self._info.shape):
                self._host.write(search.slot, state.shifts, state.wkv)
                return snapshot
        return None

    def _save(self, snapshot: Snapshot, slot: int, slot_needed: bool) -> int:
        """Write a host slot's state or start its upload, and return the slot, which may then be reused."""
        state = StoredState(self._info.fingerprint, snapshot.position, *self._host.read(slot))
        if not np.isfinite(state.shifts).all():  # whatever is not finite in a layer reaches its channel mix's shift
            return slot
        if not self._uploaders:
            self._write(snapshot, state)
        # A GPU can make states faster than a network takes them. Dropping one is cheaper than holding requests up.
        elif self._upload_permits.acquire(blocking=not slot_needed):
            copy = state._replace(shifts=state.shifts.copy(), wkv=state.wkv.copy())  # which frees the slot
            uploader = self._uploaders[hash(snapshot.group) % len(self._uploaders)]
            uploader.run(partial(self._upload, snapshot, copy), lambda _: None)
        return slot

    def _upload(self, snapshot: Snapshot, state: StoredState) -> None:
        try:
            self._write(snapshot, state)
        finally:
            self._upload_permits.release()

    def _write(self, snapshot: Snapshot, state: StoredState) -> None:
        try:
            self._folder.write(snapshot, state)
            self._failing = False
        except FileNotFoundError:
            pass  # its group has been erased
        except OSError as error:
            if not self._failing:
                log.warning("Cannot write state files (%s): their histories will be read again when needed", error)
            self._failing = True

"""Moving states between host slots and files, on side threads."""

import logging
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from rwkv7.engine.courier import Courier
from rwkv7.engine.executor import Executor
from rwkv7.engine.messages import Room, Snapshot
from rwkv7.engine.scheduler import Scheduler
from rwkv7.engine.side import Callback, SideThreads
from rwkv7.engine.state_file import StoredState
from rwkv7.engine.state_folder import StateFolder
from rwkv7.engine.step import Search, Step

log = logging.getLogger(__name__)

_TRANSFERS = 16  # to a remote store at once, and as many from it


class Archive:
    """A file that cannot be written or read costs only the time to read its history again."""

    def __init__(
        self, folder: StateFolder, executor: Executor, scheduler: Scheduler, post: Callable[[Callback], None]
    ) -> None:
        self._room = folder.room
        self._folder = Courier(folder.url, 2 * _TRANSFERS) if folder.url else folder
        self._host, self._info = executor.host, executor.info
        self._scheduler = scheduler
        self._readers = SideThreads("reader", _TRANSFERS if folder.url else 2, post)
        self._writer = SideThreads("writer", 1, post)  # one, so that a group's newest file is written last
        # For the same reason, a group's uploads all take one lane.
        self._lanes = [SideThreads("uploader", 1, post) for _ in range(2 * _TRANSFERS if folder.url else 0)]
        self._uploads = threading.Semaphore(_TRANSFERS)
        self._failing = False

    def start(self, step: Step) -> None:
        """Call this once the step is launched, as its copies to and from the host slots come first."""
        for search in step.searches:
            self._readers.run(partial(self._load, search), partial(self._scheduler.finish_search, search))
        for snapshot, slot in step.writes:
            # A request that has read all of its prompt is only still reading if it waits for a state to be evicted.
            pressed = any(not job.unread for job in self._scheduler.reading.values())
            self._writer.run(partial(self._save, snapshot, slot, pressed), self._scheduler.cache.finish_write)

    def measure(self, then: Callable[[Room], None]) -> None:
        self._readers.run(self._room, then)

    def close(self) -> None:
        for threads in (self._readers, self._writer, *self._lanes):
            threads.close()
        self._folder.close()

    def _load(self, search: Search) -> Snapshot | None:
        for snapshot in reversed(self._folder.present(search.snapshots)):
            state = self._folder.read(snapshot)
            if state and state.fingerprint == self._info.fingerprint and state.fits(self._info.shape):
                self._host.write(search.slot, state.shifts, state.wkv)
                return snapshot
        return None

    def _save(self, snapshot: Snapshot, slot: int, pressed: bool) -> int:
        state = StoredState(self._info.fingerprint, snapshot.position, *self._host.read(slot))
        if not np.isfinite(state.shifts).all():  # whatever is not finite in a layer reaches its channel mix's shift
            return slot
        if not self._lanes:
            self._write(snapshot, state)
        # A GPU can make states faster than a network takes them, and reads a few turns again in no time.
        elif self._uploads.acquire(blocking=not pressed):
            copy = state._replace(shifts=state.shifts.copy(), wkv=state.wkv.copy())  # so that the next can start
            lane = self._lanes[hash(snapshot.group) % len(self._lanes)]
            lane.run(partial(self._upload, snapshot, copy), lambda _: None)
        return slot

    def _upload(self, snapshot: Snapshot, state: StoredState) -> None:
        try:
            self._write(snapshot, state)
        finally:
            self._uploads.release()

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

"""Moving states between host slots and files, on side threads."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np

from rwkv7.engine.executor import Executor
from rwkv7.engine.messages import Room, Snapshot
from rwkv7.engine.scheduler import Scheduler
from rwkv7.engine.side import Callback, SideThreads
from rwkv7.engine.state_file import StoredState
from rwkv7.engine.state_folder import StateFolder
from rwkv7.engine.step import Search, Step

log = logging.getLogger(__name__)


class Archive:
    """A file that cannot be written or read costs only the time to read its history again."""

    def __init__(
        self, folder: StateFolder, executor: Executor, scheduler: Scheduler, post: Callable[[Callback], None]
    ) -> None:
        self._folder = folder
        self._host, self._info = executor.host, executor.info
        self._scheduler = scheduler
        self._readers = SideThreads("reader", 2, post)
        self._writer = SideThreads("writer", 1, post)  # one, so that a group's newest file is written last
        self._failing = False

    def start(self, step: Step) -> None:
        """Call this once the step is launched, as its copies to and from the host slots come first."""
        for search in step.searches:
            self._readers.run(partial(self._load, search), partial(self._scheduler.finish_search, search))
        for snapshot, slot in step.writes:
            self._writer.run(partial(self._write, snapshot, slot), self._scheduler.cache.finish_write)

    def measure(self, then: Callable[[Room], None]) -> None:
        self._readers.run(self._folder.room, then)

    def close(self) -> None:
        self._readers.close()
        self._writer.close()

    def _load(self, search: Search) -> Snapshot | None:
        for snapshot in reversed(self._folder.present(search.snapshots)):
            state = self._folder.read(snapshot)
            if state and state.fingerprint == self._info.fingerprint and state.fits(self._info.shape):
                self._host.write(search.slot, state.shifts, state.wkv)
                return snapshot
        return None

    def _write(self, snapshot: Snapshot, slot: int) -> int:
        state = StoredState(self._info.fingerprint, snapshot.position, *self._host.read(slot))
        try:
            if np.isfinite(state.shifts).all():  # whatever is not finite in a layer reaches its channel mix's shift
                self._folder.write(snapshot, state)
            self._failing = False
        except FileNotFoundError:
            pass  # its group has been erased
        except OSError as error:
            if not self._failing:
                log.warning("Cannot write state files (%s): their histories will be read again when needed", error)
            self._failing = True
        return slot

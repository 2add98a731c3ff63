"""Moving states between host slots and files, on background threads."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from rwkv7.engine.background import BackgroundPool, Callback
from rwkv7.engine.executor import Executor
from rwkv7.engine.scheduler import Scheduler
from rwkv7.engine.step import StateLoad, Step
from rwkv7.states.file import StoredState
from rwkv7.states.file_store import StateStore
from rwkv7.states.s3_process import S3Process
from rwkv7.states.state_ref import StateRef, TierUsage

log = logging.getLogger(__name__)

_TRANSFERS = 16  # to a remote store at once, and as many from it
_UPLOADING_BYTES = 2**31  # for the copies that are on their way there


class StateIO:
    """Carries out a step's loads and writes of state files.

    A file that cannot be written or read is no error: it costs only the time to prefill its history again.
    """

    def __init__(
        self, store: StateStore, executor: Executor, scheduler: Scheduler, post: Callable[[Callback], None]
    ) -> None:
        self._room = store.room
        self._store = S3Process(store.url, 2 * _TRANSFERS) if store.url else store
        self._executor, self._scheduler = executor, scheduler
        self._readers = BackgroundPool("reader", _TRANSFERS if store.url else 2, post)
        self._writer = BackgroundPool("writer", 1, post)  # one, so that a group's newest file is written last
        # For the same reason, a group's uploads all take the same thread.
        self._uploaders = [BackgroundPool("uploader", 1, post) for _ in range(2 * _TRANSFERS if store.url else 0)]
        uploads = min(max(_UPLOADING_BYTES // executor.host.state_bytes, 1), _TRANSFERS)
        self._upload_permits = threading.Semaphore(uploads)
        self._failing = False

    def start(self, step: Step) -> None:
        """Start a step's loads and writes. Call it after the launch, whose copies of host slots must come first."""
        for load in step.loads:
            self._readers.run(partial(self._load, load), partial(self._scheduler.admission.finish_load, load))
        for state_ref, slot in step.writes:
            # A sequence that stays in prefill with no tokens left is waiting for a cached state to be evicted.
            slot_needed = any(not sequence.prefill_left for sequence in self._scheduler.prefill.sequences.values())
            self._writer.run(partial(self._save, state_ref, slot, slot_needed), self._scheduler.cache.finish_write)

    def measure(self, then: Callable[[TierUsage], None]) -> None:
        self._readers.run(self._room, then)

    def close(self) -> None:
        for pool in (self._readers, self._writer, *self._uploaders):
            pool.close()
        self._store.close()

    def _load(self, load: StateLoad) -> StateRef | None:
        """Read the longest usable state of a load into its host slot, and return which that was."""
        info = self._executor.info
        for state_ref in reversed(self._store.present(load.state_refs)):
            state = self._store.read(state_ref)
            if state and state.fingerprint == info.fingerprint and state.shapes == info.shapes_after(state.position):
                self._executor.host.write(load.slot, state.tensors)
                return state_ref
        return None

    def _save(self, state_ref: StateRef, slot: int, slot_needed: bool) -> int:
        """Write a host slot's state or start its upload, and return the slot, which may then be reused."""
        state = self._executor.host_state(state_ref, slot)
        if not state.is_finite():
            return slot
        if not self._uploaders:
            self._write(state_ref, state)
        # A GPU can make states faster than a network takes them. Dropping one is cheaper than holding requests up.
        elif self._upload_permits.acquire(blocking=not slot_needed):
            uploader = self._uploaders[hash(state_ref.group) % len(self._uploaders)]
            uploader.run(partial(self._upload, state_ref, state.copy()), lambda _: None)
        return slot

    def _upload(self, state_ref: StateRef, state: StoredState) -> None:
        try:
            self._write(state_ref, state)
        finally:
            self._upload_permits.release()

    def _write(self, state_ref: StateRef, state: StoredState) -> None:
        try:
            self._store.write(state_ref, state)
            self._failing = False
        except FileNotFoundError:
            pass  # its group has been erased
        except OSError as error:
            if not self._failing:
                log.warning("Cannot write state files (%s): their histories will be read again when needed", error)
            self._failing = True

"""The one thread that commits turns, in batches."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from rwkv7.sessions.errors import StoreError
from rwkv7.sessions.stores.base import Commit, CommitResult, Store

_BATCH = 32  # so the first of a crowd start their next turns while the rest are committed

_Pending = tuple[Commit, Callable[[CommitResult], None]]


class CommitWriter:
    """Commits that arrive while the store is busy go together, and share its next sync of the disk.

    With a thread for each commit, a crowd of them would take the interpreter lock from the event loop.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._queue: SimpleQueue[_Pending | None] = SimpleQueue()
        self._closing = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="rwkv7-commit", daemon=True)
        self._thread.start()

    def submit(self, commit: Commit, then: Callable[[CommitResult], None]) -> None:
        """Queue a commit. `then` gets its result on the writer's thread, and must not raise."""
        with self._closing:
            if self._closed:
                raise StoreError("The session log is closed.")
            self._queue.put((commit, then))

    def close(self) -> None:
        """Block until what is queued has been committed."""
        with self._closing:
            self._closed = True
            self._queue.put(None)
        if threading.current_thread() is not self._thread:  # the garbage collector may close an `LLM` on any thread
            self._thread.join()

    def _run(self) -> None:
        while self._write_batch():
            pass

    def _write_batch(self) -> bool:
        """Wait for commits and write them. Returns whether more may come."""
        taken = [self._queue.get()]
        taken += [self._queue.get() for _ in range(min(self._queue.qsize(), _BATCH - 1))]
        batch = [pending for pending in taken if pending]
        try:
            results = self._store.commit([commit for commit, _ in batch]) if batch else []
        except Exception as error:  # noqa: BLE001  (raised again by each request)
            results = [error] * len(batch)
        for (_, then), result in zip(batch, results, strict=True):
            then(result)
        return None not in taken

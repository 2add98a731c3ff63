"""The engine as its callers see it: requests go in from any thread, and updates come back through a callback."""

import atexit
import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Self

from rwkv7.engine.errors import EngineError, RequestError
from rwkv7.engine.messages import (
    Answer,
    Cancel,
    Command,
    Forget,
    Measure,
    Progress,
    ReadState,
    Report,
    Request,
    Snapshot,
    Submit,
    Update,
    Usage,
)
from rwkv7.engine.options import EngineOptions
from rwkv7.engine.state_file import StoredState
from rwkv7.engine.state_folder import StateFolder
from rwkv7.engine.token_ids import checked_ids
from rwkv7.engine.workers import ProcessWorker, ThreadWorker, Worker

log = logging.getLogger(__name__)

Deliver = Callable[[Update], None]
_STALL_SECONDS = 300  # one step of a large model can take a CPU minutes
_WATCH_SECONDS = 5
_STALLED = "the engine has stalled"


class Engine:
    """Loads a model and serves it until closed, from a thread or, if `isolated`, from a child process."""

    def __init__(self, options: EngineOptions, *, isolated: bool = False) -> None:
        self._worker: Worker = ProcessWorker(options) if isolated else ThreadWorker(options)
        self.name, self.origin, self.tokenizer, self._shape, self.fingerprint, self.states = self._worker.info
        self.vocab_size = self._shape.vocab
        self._folder = StateFolder(options.state_folder, options.disk_cache) if options.state_folder else None
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._listeners: dict[int, Deliver] = {}
        self._calls: dict[int, Future[Any]] = {}
        self._positions: dict[int, int] = {}
        self._ended: str | None = None  # why
        self._last_progress = time.monotonic()
        self._stalled = False
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=self._run, name="rwkv7-engine", daemon=True),
            threading.Thread(target=self._watch, name="rwkv7-watch", daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def healthy(self) -> bool:
        return self._ended is None and not self._stalled

    def submit(self, request: Request, deliver: Deliver) -> int:
        """Returns the request's id. `deliver` runs on the engine's thread, so it must be quick and never block."""
        return self.submit_all([request], deliver)[0]

    def submit_all(self, requests: Sequence[Request], deliver: Deliver) -> list[int]:
        """All of them start together, or none does."""
        checked = {next(self._ids): self._checked(request) for request in requests}
        with self._lock:
            if not self.healthy:
                raise EngineError(self._ended or _STALLED)
            if not self._listeners:
                self._last_progress = time.monotonic()
            self._listeners.update(dict.fromkeys(checked, deliver))
        self._worker.send(Submit(checked))
        return list(checked)

    def cancel(self, request_id: int) -> None:
        """Free a request's slot. It gets no last update. Harmless if it has ended."""
        if self._listeners.pop(request_id, None):
            self._worker.send(Cancel(request_id))

    def progress(self, request_id: int) -> int:
        """How far into its prompt a request is while that is being read in slices. It may be 0 before and after."""
        return self._positions.get(request_id, 0)

    # The next four block, so they are not for an event loop or for `deliver`.

    def read_state(self, snapshot: Snapshot) -> StoredState | None:
        """From wherever it is cached."""
        state: StoredState | None = self._call(lambda call_id: ReadState(call_id, snapshot))
        state = state or (self._folder.read(snapshot) if self._folder else None)
        return state if state and state.fingerprint == self.fingerprint else None

    def write_state(self, snapshot: Snapshot, state: StoredState) -> None:
        """Check a state from outside, and file it. If that fails or there is no folder, it will be a miss."""
        if state.fingerprint != self.fingerprint:
            raise RequestError("the state was made with other weights, or in another precision")
        if not state.fits(self._shape) or state.position != snapshot.position:
            raise RequestError("the state's sizes or its number of tokens do not fit")
        if not state.is_finite():
            raise RequestError("the state holds values that are not finite")
        if self._folder:
            try:
                self._folder.write(snapshot, state)
            except OSError as error:
                log.warning("Cannot write a state file (%s): its history will be read again when needed", error)

    def forget(self, group: str) -> None:
        """Remove a group's states from every tier, those that running requests were about to save included."""
        if self._folder:
            self._folder.erase(group)
        self._call(lambda call_id: Forget(call_id, group))

    def usage(self) -> Usage:
        usage: Usage = self._call(Measure)
        return usage

    def close(self) -> None:
        """Returns once every durable state is in its file."""
        atexit.unregister(self.close)
        self._ended = self._ended or "the engine is closed"
        self._worker.send(None)
        self._worker.release()
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()

    def _call(self, command: Callable[[int], Command]) -> Any:
        call_id, answer = next(self._ids), Future[Any]()
        with self._lock:
            if self._ended:
                raise EngineError(self._ended)
            self._calls[call_id] = answer
        self._worker.send(command(call_id))
        return answer.result()

    def _checked(self, request: Request) -> Request:
        if not len(request.prompt) and request.sampling.max_tokens:
            raise RequestError("the prompt has no tokens", "prompt")
        if request.initial is not None and request.initial not in self.states:
            raise RequestError(f"there is no state named {request.initial!r:.100}", "state")
        checked_ids(request.sampling.logit_bias, self.vocab_size, "logit_bias")
        checked_ids(request.sampling.stop_token_ids, self.vocab_size, "stop_token_ids")
        return replace(request, prompt=checked_ids(request.prompt, self.vocab_size, "prompt"))

    def _run(self) -> None:
        try:
            self._worker.run(self._receive)
        except Exception as error:
            if not self._ended:
                log.exception("The engine has stopped")
                self._ended = f"the engine has stopped: {error}"
        with self._lock:
            self._ended = self._ended or "the engine has stopped"
            orphans = list(self._listeners)
        self._deliver([Update(request_id, None, "", error=self._ended) for request_id in orphans])
        for answer in self._calls.values():
            answer.set_exception(EngineError(self._ended))
        self._stopped.set()

    def _watch(self) -> None:
        """End the requests that wait for a loop which no longer reports. It is used again if it recovers."""
        while not self._stopped.wait(_WATCH_SECONDS):
            with self._lock:
                waiting = list(self._listeners) if time.monotonic() - self._last_progress > _STALL_SECONDS else []
                self._stalled |= bool(waiting)
            if waiting:
                self._deliver([Update(request_id, None, "", error=_STALLED) for request_id in waiting])
                for request_id in waiting:
                    self._worker.send(Cancel(request_id))
                with contextlib.suppress(EngineError):
                    self.usage()  # its answer shows that the loop is alive, even if it has nothing else to report

    def _receive(self, report: Report) -> None:
        self._last_progress, self._stalled = time.monotonic(), False
        match report:
            case Progress(positions):
                self._positions = positions
            case Answer(call_id, value):
                self._calls.pop(call_id).set_result(value)
            case updates:
                self._deliver(updates)

    def _deliver(self, updates: list[Update]) -> None:
        listeners = self._listeners
        for update in updates:
            last = update.finish_reason or update.error
            if deliver := listeners.pop(update.request_id, None) if last else listeners.get(update.request_id):
                try:
                    deliver(update)
                except Exception:
                    log.exception("A listener failed, so its request is cancelled")
                    self.cancel(update.request_id)

"""The engine as its callers see it: requests go in from any thread, and updates come back through a callback."""

import asyncio
import atexit
import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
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
_STALL_SECONDS = 300
_CPU_PATIENCE = 30  # times as long, while a CPU is at work: one step of a large model can take it minutes
_BUSY_SHARE = 0.02  # of a core
_WATCH_SECONDS = 1
_STALLED = "the engine has stalled"


class Engine:
    """Loads a model and serves it until closed, from a thread or, if `isolated`, from a child process."""

    stall_seconds: float | None = None  # without progress, after which it counts as stalled; None is the default

    def __init__(self, options: EngineOptions, *, isolated: bool = False) -> None:
        self._worker: Worker = ProcessWorker(options) if isolated else ThreadWorker(options)
        self.name, self.origin, self.tokenizer, self.shape, self.fingerprint, self.states = self._worker.info
        self.vocab_size = self.shape.vocab
        self._folder = StateFolder(options.state_folder, options.disk_cache) if options.state_folder else None
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._listeners: dict[int, Deliver] = {}
        self._calls: dict[int, Future[Any]] = {}
        self._positions: dict[int, int] = {}
        self._ended: str | None = None  # why
        self._silence = 0.0  # seconds since the last progress
        self._stalled = False
        self._pulse: Future[Any] | None = None
        self._usage: Usage | None = None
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
        """Returns the request's id. Other requests wait for `deliver`, so it must be quick and never block."""
        return self.submit_all([request], deliver)[0]

    def submit_all(self, requests: Sequence[Request], deliver: Deliver) -> list[int]:
        """All of them start together, or none does."""
        checked = {next(self._ids): self._checked(request) for request in requests}
        with self._lock:
            if not self.healthy:
                raise EngineError(self._ended or _STALLED)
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

    def reporting_here(self) -> AbstractContextManager[None]:
        """While this is open, an isolated engine calls `deliver` in the running event loop, if that can watch a socket.

        The loop must not call a method that blocks, `close` included: it would wait for what only it can read.
        """
        return self._worker.reporting_in(asyncio.get_running_loop())

    # The next six block, so they are not for an event loop or for `deliver`.

    def read_state(self, snapshot: Snapshot) -> StoredState | None:
        """From wherever it is cached."""
        state: StoredState | None = self._call(lambda call_id: ReadState(call_id, snapshot))
        state = state or (self._folder.read(snapshot) if self._folder else None)
        return state if state and state.fingerprint == self.fingerprint and state.is_finite() else None

    def write_state(self, snapshot: Snapshot, state: StoredState) -> None:
        """Check a state from outside, and file it. If that fails or there is no folder, it will be a miss."""
        if state.fingerprint != self.fingerprint:
            raise RequestError("the state was made with other weights, or in another precision")
        if not state.fits(self.shape) or state.position != snapshot.position:
            raise RequestError("the state's sizes or its number of tokens do not fit")
        if not state.is_finite():
            raise RequestError("the state holds values that are not finite")
        if self._folder:
            try:
                self._folder.write(snapshot, state)
            except OSError as error:
                log.warning("Cannot write a state file (%s): its history will be read again when needed", error)

    def forget(self, group: str, *, wait: bool = True) -> None:
        """Remove a group's states from every tier, those that running requests were about to save included.

        Without `wait` it returns before the step that is under way has ended. No later request finds them either way.
        """
        if self._folder:
            self._folder.erase(group)
        if wait:
            self._call(lambda call_id: Forget(call_id, group))
        else:
            self._worker.send(Forget(next(self._ids), group))

    def usage(self) -> Usage:
        usage: Usage = self._call(Measure)
        return usage

    def recent_usage(self, timeout: float) -> Usage | None:
        """Without the disk's. If the loop does not answer in time, what it said last."""
        if self.healthy:
            wait([self._take_pulse()], timeout)
        return self._usage

    def close(self) -> None:
        """Returns once every durable state is in its file, but for those that a minute's reading does not reach."""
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

    def _take_pulse(self) -> Future[Any]:
        """Ask for the usage, unless that is still unanswered. It shows that a loop with nothing to do is alive."""
        with self._lock:
            if self._pulse is None or self._pulse.done():
                self._pulse = self._calls[call_id := next(self._ids)] = Future()
                self._worker.send(Measure(call_id, disk=False))
            return self._pulse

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
        self._ended = self._ended or "the engine has stopped"
        self._fail_all(self._ended)
        self._stopped.set()

    def _watch(self) -> None:
        """Fail all that waits for a loop which makes no progress. It is used again if it recovers.

        Time is counted in rounds, so that a program which was suspended does not find its engine stalled.
        """
        idle, computed = 0.0, self._worker.computing_seconds()
        while not self._stopped.wait(_WATCH_SECONDS):
            before, computed = computed, self._worker.computing_seconds()
            busy = computed - before > _BUSY_SHARE * _WATCH_SECONDS
            limit = self.stall_seconds or _STALL_SECONDS
            idle = 0 if busy else min(idle + _WATCH_SECONDS, self._silence)
            if idle > limit or self._silence > limit * _CPU_PATIENCE:
                self._declare_stall()
            self._silence += _WATCH_SECONDS
            self._take_pulse()

    def _declare_stall(self) -> None:
        if not self._stalled:
            log.error("The engine has made no progress for %.0f s: requests fail until it does", self._silence)
        self._stalled = True
        for request_id in self._fail_all(_STALLED):
            self._worker.send(Cancel(request_id))
        if self._ended:
            self._worker.abandon()

    def _fail_all(self, reason: str) -> list[int]:
        """End every request and call that waits, and return the requests' ids."""
        with self._lock:
            request_ids, calls, self._calls = list(self._listeners), self._calls, {}
        self._deliver([Update(request_id, None, "", error=reason) for request_id in request_ids])
        for answer in calls.values():
            answer.set_exception(EngineError(reason))
        return request_ids

    def _receive(self, report: Report) -> None:
        # An answer shows that the loop turns, but not that the requests in it get anywhere.
        if self._ended or not (isinstance(report, Answer) and self._listeners):
            self._silence, self._stalled = 0, False
        match report:
            case Progress(positions):
                self._positions = positions
            case Answer(call_id, value):
                if isinstance(value, Usage):
                    self._usage = value
                with self._lock:
                    answer = self._calls.pop(call_id, None)
                if answer:
                    answer.set_result(value)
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

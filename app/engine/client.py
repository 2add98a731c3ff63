"""The engine as its callers see it: requests go in from any thread, and updates come back through a callback."""

import asyncio
import atexit
import itertools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from typing import Any, Self

from rwkv7.copying import replace
from rwkv7.engine import watchdog
from rwkv7.engine.messages import (
    Cancel,
    Command,
    EngineOutput,
    EngineRequest,
    EngineStats,
    Forget,
    GetStats,
    PrefillProgress,
    QueryResult,
    ReadState,
    Submit,
    Update,
)
from rwkv7.engine.process_worker import ProcessWorker
from rwkv7.engine.token_ids import checked_ids
from rwkv7.engine.watchdog import EngineHealth, Watchdog
from rwkv7.engine.worker import ThreadWorker, Worker
from rwkv7.errors import EngineError, RequestError
from rwkv7.options.engine import EngineOptions
from rwkv7.states.file import StoredState
from rwkv7.states.file_store import StateStore
from rwkv7.states.state_ref import StateRef

log = logging.getLogger(__name__)

Deliver = Callable[[Update], None]
_CLOSING_SECONDS = 120  # gigabytes of states may be waiting for their files
_CLOSED = "the engine is closed"
_STALLED = "the engine has stalled"


class Engine:
    """Loads a model and serves it until closed, from a thread or, if `isolated`, from a child process.

    A child process that dies or hangs is restarted. Requests that are under way, or arrive meanwhile, fail.
    Methods that block must not be called from an event loop or from a `deliver` callback.
    """

    stall_seconds: float | None = None  # without progress, after which it counts as stalled; None is the default
    failure: str | None = None  # why it has stopped for good, for the operator. Closing it is no failure.

    def __init__(self, options: EngineOptions, *, isolated: bool = False) -> None:
        self._worker: Worker = (ProcessWorker if isolated else ThreadWorker)(options, self._receive)
        self.options = options
        self.info = self._worker.info
        self.name, self.origin, self.tokenizer, self.shape, self.fingerprint, self.states, *_ = self.info
        self.vocab_size = self.shape.vocab
        self._store = StateStore(options.state_folder, options.disk_cache) if options.state_folder else None
        self._pid = os.getpid()
        self._ids = itertools.count()
        self._lock = threading.Lock()  # held while sending too, so that no command outlives a restart
        self._listeners: dict[int, Deliver] = {}
        self._queries: dict[int, Future[Any]] = {}
        self._positions: dict[int, int] = {}
        self._unavailable: str | None = None  # why no loop takes commands, for callers
        self._closed = False
        self._stalled = False
        self._watchdog = Watchdog()
        self._heartbeat: Future[Any] | None = None
        self._stats: EngineStats | None = None
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=self._supervise, name="rwkv7-engine", daemon=True),
            threading.Thread(target=self._watch, name="rwkv7-watchdog", daemon=True),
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
        return self._unavailable is None and not self._stalled

    def submit(self, request: EngineRequest, deliver: Deliver) -> int:
        """Start a request and return its id. `deliver` gets its updates, and must be quick: other requests wait."""
        return self.submit_all([request], deliver)[0]

    def submit_all(self, requests: Sequence[EngineRequest], deliver: Deliver) -> list[int]:
        """Start all of the requests, or none. Those that share a prompt object go on sharing one array."""
        self._check_process()
        for request in requests:
            self._check(request)
        for param in ("logit_bias", "stop_token_ids"):
            given = (getattr(request.sampling, param) for request in requests)
            for ids in {id(each): each for each in given if each}.values():  # thousands of choices may share one
                checked_ids(ids, self.vocab_size, param)
        distinct = {id(request.prompt): request.prompt for request in requests}
        prompts = {key: checked_ids(prompt, self.vocab_size, "prompt") for key, prompt in distinct.items()}
        checked = {next(self._ids): replace(request, prompt=prompts[id(request.prompt)]) for request in requests}
        with self._lock:
            if not self.healthy:
                raise EngineError(self._unavailable or _STALLED)
            self._listeners.update(dict.fromkeys(checked, deliver))
            self._worker.send(Submit(checked))
        return list(checked)

    def cancel(self, request_id: int) -> None:
        """Free a request's slot. It gets no last update. Harmless if it has ended."""
        if self._listeners.pop(request_id, None):
            self._worker.send(Cancel(request_id))

    def progress(self, request_id: int) -> int:
        """Return how many prompt tokens a request's prefill has read. It may be 0 before and after."""
        return self._positions.get(request_id, 0)

    def deliver_in_event_loop(self) -> AbstractContextManager[None]:
        """While this is open, an isolated engine calls `deliver` in the running event loop, if that can watch a socket.

        The loop must not call a method that blocks, `close` included: it would wait for what only it can read.
        """
        return self._worker.reporting_in(asyncio.get_running_loop())

    def read_state(self, state_ref: StateRef) -> StoredState | None:
        """Return a state from whichever tier caches it. Blocks until the engine answers."""
        state: StoredState | None = self._query(lambda query_id: ReadState(query_id, state_ref))
        if not state and self._store:
            state = self._store.read(state_ref)
        return state if state and state.fingerprint == self.fingerprint and state.is_finite() else None

    def write_state(self, state_ref: StateRef, state: StoredState) -> None:
        """Check an imported state, and block while writing its file. Without a file, it is a cache miss later."""
        if state.fingerprint != self.fingerprint:
            raise RequestError("the state was made with other weights, or with another precision or window")
        if state.shapes != self.info.shapes_after(state.position) or state.position != state_ref.position:
            raise RequestError("the state's sizes or its number of tokens do not fit")
        if not state.is_finite():
            raise RequestError("the state holds values that are not finite")
        if self._store:
            try:
                self._store.write(state_ref, state)
            except OSError as error:
                log.warning("Cannot write a state file (%s): its history will be read again when needed", error)

    def forget(self, group: str, *, wait: bool = True) -> None:
        """Remove a group's states from every tier, including those that running requests were about to save.

        Blocks while erasing its files and, with `wait`, until the current step has ended. No later request finds the
        states either way.
        """
        if self._store:
            self._store.erase(group)
        if wait:
            self._query(lambda query_id: Forget(query_id, group))
        else:
            self._worker.send(Forget(next(self._ids), group))

    def stats(self) -> EngineStats:
        """Return the use of slots and caches. Blocks until the engine answers."""
        stats: EngineStats = self._query(GetStats)
        return stats

    def recent_stats(self, timeout: float) -> EngineStats | None:
        """Return `stats` without the disk's. Blocks for at most `timeout`, and then gives the engine's last answer."""
        heartbeat = self._request_heartbeat()
        if heartbeat and self.healthy:
            wait([heartbeat], timeout)
        return self._stats

    def close(self) -> None:
        """Stop the engine. Blocks until durable states are in their files, except those a minute's prefill misses."""
        atexit.unregister(self.close)
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closed = True
            self._unavailable = _CLOSED
        self._worker.stop()
        if threading.current_thread() in self._threads:
            return
        if not self._stopped.wait(_CLOSING_SECONDS):
            self._worker.kill()
        for thread in self._threads:
            thread.join()

    def _check_process(self) -> None:
        """Refuse a forked process: it has no copy of the engine's threads, so it would wait forever."""
        if os.getpid() != self._pid:
            raise EngineError("a model cannot be used after a fork: start the process with 'spawn', and load it there")

    def _check(self, request: EngineRequest) -> None:
        if not len(request.prompt) and (request.sampling.max_tokens or request.readout):
            raise RequestError("the prompt has no tokens", "prompt")
        if isinstance(request.initial, str) and request.initial not in self.states:
            raise RequestError(f"there is no state named {request.initial!r:.100}", "state")
        if request.continuation:
            checked_ids(request.continuation, self.vocab_size, "continuations")
        if request.readout:
            checked_ids(request.readout.candidates, self.vocab_size, "continuations")

    def _query(self, command: Callable[[int], Command]) -> Any:
        self._check_process()
        with self._lock:
            if self._unavailable:
                raise EngineError(self._unavailable)
            answer = self._send_query(command)
        return answer.result()

    def _request_heartbeat(self) -> Future[Any] | None:
        """Ask for the stats, unless that is still unanswered. The answer shows that an idle loop is alive."""
        with self._lock:
            if not self._unavailable and (self._heartbeat is None or self._heartbeat.done()):
                self._heartbeat = self._send_query(lambda query_id: GetStats(query_id, disk=False))
            return self._heartbeat

    def _send_query(self, command: Callable[[int], Command]) -> Future[Any]:
        """Send a command that has an answer. The caller holds the lock."""
        query_id = next(self._ids)
        answer = self._queries[query_id] = Future[Any]()
        self._worker.send(command(query_id))
        return answer

    def _supervise(self) -> None:
        """Run the worker, and restart it each time that it ends, until it is closed or cannot be restarted."""
        while not self.failure:
            reason = "the engine has stopped"
            try:
                self._worker.run()
            except Exception as error:  # noqa: BLE001  (the worker logs it)
                reason += f": {error}"
            self._set_unavailable("the engine is restarting")
            self._fail_all(_CLOSED if self._closed else reason)
            try:
                self._worker.restart()
            except Exception as error:  # noqa: BLE001
                if self._closed:
                    break
                self._set_unavailable(reason)
                self.failure = f"The engine cannot be restarted. {error}"
            else:
                self._watchdog.record_progress()
                self._stalled = False
                self._set_unavailable(None)
                log.info("The engine is back.")
        self._stopped.set()

    def _set_unavailable(self, reason: str | None) -> None:
        with self._lock:
            if not self._closed:
                self._unavailable = reason

    def _watch(self) -> None:
        """Fail all that waits for a stalled loop, and kill one that does not recover."""
        while not self._stopped.wait(watchdog.CHECK_SECONDS):
            if self._unavailable and not self._closed:
                continue  # it is restarting
            verdict = self._watchdog.check(self.stall_seconds or watchdog.STALL_SECONDS, self._worker.cpu_seconds())
            if verdict is not EngineHealth.RUNNING:
                self._declare_stall()
                if verdict is EngineHealth.HUNG or self._closed:
                    self._worker.kill()
            self._request_heartbeat()

    def _declare_stall(self) -> None:
        if not self._stalled:
            seconds = self._watchdog.silent_seconds
            log.error("The engine has made no progress for %.0f s: requests fail until it does", seconds)
        self._stalled = True
        for request_id in self._fail_all(_STALLED):
            self._worker.send(Cancel(request_id))

    def _fail_all(self, reason: str) -> list[int]:
        """End every request and query that waits, and return the requests' ids."""
        with self._lock:
            request_ids = list(self._listeners)
            queries, self._queries = self._queries, {}
        self._deliver([Update(request_id, None, "", error=EngineError(reason)) for request_id in request_ids])
        for answer in queries.values():
            answer.set_exception(EngineError(reason))
        return request_ids

    def _receive(self, report: EngineOutput) -> None:
        # An answer shows that the loop runs, but not that its requests advance.
        if self._closed or not (isinstance(report, QueryResult) and self._listeners):
            self._watchdog.record_progress()
            self._stalled = False
        match report:
            case PrefillProgress(positions):
                self._positions = positions
            case QueryResult(query_id, value):
                if isinstance(value, EngineStats):
                    self._stats = value
                with self._lock:
                    answer = self._queries.pop(query_id, None)
                if answer:
                    answer.set_result(value)
            case updates:
                self._deliver(updates)

    def _deliver(self, updates: list[Update]) -> None:
        listeners = self._listeners
        for update in updates:
            is_last = update.finish_reason or update.error
            deliver = listeners.pop(update.request_id, None) if is_last else listeners.get(update.request_id)
            if deliver:
                try:
                    deliver(update)
                except Exception:
                    log.exception("A listener failed, so its request is cancelled")
                    self.cancel(update.request_id)

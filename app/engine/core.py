"""The engine's loop: schedule a step, launch it, update the sequences from the one before, and take commands."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

from rwkv7.engine.background import Callback
from rwkv7.engine.executor import Executor
from rwkv7.engine.grammar import GrammarMasker
from rwkv7.engine.messages import (
    Cancel,
    Command,
    EngineOutput,
    EngineStats,
    Forget,
    GetStats,
    PrefillProgress,
    QueryResult,
    ReadState,
    Submit,
)
from rwkv7.engine.scheduler import Scheduler
from rwkv7.engine.state_io import StateIO
from rwkv7.engine.step import Step, StepOutput
from rwkv7.engine.update_pacing import UpdatePacer
from rwkv7.states.file_store import StateStore
from rwkv7.states.state_ref import TierUsage

log = logging.getLogger(__name__)

Inbox = SimpleQueue[Command | Callback]

_MASK_SECONDS = 0.0003  # most masks are ready by then, and their sequences join the next step
_CLOSING_SECONDS = 60  # for the prefill of the last replies into their sessions' states, which a CPU does slowly
_SHORTEST_WAIT = 0.01  # a write that is due may be waiting for a host slot


class EngineCore:
    def __init__(
        self, executor: Executor, store: StateStore | None, inbox: Inbox, report: Callable[[EngineOutput], None]
    ) -> None:
        self._executor, self._inbox, self._report = executor, inbox, report
        self._scheduler = scheduler = Scheduler(executor.config, executor.info.tokenizer.pieces, store is not None)
        self._state_io = store and StateIO(store, executor, scheduler, inbox.put)
        self._masker = GrammarMasker(executor.vocabulary, inbox.put, lambda *failed: report([scheduler.fail(*failed)]))
        self._in_flight: deque[tuple[Step, Callable[[], StepOutput]]] = deque()
        self._pacer = UpdatePacer()
        self._closing_by: float | None = None

    def run(self) -> None:
        """Serve until None arrives, and then until every durable state is in its file."""
        # A GPU is given its next step before the host looks at the last. A CPU has nothing to overlap with.
        ahead = 1 if self._executor.runs_ahead else 0
        try:
            with self._executor.active():
                while not self._has_closed():
                    step = self._scheduler.schedule()
                    if step:
                        self._launch(step)
                    idle = not self._in_flight
                    while len(self._in_flight) > (ahead if step else 0):
                        self._update(*self._in_flight.popleft())
                    self._take_messages(idle)
        finally:
            self._masker.close()
            if self._state_io:
                self._state_io.close()

    def _launch(self, step: Step) -> None:
        self._in_flight.append((step, self._executor.launch(step)))
        if self._state_io:
            self._state_io.start(step)

    def _update(self, step: Step, wait: Callable[[], StepOutput]) -> None:
        output = wait()
        following = self._in_flight[0][0] if self._in_flight else step
        growth = following.token_count / (step.token_count or 1)
        merge = not self._pacer.is_due(len(step.sampled), time.monotonic(), growth)
        updates = self._scheduler.update(step, output, merge)
        self._masker.advance(dict.fromkeys(step.sampled[row] for row in step.masks), self._scheduler.guesses_to_mask)
        prefilling = self._scheduler.prefill.sequences
        if prefilling and not merge:
            self._report(PrefillProgress({sequence.id: sequence.position for sequence in prefilling.values()}))
        if updates:
            self._report(updates)
        if step.masks:
            deadline = time.monotonic() + _MASK_SECONDS
            while self._masker.pending and time.monotonic() < deadline:
                self._take_one(max(deadline - time.monotonic(), 0))

    def _take_messages(self, idle: bool) -> None:
        if idle:
            due = self._scheduler.cache.seconds_to_next_write()
            self._take_one(None if due is None else max(due, _SHORTEST_WAIT))
        for _ in range(self._inbox.qsize()):
            self._handle(self._inbox.get())

    def _take_one(self, timeout: float | None) -> None:
        with contextlib.suppress(Empty):
            self._handle(self._inbox.get(timeout=timeout))

    def _handle(self, message: Command | Callback) -> None:
        match message:
            case Submit(requests):
                for request_id, request in requests.items():
                    sequence = self._scheduler.add(request_id, request)
                    if request.sampling.grammar is not None:
                        self._masker.add(sequence, request.sampling.grammar)
            case Cancel(request_id):
                self._scheduler.remove(request_id)
            case ReadState(query_id, state_ref):
                self._report(QueryResult(query_id, self._executor.read_state(state_ref, self._scheduler.cache)))
            case Forget(query_id, group):
                self._scheduler.forget(group)
                self._report(QueryResult(query_id, None))
            case GetStats(query_id, disk=True) if self._state_io:
                self._state_io.measure(partial(self._report_stats, query_id))
            case GetStats(query_id):
                self._report_stats(query_id, TierUsage(0, 0))
            case None:
                self._closing_by = self._closing_by or time.monotonic() + _CLOSING_SECONDS
            case callback:
                callback()

    def _report_stats(self, query_id: int, disk: TierUsage) -> None:
        admission, cache, size = self._scheduler.admission, self._scheduler.cache, self._executor.host.state_bytes
        device, host = (TierUsage(len(tier.slots) * size, tier.size * size) for tier in (cache.device, cache.host))
        slots = self._executor.config.max_sequences
        stats = EngineStats(len(admission.free_slots), slots, len(admission.waiting), device, host, disk)
        self._report(QueryResult(query_id, stats))

    def _has_closed(self) -> bool:
        """Once closing has begun, drop the work that saves no state, and return whether the rest is done."""
        if self._closing_by is None:
            return False
        scheduler = self._scheduler
        scheduler.keep_only_saves()
        if scheduler.sequences and time.monotonic() > self._closing_by:
            count = len(scheduler.sequences)
            log.warning("No time was left to save the states of %d sessions: their next turns rebuild them", count)
            for request_id in list(scheduler.sequences):
                scheduler.remove(request_id)
        scheduler.cache.flush()
        return scheduler.cache.all_written and not scheduler.sequences

"""The engine's own thread of work: take messages, plan a step, launch it, report the one before."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

from rwkv7.engine.background import Callback
from rwkv7.engine.executor import Executor
from rwkv7.engine.grammar import Guides
from rwkv7.engine.messages import Answer, Cancel, Command, Forget, Measure, Progress, ReadState, Report, Submit, Usage
from rwkv7.engine.scheduler import Scheduler
from rwkv7.engine.sequence import Job
from rwkv7.engine.state_io import Archive
from rwkv7.engine.step import Outcome, Step
from rwkv7.engine.update_pacing import Pace
from rwkv7.states.snapshot import Room
from rwkv7.states.store import StateStore

log = logging.getLogger(__name__)

Inbox = SimpleQueue[Command | Callback]

_MASK_SECONDS = 0.0003  # most masks are ready by then, and their jobs join the next step instead of sitting it out
_CLOSING_SECONDS = 60  # for reading the last replies into their sessions' states, which a CPU does slowly
_SHORTEST_WAIT = 0.01  # a write that is due may be waiting for a host slot


class EngineCore:
    def __init__(
        self, executor: Executor, folder: StateStore | None, inbox: Inbox, report: Callable[[Report], None]
    ) -> None:
        self._executor, self._inbox, self._report = executor, inbox, report
        self._scheduler = Scheduler(executor.limits, executor.info.tokenizer.pieces, has_files=folder is not None)
        self._archive = folder and Archive(folder, executor, self._scheduler, inbox.put)
        self._guides = Guides(executor.vocabulary, inbox.put, self._fail)
        self._under_way: deque[tuple[Step, Callable[[], Outcome]]] = deque()
        self._pace = Pace()
        self._closing_by: float | None = None

    def run(self) -> None:
        """Serve until None arrives, and then until every durable state is in its file."""
        # A GPU is given its next step before the host looks at the last. A CPU has nothing to overlap with.
        ahead = 1 if self._executor.runs_ahead else 0
        try:
            with self._executor.active():
                while not self._closed():
                    if step := self._scheduler.plan():
                        self._launch(step)
                    busy = bool(step or self._under_way)
                    while len(self._under_way) > (ahead if step else 0):
                        self._complete(*self._under_way.popleft())
                    self._take_messages(busy)
        finally:
            self._guides.close()
            if self._archive:
                self._archive.close()

    def _launch(self, step: Step) -> None:
        self._under_way.append((step, self._executor.launch(step)))
        if self._archive:
            self._archive.start(step)

    def _complete(self, step: Step, wait: Callable[[], Outcome]) -> None:
        outcome = wait()
        following = self._under_way[0][0] if self._under_way else step
        growth = following.tokens / (step.tokens or 1)
        merge = not self._pace.is_due(len(step.predicting), time.monotonic(), growth)
        updates = self._scheduler.complete(step, outcome, merge)
        if guided := {job: outcome.tokens[i] for i in step.masks if not (job := step.predicting[i]).ended}:
            self._guides.advance(guided)
        if not merge and (reading := self._scheduler.reading):
            self._report(Progress({job.id: job.position for job in reading.values()}))
        if updates:
            self._report(updates)
        if step.masks:
            deadline = time.monotonic() + _MASK_SECONDS
            while self._guides.pending and (left := deadline - time.monotonic()) > 0:
                self._take_one(left)

    def _take_messages(self, busy: bool) -> None:
        if not busy:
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
                    job = self._scheduler.add(request_id, request)
                    if (grammar := request.sampling.grammar) is not None:
                        self._guides.begin(job, grammar)
            case Cancel(request_id):
                self._scheduler.remove(request_id)
            case ReadState(call_id, snapshot):
                self._report(Answer(call_id, self._executor.read_state(snapshot, self._scheduler.cache)))
            case Forget(call_id, group):
                self._scheduler.forget(group)
                self._report(Answer(call_id, None))
            case Measure(call_id, disk=True) if self._archive:
                self._archive.measure(partial(self._report_usage, call_id))
            case Measure(call_id):
                self._report_usage(call_id, Room(0, 0))
            case None:
                self._closing_by = self._closing_by or time.monotonic() + _CLOSING_SECONDS
            case callback:
                callback()

    def _fail(self, job: Job, error: Exception) -> None:
        self._scheduler.remove(job.id)
        self._report([job.fail(error)])

    def _report_usage(self, call_id: int, disk: Room) -> None:
        scheduler, size = self._scheduler, self._executor.host.state_bytes
        device, host = (
            Room(len(t.slots) * size, t.size * size) for t in (scheduler.cache.device, scheduler.cache.host)
        )
        slots = self._executor.limits.sequences
        self._report(Answer(call_id, Usage(scheduler.free_slots, slots, len(scheduler.waiting), device, host, disk)))

    def _closed(self) -> bool:
        if self._closing_by is None:
            return False
        scheduler = self._scheduler
        scheduler.keep_only_saves()
        if time.monotonic() > self._closing_by and (unread := scheduler.jobs):
            log.warning(
                "No time was left to save the states of %d sessions: their next turns rebuild them", len(unread)
            )
            for job in unread:
                scheduler.remove(job.id)
        scheduler.cache.hurry()
        return scheduler.cache.all_written and not scheduler.jobs

"""Continuous batching: which job reads what in each step, and in which slot."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import chain

from rwkv7.engine.fair_queue import FairQueue
from rwkv7.engine.messages import EngineRequest, Update
from rwkv7.engine.parking import Parking
from rwkv7.engine.sequence import NOT_FINITE, Job
from rwkv7.engine.step import Limits, Outcome, Scoring, Search, Step
from rwkv7.errors import EngineError, StateMissing
from rwkv7.kernels.feed import SAMPLED, Feed
from rwkv7.states.cache import Move, Route, StateCache
from rwkv7.states.snapshot import Snapshot, StateKey

_OWN_TOKEN = (SAMPLED,)
# Any prompt, however short, slows a step of many streams by a third. So beside those, prompts gather for a few steps.
_STREAMS_PER_GATHERING_STEP, _MOST_GATHERING_STEPS = 48, 6
_MAX_PARKED_IN_A_STEP = 8  # each is a copy that the step waits for
_MAX_TAKING_TURNS = 64  # parked for time slices, which bounds the copies that a long queue costs each second


class Scheduler:
    """Plans a step without knowing the tokens of the one before, so the device never has to wait for the host.

    Steps are carried out in order. So a slot can be handed on, and a saved state looked up, as soon as that is planned.
    """

    def __init__(
        self,
        limits: Limits,
        pieces: Sequence[bytes],
        has_files: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self._limits = limits
        self._pieces = pieces
        self._free = list(range(limits.sequences))[::-1]
        self.cache = StateCache(range(limits.sequences, limits.sequences + limits.cached), limits.host, has_files)
        self._queue = FairQueue()
        self._parking = Parking(self.cache)
        self._savers: dict[StateKey, dict[int, Job]] = {}  # the jobs that were asked to save each state, by id
        self._searching: set[Job] = set()
        self._steps_since_reading = 0
        # By request id, oldest first.
        self.waiting: dict[int, Job] = {}
        self.reading: dict[int, Job] = {}
        self._running: dict[int, Job] = {}

    @property
    def free_slots(self) -> int:
        return len(self._free)

    @property
    def jobs(self) -> list[Job]:
        return [*self.waiting.values(), *self.reading.values(), *self._running.values()]

    def add(self, request_id: int, request: EngineRequest) -> Job:
        job = Job(request_id, request)
        for group in {snapshot.group for snapshot in job.saves if snapshot.durable}:
            for earlier in (*self.waiting.values(), *self.reading.values()):
                earlier.give_way(group)
        for key in job.promised:
            self._savers.setdefault(key, {})[job.id] = job
        job.since = self._clock()
        self.waiting[job.id] = job
        self._queue.enqueue(job)
        return job

    def remove(self, request_id: int) -> None:
        job = self.waiting.get(request_id) or self.reading.get(request_id) or self._running.get(request_id)
        if job is None:
            return
        job.ended = True
        if self.waiting.pop(job.id, None):
            self._queue.dequeue(job)
        else:
            self._vacate(job)
        if job in self._parking.parked:
            self._parking.discard(job)
        for key in job.promised:
            del self._savers[key][job.id]
            if not self._savers[key]:
                del self._savers[key]

    def forget(self, group: str) -> None:
        self.cache.forget(group)
        for job in self.jobs:
            job.forget(group)

    def keep_only_saves(self) -> None:
        """Remove every job but the reads that lead to a file, by their own state or by one that resumes from it."""
        needed: set[StateKey] = set()
        for job in sorted(self.jobs, key=lambda job: -job.id):  # a job waits only for earlier ones
            leads_to_file = self.cache.has_files and any(s.durable or s.key in needed for s in job.saves)
            if leads_to_file and not job.sampling.max_tokens:
                needed.update(snapshot.key for snapshot in job.resumes)
            else:
                self.remove(job.id)

    def plan(self) -> Step:
        """An empty step means that nothing can be done until something happens."""
        step = Step()
        self._admit(step)
        for job in self._running.values():
            if job.launched < job.sampling.max_tokens and not job.held:
                step.feeds.append(Feed(job.slot, job.position, _OWN_TOKEN))
                step.predict(job)
                job.position += 1
        self._steps_since_reading += 1
        if self.reading and not self._gathering(len(step.feeds)):
            self._share_reading(step)
            self._steps_since_reading = 0
        step.writes = self.cache.start_writes(step.saved)
        return step

    def complete(self, step: Step, outcome: Outcome, merge: bool = False) -> list[Update]:
        updates = [job.fail(StateMissing("the state to resume from is not cached")) for job in step.missing]
        for (job, _, _), scores in zip(step.scored, outcome.scores, strict=True):
            if job.prompt_logprobs is not None:
                job.prompt_logprobs += scores
            if not (job.ended or all(math.isfinite(score.logprob) for score in scores)):
                updates.append(self._fail(job))
        updates += [job.finish_reading() for job in step.read_only if not job.ended]
        logprobs = dict(zip(step.logged, outcome.logprobs, strict=True))
        for index, (job, token) in enumerate(zip(step.predicting, outcome.tokens, strict=True)):
            if job.ended:
                continue
            if (
                update := job.receive(token, self._pieces, logprobs.get(index), merge)
                if token >= 0
                else self._fail(job)
            ):
                updates.append(update)
        for update in updates:
            if update.finish_reason or update.error:
                self.remove(update.request_id)
        return updates

    def finish_search(self, search: Search, found: Snapshot | None) -> None:
        job = search.job
        self._searching.remove(job)
        self.cache.fill(search.slot, found if found in job.resumes else None)  # its group may have been erased
        absent = {snapshot for snapshot in search.snapshots if not found or snapshot.position > found.position}
        job.resumes = [s._replace(durable=False) if s in absent else s for s in job.resumes]

    def _fail(self, job: Job) -> Update:
        for snapshot in job.touched:
            self.cache.discard(snapshot)
        self.remove(job.id)
        return job.fail(EngineError(NOT_FINITE))

    def _admit(self, step: Step) -> None:
        """Give slots to waiting jobs, in the fair order. If none is free, park one that has more than its share."""
        if not self.waiting:
            return
        admitted: list[Job] = []
        displaced: list[Job] = []
        # Those that are parked come again, as they can take turns even when there is no room to park one more.
        for line in (self._queue.in_turn(), list(self._parking.parked)):
            for job in line:
                if job.slot >= 0 or not self._is_ready(job):
                    continue
                # The slots that are left are for those whose states are being loaded.
                if len(self._free) <= len(self._searching) and not self._displace(job, displaced, step):
                    break
                if self._start(job, step):
                    admitted.append(job)
        for job in displaced:
            self.waiting[job.id] = job
            self._queue.enqueue(job, first=True)
        for job in admitted:
            del self.waiting[job.id]
            self._queue.dequeue(job)

    def _is_ready(self, job: Job) -> bool:
        """Whether it waits for nothing but a slot. Waiting for a state that is about to be saved beats rereading."""
        if job.held or job in self._searching:
            return False
        if job in self._parking.parked:
            return job.launched == len(job.generated)  # the sampler is set up again from its tokens
        for snapshot in reversed(job.resumes):
            if snapshot in self.cache:
                break
            if self._is_promised(snapshot, job):
                return False
        return True

    def _is_promised(self, snapshot: Snapshot, job: Job) -> bool:
        """Whether an earlier job will save this state. One that waits in another call's line may never get to it."""
        for saver in self._savers.get(snapshot.key, {}).values():
            if saver.id >= job.id:
                break
            worth_the_wait = saver.slot >= 0 or saver.call == job.call or job.offset or not saver.sampling.max_tokens
            if worth_the_wait and any(other.key == snapshot.key for other in saver.saves):
                return True
        return False

    def _displace(self, claimant: Job, displaced: list[Job], step: Step) -> bool:
        """Park a job to free a slot for the claimant, if fairness asks for that and there is room."""
        if self._free or len(displaced) == _MAX_PARKED_IN_A_STEP:
            return False
        queue, parked, now = self._queue, len(self._parking.parked), self._clock()
        # The less a claimant has, the more of the room it may use. So some is left for a newcomer.
        room = turns = self._parking.capacity
        if claimant not in self._parking.parked and queue.owner_slots(claimant):
            room = room // 2 if queue.call_slots(claimant) else room * 3 // 4
            turns = _MAX_TAKING_TURNS
        elif claimant not in self._parking.parked:
            room -= 1  # to swap a parked state for a running one takes a spare slot
        if parked >= room:
            return False
        candidates = chain(queue.over_share(claimant), queue.out_of_time(claimant, now) if parked < turns else ())
        job = next((job for job in candidates if job.can_be_parked and job.slot not in step.taken), None)
        if job is None or not self._parking.park(job, step.restored):
            return False
        self._vacate(job)
        job.since = now
        displaced.append(job)
        return True

    def _vacate(self, job: Job) -> None:
        self.reading.pop(job.id, None)
        self._running.pop(job.id, None)
        self._queue.release(job)
        self._free.append(job.slot)
        job.slot = -1

    def _search(self, job: Job, best: Snapshot | None, step: Step) -> bool:
        """Whether a file may hold a longer state than `best`, in which case the job has to wait."""
        longer = [s for s in job.resumes if s.durable and (not best or s.position > best.position)]
        if not (longer and self.cache.has_files):
            return False
        if (slot := self.cache.take_host_slot()) is not None:
            self._searching.add(job)
            step.searches.append(Search(job, longer, slot))
        return True

    def _start(self, job: Job, step: Step) -> bool:
        """Put a job's state into a free slot. False if it has to be looked for in a file first, or is nowhere."""
        if job in self._parking.parked:
            self._occupy(job, step)
            self._parking.resume(job, step.restored)
            return True
        snapshot = next((snapshot for snapshot in reversed(job.resumes) if snapshot in self.cache), None)
        if self._search(job, snapshot, step):
            return False
        if job.offset and not snapshot:
            job.held = True  # until it is removed, when the step is complete
            step.missing.append(job)
            return False
        if snapshot:
            job.touched.append(snapshot)
            job.position = job.cached = snapshot.position
        while job.saves and job.saves[0].position < job.position:
            job.saves.popleft()
        self._occupy(job, step)
        if snapshot:
            self.cache.restore(snapshot, job.slot, step.restored)
        elif (job.initial or "") in self._limits.named:  # "" is a state that is merged into the checkpoint
            step.restored.append(Move(Route.ON_DEVICE, self._limits.named[job.initial or ""], job.slot))
        else:
            step.cleared.append(job.slot)
        return True

    def _occupy(self, job: Job, step: Step) -> None:
        job.slot, job.since = self._free.pop(), self._clock()
        self._queue.hold(job)
        step.taken.add(job.slot)
        if job.sampling.max_tokens:
            step.started.append(job)
        (self._running if job.launched else self.reading)[job.id] = job

    def _gathering(self, streams: int) -> bool:
        if self._steps_since_reading > min(streams // _STREAMS_PER_GATHERING_STEP, _MOST_GATHERING_STEPS):
            return False
        return sum(map(_unread, self.reading.values())) < self._limits.slice - streams

    def _share_reading(self, step: Step) -> None:
        """Short prompts go first, and the oldest is sure of a quarter of the step, so none starves."""
        budget = self._budget_beside(len(step.feeds)) if step.feeds else self._limits.rows
        oldest, *others = self.reading.values()
        jobs = sorted([oldest, *sorted(others, key=_unread)[: self._limits.prompts - 1]], key=_unread)
        cut = self._cut_to_a_graph(jobs, len(step.feeds), budget)
        budget -= (assured := min(oldest.unread, -(-budget // 4)))
        for job in jobs:
            if job is oldest:
                budget += assured
            if budget:
                budget -= self._read(job, min(budget, cut.get(job, budget)), step)

    def _budget_beside(self, streams: int) -> int:
        """The streams count towards the slice, because a larger step would be padded to the next graph."""
        size, unread = self._limits.slice, [job.unread for job in self.reading.values()]
        if sum(unread) > size >= 4 * max(unread):
            size *= 2  # a crowd of short prompts is soon over, and each is a stream that sits out every step
        return min(max(size - streams, size // 2), self._limits.rows - streams)

    def _cut_to_a_graph(self, jobs: list[Job], streams: int, budget: int) -> dict[Job, int]:
        """A shorter share for one job that only saves a state, if the step then fills a graph without padding."""
        savers = [job for job in jobs if job.saves and not job.sampling.max_tokens]
        if not (streams and savers) or (tokens := sum(job.readable for job in jobs)) >= budget:
            return {}
        fitting = max((size - streams for size in self._limits.sizes if size - streams <= tokens), default=0)
        share = savers[-1].readable - (tokens - fitting)
        worth_a_further_step = fitting >= self._limits.slice // 4
        return {savers[-1]: share} if share > 0 and worth_a_further_step else {}

    def _read(self, job: Job, most: int, step: Step) -> int:
        """Read up to the job's next saved state. States are copied after the forward pass, so that ends its share."""
        start = job.position
        while job.saves and job.saves[0].position == start and job.saves[0] in self.cache and job.unread:
            self.cache.save(job.saves.popleft(), job.slot, step.saved)
        end = min(start + most, job.saves[0].position if job.saves else job.end)
        while job.saves and job.saves[0].position == end:
            if self.cache.save(job.saves[0], job.slot, step.saved):
                job.touched.append(job.saves.popleft())
            elif job.sampling.max_tokens:
                job.saves.popleft()  # a reply does not wait for the disk
            else:
                break
        job.position = end
        done = not (job.unread or job.saves)
        predicts = done and job.sampling.max_tokens > 0
        if end > start:
            if job.prompt_logprobs is not None:
                step.scored.append(Scoring(job, len(step.feeds), job.tokens(start + 1, end + 1)))
            step.feeds.append(Feed(job.slot, start, job.tokens(start, end), predicts))
        if done:
            self._running[job.id] = self.reading.pop(job.id)
            if predicts:
                step.predict(job)
            else:
                step.read_only.append(job)
        return end - start


def _unread(job: Job) -> int:
    return job.unread

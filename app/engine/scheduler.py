"""Continuous batching: which job reads what in each step, and in which slot."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rwkv7.engine.job import Job
from rwkv7.engine.messages import Request, Update
from rwkv7.engine.state_cache import Prefix, StateCache
from rwkv7.kernels.feed import SAMPLED, Feed

_OWN_TOKEN = (SAMPLED,)


@dataclass(frozen=True)
class Limits:
    sequences: int  # slots for running jobs
    cached: int  # slots after those, for the state cache
    rows: int  # tokens in a step
    prompts: int  # prompts in a step
    slice: int  # prompt tokens in a step that streams are waiting for


@dataclass
class Step:
    """To be carried out in this order."""

    cleared: list[int] = field(default_factory=list)
    restored: list[tuple[int, int]] = field(default_factory=list)  # from slot, to slot
    started: list[Job] = field(default_factory=list)
    feeds: list[Feed] = field(default_factory=list)
    predicting: list[Job] = field(default_factory=list)  # those of the feeds that predict, in their order
    saved: list[tuple[int, int]] = field(default_factory=list)
    read_only: list[Job] = field(default_factory=list)  # jobs that generate nothing, and are done with this step


class Scheduler:
    """Plans a step without knowing the tokens of the one before, so the device never has to wait for the host.

    Steps are carried out in order. So a slot can be handed on, and a saved state looked up, as soon as that is planned.
    """

    def __init__(self, limits: Limits, pieces: Sequence[bytes]) -> None:
        self._limits = limits
        self._pieces = pieces
        self._free = list(range(limits.sequences))[::-1]
        self._cache = StateCache(range(limits.sequences, limits.sequences + limits.cached))
        # By request id, oldest first.
        self._waiting: dict[int, Job] = {}
        self._reading: dict[int, Job] = {}
        self._running: dict[int, Job] = {}

    @property
    def free_slots(self) -> int:
        return len(self._free)

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._reading or self._running)

    def add(self, request_id: int, request: Request) -> None:
        self._waiting[request_id] = Job(request_id, request)

    def remove(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        if job := self._reading.pop(request_id, None) or self._running.pop(request_id, None):
            job.ended = True
            self._free.append(job.slot)

    def plan(self) -> Step | None:
        step = Step()
        self._admit(step)
        for job in self._running.values():
            if job.launched < job.sampling.max_tokens:
                step.feeds.append(Feed(job.slot, job.position, _OWN_TOKEN))
                step.predicting.append(job)
                job.position += 1
                job.launched += 1
        if self._reading:
            self._share_reading(step)
        return step if step.feeds or step.started else None

    def complete(self, step: Step, tokens: Sequence[int]) -> list[Update]:
        """Take a step's tokens, in which a negative one marks a failure."""
        updates = [job.finish("length") for job in step.read_only if not job.ended]
        for job, token in zip(step.predicting, tokens, strict=True):
            if job.ended:
                continue
            if token >= 0:
                updates.append(job.receive(token, self._pieces))
                continue
            updates.append(job.fail())
            for prefix in job.touched:
                self._cache.discard(prefix)
        for update in updates:
            if update.finish_reason or update.error:
                self.remove(update.request_id)
        return updates

    def _admit(self, step: Step) -> None:
        if not (self._waiting and self._free):
            return
        promised = {prefix for job in self._reading.values() for prefix in job.saves}
        admitted = []
        for job in self._waiting.values():
            if not self._free:
                break
            best = next((p for p in reversed(job.resumes) if p in self._cache or p in promised), None)
            # Waiting for an earlier job's state is quicker than reading the same tokens beside it.
            if best is None or best in self._cache:
                self._start(job, best, step)
                admitted.append(job.id)
            if self._limits.cached:
                promised.update(job.saves)
        for request_id in admitted:
            del self._waiting[request_id]

    def _start(self, job: Job, prefix: Prefix | None, step: Step) -> None:
        job.slot = self._free.pop()
        if prefix:
            step.restored.append((self._cache.use(prefix), job.slot))
            job.touched.append(prefix)
            job.position = job.cached = prefix.length
        else:
            step.cleared.append(job.slot)
        while job.saves and (job.saves[0].length <= job.position or not self._limits.cached):
            job.saves.popleft()
        step.started.append(job)
        if job.unread:
            self._reading[job.id] = job
        else:
            self._running[job.id] = job
            step.read_only.append(job)

    def _share_reading(self, step: Step) -> None:
        """Short prompts go first, and the oldest is sure of a quarter of the step, so none starves."""
        budget = self._limits.rows - len(step.feeds)
        if step.feeds:
            budget = min(budget, self._limits.slice)
        oldest, *others = self._reading.values()
        budget -= (assured := min(oldest.unread, -(-budget // 4)))
        for job in sorted([oldest, *sorted(others, key=_unread)[: self._limits.prompts - 1]], key=_unread):
            if job is oldest:
                budget += assured
            if budget:
                budget -= self._read(job, budget, step)

    def _read(self, job: Job, most: int, step: Step) -> int:
        start = job.position
        job.position = end = min(start + most, job.saves[0].length if job.saves else len(job.prompt))
        predicts = not job.unread and job.sampling.max_tokens > 0
        step.feeds.append(Feed(job.slot, start, job.prompt[start:end], predicts))
        if job.saves and job.saves[0].length == end:
            job.touched.append(prefix := job.saves.popleft())
            if (slot := self._cache.add(prefix)) is not None:
                step.saved.append((job.slot, slot))
        if not job.unread:
            self._running[job.id] = self._reading.pop(job.id)
            (step.predicting if predicts else step.read_only).append(job)
            job.launched = int(predicts)
        return end - start


def _unread(job: Job) -> int:
    return job.unread

"""What the scheduler asks of the device in one step, and what comes back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rwkv7.engine.messages import Logprobs
from rwkv7.engine.sequence import Job
from rwkv7.kernels.feed import Feed
from rwkv7.states.cache import Move
from rwkv7.states.snapshot import Snapshot


@dataclass(frozen=True)
class Limits:
    sequences: int  # slots for running jobs
    cached: int  # slots after those, for the state cache
    host: int  # slots in host memory, for the same
    rows: int  # tokens in a step
    prompts: int  # prompts in a step
    slice: int  # tokens in a step that streams are waiting for
    named: Mapping[str, int] = field(default_factory=dict)  # the slots of the named states
    sizes: Sequence[int] = ()  # that a step's tokens are padded to, smallest first


class Scoring(NamedTuple):
    job: Job
    feed: int  # its index in the step
    targets: Sequence[int]  # the token after each of the feed's


class Search(NamedTuple):
    """Look for the longest of a job's states that has a file, and load it into a host slot."""

    job: Job
    snapshots: list[Snapshot]
    slot: int


@dataclass
class Step:
    """To be carried out in this order."""

    taken: set[int] = field(default_factory=set)  # the slots that change hands
    restored: list[Move] = field(default_factory=list)  # into those, and first out of them for a job that is parked
    cleared: list[int] = field(default_factory=list)
    started: list[Job] = field(default_factory=list)
    may_stop: list[Job] = field(default_factory=list)  # those that have just reached their `min_tokens`
    feeds: list[Feed] = field(default_factory=list)
    scored: list[Scoring] = field(default_factory=list)
    predicting: list[Job] = field(default_factory=list)  # those of the feeds that predict, in their order
    logged: list[int] = field(default_factory=list)  # the indices of those that want log-probabilities
    masks: dict[int, bytes] = field(default_factory=dict)  # by the same indices
    saved: list[Move] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
    writes: list[tuple[Snapshot, int]] = field(default_factory=list)  # from a host slot to a file
    read_only: list[Job] = field(default_factory=list)  # jobs that generate nothing, and are done with this step
    missing: list[Job] = field(default_factory=list)  # jobs whose history is in no cached state

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def tokens(self) -> int:
        return sum(len(feed.tokens) for feed in self.feeds)

    def predict(self, job: Job) -> None:
        if job.launched == job.sampling.min_tokens > 0:
            self.may_stop.append(job)
        if job.sampling.logprobs is not None:
            self.logged.append(len(self.predicting))
        if job.mask is not None:
            self.masks[len(self.predicting)], job.held = job.mask, True
        self.predicting.append(job)
        job.launched += 1


class Outcome(NamedTuple):
    tokens: Sequence[int]  # one for each job that predicts; a negative one marks a failure
    logprobs: Sequence[Logprobs] = ()  # one for each of `logged`
    scores: Sequence[list[Logprobs]] = ()  # one for each of `scored`

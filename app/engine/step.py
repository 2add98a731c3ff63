"""What the scheduler asks of the executor in one step, and what comes back."""

from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

from rwkv7.engine.initial_state import InitialState
from rwkv7.engine.messages import Logprobs, Readout, ReadoutTensors
from rwkv7.engine.sequence import Sequence
from rwkv7.engine.speculation.policy import StepCosts
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.states.cache import StateCopy
from rwkv7.states.state_ref import StateRef


class SpeculationConfig(NamedTuple):
    costs: StepCosts
    drafter_window: int = 0  # the positions that a drafter attends to, or 0 without one
    fixed_guesses: int | None = None  # in place of as many as pay

    @property
    def most_rows(self) -> int:
        return len(self.costs.rounds) - 1


@dataclass(frozen=True)
class SchedulerConfig:
    max_sequences: int  # each has a slot on the device
    device_cache_slots: int  # after those
    host_cache_slots: int
    max_step_tokens: int
    max_prefills: int  # in a step
    mixed_step_tokens: int  # the usual size of a step in which prefills run beside decodes
    tuned_slots: abc.Mapping[str, int] = field(default_factory=dict)  # by the state's name
    graph_sizes: abc.Sequence[int] = ()  # that a step's tokens are padded to, smallest first
    parking_slots: int = 8  # of host memory, after those of the state cache, so that no cache budget rules out parking
    speculation: SpeculationConfig | None = None


class ScoredChunk(NamedTuple):
    """A chunk of a prompt whose log-probabilities are wanted."""

    sequence: Sequence
    feed: int  # its index in the step
    skipped: int  # how many of the feed's first tokens are followed by none that is scored
    targets: abc.Sequence[int]  # the token after each of the others


class ReadoutChunk(NamedTuple):
    """A chunk of a prompt whose logits or hidden vectors are wanted."""

    sequence: Sequence
    feed: int
    readout: Readout


class DrafterChunk(NamedTuple):
    """The end of a feed, for the drafter to read."""

    feed: int
    position: int
    next_tokens: abc.Sequence[int]  # the one after each of its tokens. The last may be SAMPLED.


class StateLoad(NamedTuple):
    """Load the longest of these states that has a file into a host slot."""

    sequence: Sequence
    state_refs: list[StateRef]
    slot: int


@dataclass
class Step:
    """One forward pass, with the work before and after it. The fields are in the order of execution."""

    parked: list[Sequence] = field(default_factory=list)
    admitted: dict[int, Sequence] = field(default_factory=dict)  # by id
    copies_before: list[StateCopy] = field(default_factory=list)  # out of the slots of the parked, into the admitted
    cleared: list[int] = field(default_factory=list)  # slots that start from zeros
    uploads: dict[int, InitialState] = field(default_factory=dict)  # by slot
    may_stop: list[Sequence] = field(default_factory=list)  # those that have just reached their `min_tokens`
    feeds: list[Feed] = field(default_factory=list)
    is_round: bool = False  # its feeds are decodes with their guesses, and each of their tokens has a row of logits
    follows_round: bool = False  # that is still under way, so its positions count that round's every guess
    scored: list[ScoredChunk] = field(default_factory=list)
    readouts: list[ReadoutChunk] = field(default_factory=list)
    sampled: list[Sequence] = field(default_factory=list)  # one for each row of logits
    logprob_rows: list[int] = field(default_factory=list)
    masks: dict[int, bytes] = field(default_factory=dict)  # by row
    drafter_chunks: abc.Sequence[DrafterChunk] = ()  # of a round, it reads the rows that are kept
    drafts: int = 0  # the guesses that it then makes for each sequence
    copies_after: list[StateCopy] = field(default_factory=list)  # into the cache, and from its device tier to the host
    loads: list[StateLoad] = field(default_factory=list)
    writes: list[tuple[StateRef, int]] = field(default_factory=list)  # from a host slot to a file
    prefill_only: list[Sequence] = field(default_factory=list)  # they generate nothing, and end with this step
    missing: list[Sequence] = field(default_factory=list)  # their history is in no cached state

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def token_count(self) -> int:
        return sum([len(feed.tokens) for feed in self.feeds])

    def sample(self, sequences: list[Sequence]) -> None:
        """Ask for a token for each, from the next rows of logits."""
        for row, sequence in enumerate(sequences, len(self.sampled)):
            sampling = sequence.sampling
            if sampling.min_tokens and sequence.scheduled == sampling.min_tokens:
                self.may_stop.append(sequence)
            if sampling.logprobs is not None:
                self.logprob_rows.append(row)
            if sequence.mask is not None:
                self.masks[row] = sequence.mask
                sequence.blocked = True
            sequence.scheduled += 1
        self.sampled += sequences


class StepOutput(NamedTuple):
    tokens: abc.Sequence[int]  # one for each of `sampled`; DISCARDED, or else negative if its logits were not finite
    logprobs: abc.Sequence[Logprobs] = ()  # one for each of `logprob_rows`
    prompt_logprobs: abc.Sequence[list[Logprobs]] = ()  # one for each of `scored`
    tensors: abc.Sequence[ReadoutTensors] = ()  # one for each of `readouts`

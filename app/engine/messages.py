"""What goes into the engine and what comes out. All of it is plain data that can cross a process boundary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from rwkv7.engine.initial_state import InitialState
from rwkv7.sampling_params import Sampling
from rwkv7.states.state_ref import StateRef, TierUsage
from rwkv7.weights.base_model import BaseModelRecord
from rwkv7.weights.shape import ModelShape
from rwkv7.weights.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


class Readout(NamedTuple):
    """The model's own output, for a request that generates nothing."""

    kind: Literal["logits", "hidden", "logprobs"]
    all_tokens: bool = False  # a row for each token of the prompt, and not only for the last
    candidates: Sequence[int] = ()  # the tokens whose "logprobs" are wanted
    state: bool = False  # the state after the prompt too


class ReadoutTensors(NamedTuple):
    """What a `Readout` gives for one chunk of a prompt."""

    rows: NDArray[Any]  # in float32
    state: Mapping[str, NDArray[Any]]  # empty before the last chunk


@dataclass(frozen=True)
class EngineRequest:
    """Prefill `prompt`, then generate. With `max_tokens` 0 it is only a prefill, and the prompt may be empty.

    Attributes:
        offset: Tokens before `prompt` that were not sent. If no state covers them, it ends with `StateMissing`.
        resume: States to look for. The longest that is cached, or that an earlier request is about to save, is not
            read again.
        save: States to cache on the way. Each ends a chunk of the prefill.
        initial: The state to start from in place of zeros, or the name of one that was loaded with the model.
        score_prompt: Report the prompt's log-probabilities, for which all of it is read.
        score_last: Report those of only this many of its last tokens.
        continuation: Tokens that follow the prompt, in a request that generates nothing. Report the log-probabilities
            of all but the first, which can be had without a request of its own.
        merge_updates: Under load, an update may hold several tokens, which spares the caller most of its work.
        owner, call: Slots are shared fairly between owners, and then between the calls of each. The requests of one
            call, such as its `n` choices, have the same number. None is a call of its own.
    """

    prompt: Sequence[int]
    sampling: Sampling
    offset: int = 0
    resume: tuple[StateRef, ...] = ()
    save: tuple[StateRef, ...] = ()
    initial: InitialState | str | None = None
    score_prompt: bool = False
    score_last: int = 0
    continuation: Sequence[int] = ()
    readout: Readout | None = None
    merge_updates: bool = False
    owner: str = ""
    call: int | None = None


class Logprobs(NamedTuple):
    """A token's log-probability as the model gives it, before penalties, biases, grammar and temperature."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens, best first


class Update(NamedTuple):
    """What one step added to one request. Its last update has a `finish_reason` or an `error`."""

    request_id: int
    token: int | None  # None if the request ends without generating one
    text: str  # whole characters, held back while they could still become a stop string
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # the tokens that were not read, `offset` included
    error: Exception | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # in the first update; the first token that is read has none
    earlier_tokens: Sequence[int] = ()  # if updates were merged: the tokens before `token`. `text` is that of all.
    tensors: ReadoutTensors | None = None
    guesses: tuple[int, int] | None = None  # in the last update of a round: how many were accepted, and rejected


class PrefillProgress(NamedTuple):
    positions: dict[int, int]  # of the requests in prefill, by id


class EngineStats(NamedTuple):
    free_slots: int
    slots: int
    waiting: int
    device: TierUsage
    host: TierUsage
    disk: TierUsage


class Submit(NamedTuple):
    requests: dict[int, EngineRequest]  # by id


class Cancel(NamedTuple):
    request_id: int


class ReadState(NamedTuple):
    query_id: int
    state_ref: StateRef


class Forget(NamedTuple):
    query_id: int
    group: str


class GetStats(NamedTuple):
    query_id: int
    disk: bool = True  # which can take long


class QueryResult(NamedTuple):
    query_id: int
    value: object


Command = Submit | Cancel | ReadState | Forget | GetStats | None  # None stops the engine
EngineOutput = list[Update] | PrefillProgress | QueryResult


class ModelInfo(NamedTuple):
    name: str
    origin: str  # the full name of its file or repository
    tokenizer: Tokenizer
    shape: ModelShape
    fingerprint: str  # of the weights, in the precision that they run in
    states: Mapping[str, str]  # each tuned state's digest, by name
    state_shapes: Mapping[str, tuple[int, ...]]  # of the tensors of the largest state, by name, in the layout's order
    rings: Sequence[str]  # those of them that have an entry for each token, in the last axis but one, until it is full
    ring_bytes: int  # that those take at most
    base_model: BaseModelRecord  # what a tuned state's record has to match
    precision: str  # of the weights
    device: str

    def shapes_after(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """Return the shapes of a state that has read so many tokens."""
        shapes = dict(self.state_shapes)
        for name in self.rings:
            *outer, capacity, size = shapes[name]
            shapes[name] = (*outer, min(tokens, capacity), size)
        return shapes

"""Each slot's sampling settings on the device, and the graph that samples."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from rwkv7.engine.messages import END_OF_TEXT
from rwkv7.engine.sequence import Job
from rwkv7.kernels.sample import FAINTEST, IN_PROMPT, SamplerState, Settings
from rwkv7.model.runner import Runner
from rwkv7.model.transfer import to_device

_COLDEST = 1e-5  # a lower temperature is greedy
# Both are finite, because the kernel takes an infinite logit for a failure. A grammar that allows only the end wins.
_FORBIDDEN = -1e30  # by a grammar
_TOO_EARLY = -1e20  # a stop token before `min_tokens`


class Sampler:
    """Chooses among the first `vocab` tokens: a model's further rows have no text."""

    def __init__(self, runner: Runner, vocab: int) -> None:
        self._runner, self._vocab = runner, vocab
        self._backend, self._device = runner.network.backend, runner.network.backend.device
        slots, columns = len(runner.logits), runner.logits.stride(0)
        self._state = SamplerState(
            settings=torch.zeros(slots, len(Settings._fields), device=self._device),
            seeds=torch.zeros(slots, 4, dtype=torch.int32, device=self._device),
            counts=torch.empty(slots, columns, device=self._device),
            biases=torch.empty(slots, columns, device=self._device),
            sampled=runner.pool.sampled,
        )
        self._bits = 1 << torch.arange(8, dtype=torch.uint8, device=self._device)
        self.tokens = torch.zeros(slots, dtype=torch.int32, device=self._device)
        # Takes the runner's number of logit rows, and fills `tokens`.
        self.sample = self._backend.capture(self._sample, runner.logit_sizes)

    def start(self, jobs: Sequence[Job]) -> None:
        """Set up the slots of sequences that are new, or that come back from being parked."""
        state, device = self._state, self._device
        slots = to_device([job.slot for job in jobs], torch.int64, device)
        state.settings.index_copy_(0, slots, to_device(list(map(self._settings, jobs)), torch.float32, device))
        state.seeds.index_copy_(0, slots, to_device(list(map(_seed, jobs)), torch.int32, device))
        state.counts.index_fill_(0, slots, 0)
        for job in jobs:
            if _is_biased(job):
                self.set_biases(job, may_stop=len(job.generated) >= job.sampling.min_tokens)
            if job.generated or job.sampling.repetition_penalty != 1:
                self._put(state.counts[job.slot], _counts(job))
            if job.generated:
                state.sampled[job.slot].fill_(job.generated[-1])

    def set_biases(self, job: Job, *, may_stop: bool) -> None:
        """Write a sequence's `logit_bias`, and bar its stop tokens unless it `may_stop`."""
        barred = {} if may_stop else dict.fromkeys(job.stop_tokens, _TOO_EARLY)
        self._put(self._state.biases[job.slot].zero_(), {**job.sampling.logit_bias, **barred})

    def restrict(self, masks: Mapping[int, bytes]) -> None:
        """In these rows of the logits, leave only the tokens whose bit is set."""
        logits = self._runner.logits[:, : self._vocab]
        rows = to_device(list(masks), torch.int64, self._device)
        stacked = np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()])
        packed = to_device(stacked, torch.uint8, self._device)
        forbidden = (packed[:, :, None] & self._bits).flatten(1)[:, : self._vocab] == 0
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(forbidden, _FORBIDDEN))

    def _put(self, row: torch.Tensor, values: Mapping[int, float]) -> None:
        tokens = to_device(list(values), torch.int64, self._device)
        row.index_copy_(0, tokens, to_device(list(values.values()), torch.float32, self._device))

    def _settings(self, job: Job) -> Settings:
        sampling = job.sampling
        greedy = sampling.temperature < _COLDEST or sampling.top_k == 1 or sampling.top_p < 1e-9
        return Settings(
            temperature=0 if greedy else sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k if 0 < sampling.top_k < self._vocab else self._vocab,
            min_p=sampling.min_p,
            presence=sampling.presence_penalty,
            frequency=sampling.frequency_penalty,
            decay=sampling.penalty_decay,
            repetition=sampling.repetition_penalty,
            biased=_is_biased(job),
        )

    def _sample(self, rows: int) -> None:
        logits, slots = self._runner.logits[:rows], self._runner.logit_slots[:rows]
        self._backend.sample(logits, self._vocab, slots, self._state, self.tokens)


def _is_biased(job: Job) -> bool:
    return bool(job.sampling.logit_bias or job.sampling.min_tokens)


def _seed(job: Job) -> list[int]:
    """Return a row of `SamplerState.seeds`."""
    halves = [((job.seed >> shift) + 2**31) % 2**32 - 2**31 for shift in (0, 32)]
    return [*halves, len(job.generated), 0]


def _counts(job: Job) -> dict[int, float]:
    """Return the counts that the kernel would hold after the sequence's tokens so far."""
    counts = {}
    if job.sampling.repetition_penalty != 1:
        counts = dict.fromkeys(np.bincount(job.prompt).nonzero()[0].tolist(), IN_PROMPT)
        counts.pop(END_OF_TEXT, None)  # it opens nearly every prompt, and a penalty would keep replies from ending
    if job.generated:
        ages = np.arange(len(job.generated))[::-1]
        totals = np.bincount(job.generated, float(np.float32(job.sampling.penalty_decay)) ** ages).clip(FAINTEST)
        counts |= {token: float(totals[token]) for token in set(job.generated)}
    return counts

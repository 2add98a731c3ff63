"""Each slot's sampling settings on the device, and the graph that samples."""

import secrets
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from rwkv7.engine.job import Job
from rwkv7.engine.params import Sampling
from rwkv7.kernels.sample import SamplerState, sample, sample_plain
from rwkv7.model.graphs import Graphs
from rwkv7.model.runner import Runner
from rwkv7.model.transfer import to_device

_COLDEST = 1e-5  # a lower temperature is greedy
_FORBIDDEN = -1e30  # the sampler takes an infinite logit for a failure


class Sampler:
    """Chooses among the first `vocab` tokens: a model's further rows have no text."""

    def __init__(self, runner: Runner, vocab: int) -> None:
        placement, slots, columns = runner.network.placement, len(runner.logits), runner.logits.stride(0)
        self._runner, self._vocab, self._card, self._device = runner, vocab, placement.card, placement.device
        self._state = SamplerState(
            settings=torch.zeros(slots, 8, device=self._device),
            seeds=torch.zeros(slots, 4, dtype=torch.int32, device=self._device),
            counts=torch.empty(slots, columns, device=self._device),
            biases=torch.empty(slots, columns, device=self._device),
            sampled=runner.pool.sampled,
        )
        self._bits = 1 << torch.arange(8, dtype=torch.uint8, device=self._device)
        self.tokens = torch.zeros(slots, dtype=torch.int32, device=self._device)
        self.sample = Graphs(self._sample)  # takes the runner's number of logit rows, and fills `tokens`
        if self._card and placement.on_gpu:
            self.sample.capture(runner.logit_sizes)

    def start(self, jobs: Sequence[Job]) -> None:
        state, device = self._state, self._device
        slots = to_device([job.slot for job in jobs], torch.int64, device)
        state.settings.index_copy_(
            0, slots, to_device([self._settings(j.sampling) for j in jobs], torch.float32, device)
        )
        state.seeds.index_copy_(0, slots, to_device([_seed(job.sampling) for job in jobs], torch.int32, device))
        state.counts.index_fill_(0, slots, 0)
        for job in jobs:
            if bias := job.sampling.logit_bias:
                tokens = to_device(list(bias), torch.int64, device)
                state.biases[job.slot].zero_().index_copy_(
                    0, tokens, to_device([*bias.values()], torch.float32, device)
                )

    def restrict(self, masks: Mapping[int, bytes]) -> None:
        """In these rows of the logits, leave only the tokens whose bit is set."""
        rows, logits = to_device(list(masks), torch.int64, self._device), self._runner.logits[:, : self._vocab]
        packed = to_device(
            np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()]), torch.uint8, self._device
        )
        forbidden = (packed[:, :, None] & self._bits).flatten(1)[:, : self._vocab] == 0
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(forbidden, _FORBIDDEN))

    def _settings(self, s: Sampling) -> list[float]:
        greedy = s.temperature < _COLDEST or s.top_k == 1 or s.top_p < 1e-9
        top_k = s.top_k if 0 < s.top_k < self._vocab else self._vocab
        penalties = [s.presence_penalty, s.frequency_penalty, s.penalty_decay]
        return [0 if greedy else s.temperature, s.top_p, top_k, *penalties, len(s.logit_bias), 0]

    def _sample(self, rows: int) -> None:
        run = sample if self._card else sample_plain
        run(self._runner.logits[:rows], self._vocab, self._runner.logit_slots[:rows], self._state, self.tokens)


def _seed(sampling: Sampling) -> list[int]:
    seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed)
    return [((seed >> shift) + 2**31) % 2**32 - 2**31 for shift in (0, 32)] + [0, 0]

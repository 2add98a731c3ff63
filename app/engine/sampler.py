"""Each slot's sampling settings on the device, and the graph that samples."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from rwkv7.engine.sequence import Sequence
from rwkv7.kernels.sample import FAINTEST, IN_PROMPT, SamplerState, Settings
from rwkv7.model.runner import Runner
from rwkv7.model.transfer import to_device
from rwkv7.model.verifier import Verifier
from rwkv7.weights.tokenizer import END_OF_TEXT

_MIN_TEMPERATURE = 1e-5  # a lower temperature is greedy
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

    def for_rounds(self, verifier: Verifier, out: torch.Tensor) -> Callable[[int], None]:
        """Return what `sample` is to plain steps: it takes the verifier's number of rows, and fills `out`."""
        return self._backend.capture(partial(self._sample_round, verifier, out), verifier.sizes)

    def start(self, sequences: list[Sequence]) -> None:
        """Set up the slots of sequences that are new, or that come back from being parked."""
        if not sequences:
            return
        state, device = self._state, self._device
        slots = to_device([sequence.slot for sequence in sequences], torch.int64, device)
        state.settings.index_copy_(0, slots, to_device(list(map(self._settings, sequences)), torch.float32, device))
        state.seeds.index_copy_(0, slots, to_device(list(map(_seed, sequences)), torch.int32, device))
        state.counts.index_fill_(0, slots, 0)
        for sequence in sequences:
            if _is_biased(sequence):
                self.set_biases(sequence, may_stop=len(sequence.generated) >= sequence.sampling.min_tokens)
            if counts := _counts(sequence):
                self._put(state.counts[sequence.slot], counts)
            if sequence.generated:
                state.sampled[sequence.slot].fill_(sequence.generated[-1])

    def set_biases(self, sequence: Sequence, *, may_stop: bool) -> None:
        """Write a sequence's `logit_bias`, and bar its stop tokens unless it `may_stop`."""
        barred = {} if may_stop else dict.fromkeys(sequence.stop_tokens, _TOO_EARLY)
        self._put(self._state.biases[sequence.slot].zero_(), {**sequence.sampling.logit_bias, **barred})

    def restrict(self, logits: torch.Tensor, masks: Mapping[int, bytes]) -> None:
        """In these rows of the logits, leave only the tokens whose bit is set."""
        logits = logits[:, : self._vocab]
        rows = to_device(list(masks), torch.int64, self._device)
        stacked = np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()])
        packed = to_device(stacked, torch.uint8, self._device)
        forbidden = (packed[:, :, None] & self._bits).flatten(1)[:, : self._vocab] == 0
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(forbidden, _FORBIDDEN))

    def _put(self, row: torch.Tensor, values: Mapping[int, float]) -> None:
        tokens = to_device(list(values), torch.int64, self._device)
        row.index_copy_(0, tokens, to_device(list(values.values()), torch.float32, self._device))

    def _settings(self, sequence: Sequence) -> Settings:
        sampling = sequence.sampling
        greedy = sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1 or sampling.top_p < 1e-9
        return Settings(
            temperature=0 if greedy else sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k if 0 < sampling.top_k < self._vocab else self._vocab,
            min_p=sampling.min_p,
            presence=sampling.presence_penalty,
            frequency=sampling.frequency_penalty,
            decay=sampling.penalty_decay,
            repetition=sampling.repetition_penalty,
            biased=_is_biased(sequence),
        )

    def _sample(self, rows: int) -> None:
        logits, slots = self._runner.logits[:rows], self._runner.logit_slots[:rows]
        self._backend.sample(logits, self._vocab, slots, self._state, self.tokens)

    def _sample_round(self, verifier: Verifier, out: torch.Tensor, rows: int) -> None:
        self._backend.sample_round(verifier.logits[:rows], self._vocab, verifier.rows.first(rows), self._state, out)


def _is_biased(sequence: Sequence) -> bool:
    return bool(sequence.sampling.logit_bias or sequence.sampling.min_tokens)


def _seed(sequence: Sequence) -> list[int]:
    """Return a row of `SamplerState.seeds`."""
    halves = [((sequence.seed >> shift) + 2**31) % 2**32 - 2**31 for shift in (0, 32)]
    return [*halves, len(sequence.generated), 0]


def _counts(sequence: Sequence) -> dict[int, float]:
    """Return the counts that the kernel would hold after the sequence's tokens so far."""
    sampling, counts = sequence.sampling, {}
    if sampling.repetition_penalty != 1:
        counts = dict.fromkeys(np.bincount(sequence.request.prompt).nonzero()[0].tolist(), IN_PROMPT)
        counts.pop(END_OF_TEXT, None)  # it opens nearly every prompt, and a penalty would keep replies from ending
    if sequence.generated and (
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    ):
        ages = np.arange(len(sequence.generated))[::-1]
        totals = np.bincount(sequence.generated, float(np.float32(sampling.penalty_decay)) ** ages).clip(FAINTEST)
        counts |= {token: float(totals[token]) for token in set(sequence.generated)}
    return counts

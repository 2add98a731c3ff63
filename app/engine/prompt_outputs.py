"""What a step tells about the prompts that it has read: their log-probabilities, logits and hidden vectors.

Both classes only queue work. Call `result` once the device has done it.
"""

from itertools import islice

import torch

from rwkv7.engine.logprobs import LOGPROB_ROWS, PendingLogprobs
from rwkv7.engine.messages import Logprobs, ReadoutTensors
from rwkv7.engine.step import ReadoutChunk, Step
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.runner import Runner
from rwkv7.model.transfer import to_device


class PendingScores:
    """The log-probabilities of all scored chunks. They share the head's products, since many have only a few tokens."""

    def __init__(self, runner: Runner, step: Step, vocab: int) -> None:
        self._lengths = [len(chunk.targets) for chunk in step.scored]
        rows: list[int] = []
        targets: list[int] = []
        counts: list[int] = []
        for sequence, feed, skipped, tokens in step.scored:
            first = runner.last_rows[feed] + 1 - len(step.feeds[feed].tokens) + skipped
            rows += range(first, first + len(tokens))
            targets += tokens
            counts += [sequence.sampling.logprobs or 0] * len(tokens)
        row_index, target_index = to_device([rows, targets], torch.int64, runner.pool.device)
        tables = (runner.logits_at(part).log_softmax(1) for part in row_index.split(LOGPROB_ROWS))
        self._logprobs = PendingLogprobs(tables, target_index, vocab, counts)

    def result(self) -> list[list[Logprobs]]:
        logprobs = iter(self._logprobs.result())
        return [list(islice(logprobs, length)) for length in self._lengths]


class PendingTensors:
    """One chunk's `Readout`."""

    def __init__(self, runner: Runner, feed: Feed, chunk: ReadoutChunk) -> None:
        readout, end = chunk.readout, runner.last_rows[chunk.feed] + 1
        rows = slice(end - (len(feed.tokens) if readout.all_tokens else 1), end)
        values = runner.hidden_at(rows) if readout.kind == "hidden" else runner.logits_at(rows)
        if readout.kind == "logprobs":
            values = values.log_softmax(1).index_select(1, to_device(readout.candidates, torch.int64, values.device))
        self._rows = _to_host(values)
        views = runner.pool.views(feed.slot) if readout.state else {}
        self._state = {name: _to_host(view) for name, view in views.items()}

    def result(self) -> ReadoutTensors:
        return ReadoutTensors(self._rows.numpy(), {name: tensor.numpy() for name, tensor in self._state.items()})


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().to("cpu", non_blocking=True, copy=True)

"""How well a model predicts a text, and how far quantising moves its predictions."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from rwkv7.engine.executor import Executor
from rwkv7.engine.logprobs import LOGPROB_ROWS
from rwkv7.engine.sequence import NOT_FINITE
from rwkv7.errors import EngineError, PromptTooLong, RequestError
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.errors import LoadError
from rwkv7.weights.tokenizer import END_OF_TEXT

log = logging.getLogger(__name__)

_PASS = 1024  # tokens


class Evaluation:
    """Reads a text as one document. Both models go through it side by side, so no prediction has to be kept.

    With a tuned state among the options, they start from it. As in serving and tuning, no token 0 follows that state,
    so the text's first token is read but not predicted.
    """

    def __init__(self, options: EngineOptions, text: str, max_tokens: int | None) -> None:
        options = replace(options, speculate="off", max_batch=1, device_cache=0, host_cache=0)
        self._models = [Executor(options)]
        self._state = options.states[0][0] if options.states else None
        if self._state is None and "" in self._models[0].info.states:
            log.warning("The tuned state that is merged into the checkpoint is left out: this measures the weights.")
        exact = _unquantized(options, self._models[0].backend.on_gpu) if options.quantize else None
        if exact:
            self._models.append(exact)
        tokenizer = self._models[0].info.tokenizer
        tokens = tokenizer.encode(text)[:max_tokens]
        self._first, *self._tokens = tokens if self._state else [END_OF_TEXT, *tokens]
        if not self._tokens:
            raise RequestError("With a tuned state, the text needs at least two tokens.")
        limit = self._models[0].info.shape.context_length
        if limit and len(self._tokens) > limit:
            raise PromptTooLong(
                f"The text has {len(self._tokens):,} tokens, and this model reads {limit:,}: "
                f"give --max-tokens {limit}, or a sliding --attention-window."
            )
        self._bytes = sum(len(tokenizer.pieces[token]) for token in self._tokens)
        self._done = 0

    def progress(self) -> tuple[int, int]:
        return self._done, len(self._tokens)

    def run(self) -> dict[str, float]:
        count, losses = len(self._tokens), [0.0] * len(self._models)
        divergence, agreements = 0.0, 0
        inputs = [self._first, *self._tokens[:-1]]
        for tables in zip(*(_predictions(model, inputs, self._state) for model in self._models), strict=True):
            table, *others = (table.to(tables[0].device) for table in tables)
            targets = torch.tensor(self._tokens[self._done : self._done + len(table)], device=table.device)[:, None]
            for index, each in enumerate([table, *others]):
                losses[index] -= float(each.gather(1, targets).sum())
            if not all(map(math.isfinite, losses)):
                raise EngineError(f"Near token {self._done:,}, {NOT_FINITE}.")
            for exact in others:
                divergence += float((exact.exp() * (exact - table)).sum())
                agreements += int((exact.argmax(1) == table.argmax(1)).sum())
            self._done += len(table)

        figures: dict[str, float] = {"tokens": count, "bytes": self._bytes}
        for prefix, loss in zip(("", "unquantized_"), losses, strict=False):
            figures[f"{prefix}perplexity"] = math.exp(loss / count)
            figures[f"{prefix}bits_per_byte"] = loss / math.log(2) / self._bytes
        if len(self._models) > 1:
            figures |= {"kl_divergence": divergence / count, "top_1_agreement": agreements / count}
        return figures


def _unquantized(options: EngineOptions, on_gpu: bool) -> Executor | None:
    with suppress(LoadError):  # the same files have just loaded, so it is the memory
        return Executor(replace(options, quantize=None))
    if on_gpu:
        log.warning("The unquantized model does not fit on the GPU, so it runs on the CPU. --max-tokens shortens that.")
        return _unquantized(replace(options, device="cpu"), on_gpu=False)
    log.warning("The unquantized model does not fit in the host's free memory, so there is no comparison with it.")
    return None


def _predictions(model: Executor, inputs: Sequence[int], state: str | None) -> Iterator[torch.Tensor]:
    """Yield the log-probabilities after each input, ROWS tokens at a time."""
    runner = model.runner
    size = min(_PASS, runner.capacity.rows)  # a multiple of ROWS
    with model.active():
        if state:
            runner.pool.copy({0: model.config.tuned_slots[state]})
        else:
            runner.pool.clear([0])
    for start in range(0, len(inputs), size):
        piece = inputs[start : start + size]
        with model.active():
            runner.forward([Feed(0, start, piece, predict=False)])
        for at in range(0, len(piece), LOGPROB_ROWS):
            with model.active():
                table = runner.logits_at(slice(at, min(at + LOGPROB_ROWS, len(piece)))).log_softmax(1)
            yield table

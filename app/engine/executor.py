"""Loading a model onto its device, and carrying out the scheduler's steps there."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

import torch

from rwkv7.engine.messages import ModelInfo
from rwkv7.engine.options import EngineOptions
from rwkv7.engine.sampler import Sampler
from rwkv7.engine.scheduler import Limits, Step
from rwkv7.model.loader import load_network
from rwkv7.model.memory import free_memory, plan_memory
from rwkv7.model.placement import choose_device, choose_dtype, place
from rwkv7.model.runner import Runner
from rwkv7.model.state import StatePool
from rwkv7.model.transfer import double_buffer
from rwkv7.weights.errors import LoadError
from rwkv7.weights.source import open_model

log = logging.getLogger(__name__)

_MOST_SEQUENCES = 8192


class Executor:
    def __init__(self, options: EngineOptions) -> None:
        batch = options.max_batch
        if batch is not None and not (isinstance(batch, int) and 1 <= batch <= _MOST_SEQUENCES):
            raise LoadError(f"The largest batch must be a whole number from 1 to {_MOST_SEQUENCES}, not {batch!r}.")
        device = choose_device(options.device)
        dtypes = choose_dtype(options.dtype), choose_dtype(options.state_dtype)
        source = open_model(options.model, options.tokenizer, str(device))
        shape = source.checkpoint.shape
        log.info("Loading %s: %d layers of width %d", source.name, shape.layers, shape.width)
        self.placement = placement = place(shape, device, *dtypes)
        plan = plan_memory(shape, placement, free_memory(device), batch)
        self.info = ModelInfo(source.name, source.origin, source.tokenizer, shape.vocab)
        rows = plan.rows
        try:
            with placement.current():
                network = load_network(source.checkpoint, placement)
                loaded = time.monotonic()
                self.runner = Runner(
                    network, StatePool(shape, placement, plan.sequences + plan.cached), plan.sequences, rows
                )
                self._sampler = Sampler(self.runner, min(len(source.tokenizer.pieces), shape.vocab))
        except torch.OutOfMemoryError:
            raise LoadError(f"{device} ran out of memory: lower --max-batch, or choose a smaller model.") from None
        # A quarter of a full step keeps the matrix products efficient, and the streams' pauses short.
        self.limits = Limits(plan.sequences, plan.cached, rows, self.runner.capacity.prompts, slice=rows // 4)
        self._results = double_buffer(plan.sequences, device)
        log.info("Ready %.1f s after loading, with batches of up to %d", time.monotonic() - loaded, plan.sequences)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """What a thread needs in order to launch."""
        with self.placement.current(), torch.inference_mode():
            yield

    def launch(self, step: Step) -> Callable[[], list[int]]:
        """Queue a step, and return a function that waits for its tokens. At most two may be under way."""
        pool = self.runner.pool
        if step.cleared:
            pool.clear(step.cleared)
        for source, target in step.restored:
            pool.copy(source, target)
        if step.started:
            self._sampler.start(step.started)
        if step.feeds and (rows := self.runner.forward(step.feeds)):
            self._sampler.sample(rows)
        count, result = len(step.predicting), next(self._results)
        result.download(self._sampler.tokens[:count])
        for source, target in step.saved:
            pool.copy(source, target)
        return lambda: result.wait()[:count].tolist()

"""Loading a model onto its device, and carrying out the scheduler's steps there."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

import torch

from rwkv7.engine.grammar import index_vocabulary
from rwkv7.engine.logprobs import ROWS, Scores
from rwkv7.engine.messages import ModelInfo
from rwkv7.engine.parking import RESERVED_SLOTS
from rwkv7.engine.sampler import Sampler
from rwkv7.engine.step import Limits, Outcome, Scoring, Step
from rwkv7.model.backends.choice import choose_backend
from rwkv7.model.device import choose_device
from rwkv7.model.formats.choice import choose_dtype, choose_format, format_for, warn_of_losses
from rwkv7.model.host_pool import HostPool
from rwkv7.model.loader import load_network
from rwkv7.model.memory import free_memory, host_budget, plan_memory, release_memory
from rwkv7.model.runner import Runner
from rwkv7.model.self_check import checked
from rwkv7.model.state import StatePool
from rwkv7.model.transfer import double_buffer, to_device
from rwkv7.options.engine import EngineOptions
from rwkv7.states.cache import Move, Route, StateCache
from rwkv7.states.file import StoredState
from rwkv7.states.snapshot import Snapshot
from rwkv7.weights.errors import LoadError
from rwkv7.weights.source import open_model
from rwkv7.weights.tuned import load_tuned_states

log = logging.getLogger(__name__)


class Executor:
    def __init__(self, options: EngineOptions) -> None:
        device = choose_device(options.device)
        format = choose_format(options.dtype, options.quantize, device)
        state_dtype = choose_dtype(options.state_dtype)
        source = open_model(options.model, options.tokenizer, str(device))
        shape, format = source.checkpoint.shape, format_for(source.checkpoint, format)
        warn_of_losses(source.checkpoint, format, options.quantize)
        tuned = load_tuned_states(options.states, source.checkpoint, options.allow_state_mismatch)
        log.info("Loading %s: %d layers of width %d", source.name, shape.layers, shape.width)
        self._vocab = min(len(source.tokenizer.pieces), shape.vocab)
        self.backend = backend = checked(choose_backend(shape, device, format, state_dtype), shape, self._vocab)
        self.runs_ahead = backend.is_asynchronous
        plan = plan_memory(shape, backend, free_memory(device), options.max_batch, options.device_cache, len(tuned))
        named = {name: slot for slot, name in enumerate(tuned, plan.sequences + plan.cached)}
        try:
            with backend.current():
                network = load_network(source.checkpoint, backend)
                if backend.on_gpu:
                    release_memory(device)
                loaded = time.monotonic()
                pool = StatePool(shape, backend, plan.sequences + plan.cached + len(named))
                for name, slot in named.items():
                    pool.start_from(slot, {"wkv": tuned[name].wkv})
                pool.copy({0: 1})  # so that it is compiled
                self.runner = Runner(network, pool, plan.sequences, plan.rows)
                self._sampler = Sampler(self.runner, self._vocab)
                host_slots = max(host_budget(pool, plan, options.host_cache) // pool.layout.nbytes, 1)
                self.host = HostPool(pool, host_slots + RESERVED_SLOTS)
                self._warm_up()
        except torch.OutOfMemoryError:
            raise LoadError(f"{device} ran out of memory: lower --max-batch, or choose a smaller model.") from None
        digests = {name: state.digest for name, state in tuned.items()}
        self.info = ModelInfo(source.name, source.origin, source.tokenizer, shape, network.fingerprint, digests)
        self.vocabulary = index_vocabulary(source.tokenizer)  # now, as it holds the interpreter lock
        # A quarter of a full step keeps the matrix products efficient, and the streams' pauses short.
        rows, prefills, sizes = plan.rows, self.runner.capacity.prefills, self.runner.row_sizes
        self.limits = Limits(plan.sequences, plan.cached, host_slots, rows, prefills, rows // 4, named, sizes)
        self._results = double_buffer(plan.sequences, device)
        log.info("Ready %.1f s after loading, with batches of up to %d", time.monotonic() - loaded, plan.sequences)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Set up the calling thread to launch steps."""
        with self.backend.serving(), torch.inference_mode():
            yield

    def launch(self, step: Step) -> Callable[[], Outcome]:
        """Queue a step, and return a function that waits for its outcome. At most two may be under way."""
        self._move(step.restored)
        if step.cleared:
            self.runner.pool.clear(step.cleared)
        if step.started:
            self._sampler.start(step.started)
        for job in step.may_stop:
            self._sampler.set_biases(job, may_stop=True)
        rows = self.runner.forward(step.feeds) if step.feeds else 0
        scored = [self._score(scoring, step) for scoring in step.scored]
        logged = self._sample(step, rows) if rows else None
        count, result = len(step.predicting), next(self._results)
        result.download(self._sampler.tokens[:count])
        self._move(step.saved)

        def wait() -> Outcome:
            tokens = result.wait()[:count].tolist()
            logprobs = logged.result([step.predicting[i].sampling.logprobs or 0 for i in step.logged]) if logged else ()
            scores = [
                found.result([job.sampling.logprobs or 0] * len(targets))
                for found, (job, _, targets) in zip(scored, step.scored, strict=True)
            ]
            return Outcome(tokens, logprobs, scores)

        return wait

    def read_state(self, snapshot: Snapshot, cache: StateCache) -> StoredState | None:
        if (slot := cache.host.slots.get(snapshot.key)) is not None:
            arrays = [array.copy() for array in self.host.read(slot)]
        elif (slot := cache.device.slots.get(snapshot.key)) is not None:
            tensors = self.runner.pool.views(slot).values()
            arrays = [tensor.to("cpu", copy=True).contiguous().numpy() for tensor in tensors]
        else:
            return None
        return StoredState(self.info.fingerprint, snapshot.position, *arrays)

    def _warm_up(self) -> None:
        """Run a mask and a score once. CUDA loads a kernel at its first use, and every stream would wait for that."""
        self._sampler.restrict({0: bytes(self._vocab)})
        Scores([self.runner.logits[:1].log_softmax(1)], self._sampler.tokens[:1], self._vocab).result([1])

    def _move(self, moves: Sequence[Move]) -> None:
        for route, run in groupby(moves, attrgetter("route")):
            if route is Route.ON_DEVICE:  # all into the running slots, or all out of them
                self.runner.pool.copy({move.target: move.source for move in run})
            else:
                for move in run:
                    (self.host.park if route is Route.TO_HOST else self.host.fetch)(move.source, move.target)

    def _sample(self, step: Step, rows: int) -> Scores | None:
        if step.logged:  # before the sampler changes the logits
            logged = to_device(step.logged, torch.int64, self.backend.device)
            tables = [self.runner.logits[part].log_softmax(1) for part in logged.split(ROWS)]
        if step.masks:
            self._sampler.restrict(step.masks)
        self._sampler.sample(rows)
        return Scores(tables, self._sampler.tokens[logged], self._vocab) if step.logged else None

    def _score(self, scoring: Scoring, step: Step) -> Scores:
        first = self.runner.last_rows[scoring.feed] + 1 - len(step.feeds[scoring.feed].tokens)
        end = first + len(scoring.targets)
        tables = (
            self.runner.logits_at(slice(at, min(at + ROWS, end))).log_softmax(1) for at in range(first, end, ROWS)
        )
        return Scores(tables, to_device(list(scoring.targets), torch.int64, self.backend.device), self._vocab)

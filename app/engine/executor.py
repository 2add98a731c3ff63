"""Loading a model onto its device, and carrying out the scheduler's steps there."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from operator import attrgetter

import torch

from rwkv7.engine.grammar import index_vocabulary
from rwkv7.engine.initial_state import InitialState
from rwkv7.engine.logprobs import LOGPROB_ROWS, PendingLogprobs
from rwkv7.engine.messages import ModelInfo
from rwkv7.engine.prompt_outputs import PendingScores, PendingTensors
from rwkv7.engine.sampler import Sampler
from rwkv7.engine.speculation.speculator import Speculation, Speculator
from rwkv7.engine.step import SchedulerConfig, Step, StepOutput
from rwkv7.model.backends.choice import choose_backend
from rwkv7.model.device import choose_device
from rwkv7.model.formats.choice import choose_dtype, choose_format, format_for, warn_of_losses
from rwkv7.model.host_pool import HostPool
from rwkv7.model.loader import load_network
from rwkv7.model.memory import MemoryPlan, free_memory, host_cache_slots, parking_slots, plan_memory, release_memory
from rwkv7.model.network import Network
from rwkv7.model.runner import Runner
from rwkv7.model.self_check import checked
from rwkv7.model.state import StatePool
from rwkv7.model.transfer import double_buffer, to_device
from rwkv7.options.engine import EngineOptions
from rwkv7.states.cache import Direction, StateCache, StateCopy
from rwkv7.states.file import StoredState
from rwkv7.states.state_ref import StateRef
from rwkv7.weights.base_model import BaseModelRecord
from rwkv7.weights.errors import LoadError
from rwkv7.weights.source import ModelSource, open_model
from rwkv7.weights.tuned import TunedState, load_tuned_states

log = logging.getLogger(__name__)


class Executor:
    def __init__(self, options: EngineOptions) -> None:
        device = choose_device(options.device)
        format = choose_format(options.dtype, options.quantize, device)
        state_dtype = choose_dtype(options.state_dtype)
        source = open_model(options.model, options.tokenizer, str(device), options.attention_window)
        shape, format = source.checkpoint.shape, format_for(source.checkpoint, format)
        warn_of_losses(source.checkpoint, format, options.quantize)
        tuned = load_tuned_states(options.states, source.checkpoint, options.allow_state_mismatch)
        speculation = Speculation.choose(options, source, device)
        log.info("Loading %s: %d layers of width %d", source.name, shape.all_layers, shape.width)
        if shape.context_length:
            log.info("RWKV-X is exact up to %d tokens. Longer requests need --attention-window.", shape.context_length)
        self._vocab = min(len(source.tokenizer.pieces), shape.vocab)
        self.backend = backend = checked(choose_backend(shape, device, format, state_dtype), shape, self._vocab)
        self.runs_ahead = backend.is_asynchronous
        added = speculation.nbytes(backend)
        free, layouts = free_memory(device), source.checkpoint.layouts
        plan = plan_memory(shape, backend, free, options.max_batch, options.device_cache, len(tuned), layouts, added)
        if added.verifies and not plan.verifies:
            log.info("No memory is left for speculation, so it is off")
        named = {name: slot for slot, name in enumerate(tuned, plan.sequences + plan.cached)}
        try:
            with backend.current():
                network = load_network(source.checkpoint, backend)
                base_model = BaseModelRecord.of(source.name, source.checkpoint)
                if backend.on_gpu:
                    release_memory(device)
                loaded = time.monotonic()
                self._prepare_passes(network, plan, len(named), speculation)
                pool = self.runner.pool
                for name, slot in named.items():
                    pool.start_from(slot, {"wkv": tuned[name].wkv})
                host_slots = host_cache_slots(pool, plan, options.host_cache, pool.layout.nbytes + added.per_slot)
                self.host = HostPool(pool, host_slots + parking_slots(pool))
                self._warm_up()
        except torch.OutOfMemoryError:
            raise LoadError(f"{device} ran out of memory: lower --max-batch, or choose a smaller model.") from None
        self.info = _describe(source, base_model, self.runner, tuned)
        self.vocabulary = index_vocabulary(source.tokenizer)  # now, as it holds the interpreter lock
        # A quarter of a full step keeps the matrix products efficient, and the streams' pauses short.
        rows, prefills, sizes = plan.rows, self.runner.capacity.prefills, self.runner.row_sizes
        rounds = self._speculator.config if self._speculator else None
        self.config = SchedulerConfig(
            plan.sequences,
            plan.cached,
            host_slots,
            rows,
            prefills,
            rows // 4,
            named,
            sizes,
            parking_slots(pool),
            rounds,
        )
        self._results = double_buffer(max(plan.sequences, rounds.most_rows if rounds else 0), device)
        log.info("Ready %.1f s after loading, with batches of up to %d", time.monotonic() - loaded, plan.sequences)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Set up the calling thread to launch steps."""
        with self.backend.serving(), torch.inference_mode():
            yield

    def launch(self, step: Step) -> Callable[[], StepOutput]:
        """Queue a step, and return a function that waits for its output. At most two may be under way."""
        self._copy_states(step.copies_before)
        if step.cleared:
            self.runner.pool.clear(step.cleared)
        for slot, state in step.uploads.items():
            self._upload(state, slot)
        self._sampler.start([sequence for sequence in step.admitted.values() if sequence.sampling.max_tokens])
        for sequence in step.may_stop:
            self._sampler.set_biases(sequence, may_stop=True)
        rows, logits, sampler = self._forward(step)
        scores = PendingScores(self.runner, step, self._vocab) if step.scored else None
        readouts = [PendingTensors(self.runner, step.feeds[each.feed], each) for each in step.readouts]
        logprobs = self._sample(step, logits, sampler, rows) if rows else None
        count, result = len(step.sampled), next(self._results)
        result.download(sampler.tokens[:count])
        if self._speculator:
            self._speculator.finish(step, rows)
        self._copy_states(step.copies_after)

        def wait() -> StepOutput:
            tokens = result.wait()[:count].tolist()
            tensors = [readout.result() for readout in readouts]
            return StepOutput(tokens, logprobs.result() if logprobs else (), scores.result() if scores else (), tensors)

        return wait

    def read_state(self, state_ref: StateRef, cache: StateCache) -> StoredState | None:
        """Return a copy of a state that is cached on the host or the device."""
        if state_ref.key in cache.host.slots:
            return self.host_state(state_ref, cache.host.slots[state_ref.key]).copy()
        if state_ref.key not in cache.device.slots:
            return None
        views = self.runner.pool.views(cache.device.slots[state_ref.key])
        tensors = {name: view.to("cpu", copy=True).contiguous().numpy() for name, view in views.items()}
        return StoredState(self.info.fingerprint, state_ref.position, tensors)

    def host_state(self, state_ref: StateRef, slot: int) -> StoredState:
        """Return a view of a host slot, once the copies to it are done. Any thread may call this."""
        tensors = dict(zip(self.info.state_shapes, self.host.read(slot), strict=True))
        return StoredState(self.info.fingerprint, state_ref.position, tensors)

    def _prepare_passes(self, network: Network, plan: MemoryPlan, named: int, speculation: Speculation) -> None:
        """Allocate the states and the buffers, and compile and capture all that a step may run."""
        slots, extra = plan.sequences + plan.cached + named, speculation.slot_layout(self.backend)
        pool = StatePool(network.shape, self.backend, slots, plan.logged, extra)
        pool.copy({0: 1})  # which compiles its kernel
        self.runner = Runner(network, pool, plan.sequences, plan.rows, taps=speculation.taps)
        self._sampler = Sampler(self.runner, self._vocab)
        self._speculator = Speculator(speculation, self.runner, self._sampler) if plan.verifies else None

    def _warm_up(self) -> None:
        """Run a mask and a score once. CUDA loads a kernel at its first use, and every stream would wait for that."""
        self._sampler.restrict(self.runner.logits, {0: bytes(self._vocab)})
        PendingLogprobs([self.runner.logits[:1].log_softmax(1)], self._sampler.tokens[:1], self._vocab, [1]).result()

    def _upload(self, state: InitialState, slot: int) -> None:
        tensors = {name: to_device(array, torch.float32, self.backend.device) for name, array in state.tensors.items()}
        self.runner.pool.start_from(slot, tensors)

    def _copy_states(self, copies: list[StateCopy]) -> None:
        for direction, run in groupby(copies, attrgetter("direction")):
            if direction is Direction.ON_DEVICE:  # all into the running slots, or all out of them
                self.runner.pool.copy({copy.target: copy.source for copy in run})
            else:
                for copy in run:
                    (self.host.park if direction is Direction.TO_HOST else self.host.fetch)(copy.source, copy.target)

    def _forward(self, step: Step) -> tuple[int, torch.Tensor, Sampler | Speculator]:
        """Run a step's pass. Returns the number of rows that it wrote, the logits, and what samples from them."""
        if self._speculator and step.is_round:
            return self._speculator.forward(step), self._speculator.logits, self._speculator
        return self.runner.forward(step.feeds) if step.feeds else 0, self.runner.logits, self._sampler

    def _sample(
        self, step: Step, logits: torch.Tensor, sampler: Sampler | Speculator, rows: int
    ) -> PendingLogprobs | None:
        if step.logprob_rows:  # before the sampler changes the logits
            index = to_device(step.logprob_rows, torch.int64, self.backend.device)
            tables = [logits[part].log_softmax(1) for part in index.split(LOGPROB_ROWS)]
        if step.masks:
            self._sampler.restrict(logits, step.masks)
        sampler.sample(rows)
        if not step.logprob_rows:
            return None
        counts = [step.sampled[row].sampling.logprobs or 0 for row in step.logprob_rows]
        return PendingLogprobs(tables, sampler.tokens[index], self._vocab, counts)


def _describe(
    source: ModelSource, base_model: BaseModelRecord, runner: Runner, tuned: Mapping[str, TunedState]
) -> ModelInfo:
    network, pool = runner.network, runner.pool
    return ModelInfo(
        name=source.name,
        origin=source.origin,
        tokenizer=source.tokenizer,
        shape=network.shape,
        fingerprint=network.fingerprint,
        states={name: state.digest for name, state in tuned.items()},
        state_shapes={tensor.name: tensor.shape for tensor in pool.layout.tensors},
        rings=pool.layout.rings,
        ring_bytes=pool.layout.nbytes - pool.layout.after(0).nbytes,
        base_model=base_model,
        precision=network.backend.format.name,
        device=str(network.backend.device),
    )

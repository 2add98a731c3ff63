"""The least time that the hardware allows: bytes over bandwidth or operations over rate, whichever is longer."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch

from rwkv7.bench.cases import Case, LongPrompt, Result
from rwkv7.bench.clock import median_seconds
from rwkv7.kernels.matmul.reference import multiply
from rwkv7.kernels.wkv.deferred import PERIOD
from rwkv7.model.backends.base import Backend
from rwkv7.model.backends.choice import choose_backend
from rwkv7.model.device import choose_device
from rwkv7.model.formats.choice import choose_dtype, choose_format, format_for
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.errors import brief
from rwkv7.weights.shape import ModelShape
from rwkv7.weights.source import open_model

log = logging.getLogger(__name__)

_ZEROS = 0.88  # of the channel mix's activations, whose weights need not be read


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    operations_per_second: float

    @classmethod
    def measure(cls, backend: Backend) -> Self:
        device, dtype = backend.device, backend.activation_dtype
        side, repeats = (8192, 20) if backend.on_gpu else (2048, 1)  # long enough for a GPU to meet its power limit
        a, b, out = torch.randn(3, side, side, dtype=dtype, device=device)
        product = partial(torch.mm, out=out) if backend.on_gpu else multiply
        seconds = median_seconds(lambda: [product(a, b) for _ in range(repeats)], device)
        rate = 2 * side**3 * repeats / seconds
        # Second, because copies are slower for a moment after a GPU has freed a model's memory.
        data = torch.rand(2**28 if backend.on_gpu else 2**27, device=device)
        if backend.on_gpu:
            bandwidth = data.nbytes / median_seconds(lambda: data[: 2**27].copy_(data[2**27 :]), device)
        else:
            bandwidth = data.nbytes / median_seconds(data.sum, device)
        log.info("This device moves %.3g TB/s and multiplies at %.3g TFLOP/s", bandwidth / 1e12, rate / 1e12)
        return cls(bandwidth, rate)

    def forward_seconds(self, case: Case, shape: ModelShape, backend: Backend) -> float:
        return self._seconds(*_work(case, shape, backend))

    def generation_seconds(
        self, case: Case, prompt_tokens: int, shape: ModelShape, backend: Backend, beside: LongPrompt | None = None
    ) -> float:
        """Return the least time for a prefill and its decode steps, whose operations and memory traffic may overlap."""
        reading = _work(Case(case.sequences, prompt_tokens), shape, backend)
        step = _work(Case(case.sequences, 1), shape, backend)
        moved, operations = (once + (case.tokens - 1) * each for once, each in zip(reading, step, strict=True))
        if not beside:
            return self._seconds(moved, operations)
        _, more = _work(Case(1, beside.tokens), shape, backend)  # it shares the streams' reading of the weights
        return self._seconds(beside.rounds * moved, beside.rounds * operations + more)

    def _seconds(self, moved: float, operations: float) -> float:
        return max(moved / self.bytes_per_second, operations / self.operations_per_second)


def shape_and_backend(options: EngineOptions, *, dense: bool = False) -> tuple[ModelShape, Backend]:
    """Return what the options would run, without loading the model. `dense` leaves all quantisation aside."""
    device = choose_device(options.device)
    chosen = choose_format(options.dtype, None if dense else options.quantize, device)
    checkpoint = open_model(options.model, options.tokenizer, str(device), options.attention_window).checkpoint
    format = chosen if dense else format_for(checkpoint, chosen)
    return checkpoint.shape, choose_backend(checkpoint.shape, device, format, choose_dtype(options.state_dtype))


def add_generation_shares(results: list[Result], prompt_tokens: int, shape: ModelShape, backend: Backend) -> None:
    def least(ceilings: Ceilings, result: Result) -> float:
        return ceilings.generation_seconds(result.case, prompt_tokens, shape, backend, result.long_prompt)

    add_shares(results, backend, least)


def add_shares(results: list[Result], backend: Backend, least: Callable[[Ceilings, Result], float]) -> None:
    """Set each result's share of its limit, which `least` gives in seconds, unless the device cannot be measured."""
    try:
        with backend.current():
            ceilings = Ceilings.measure(backend)
    except RuntimeError as error:  # A server may hold all the memory, and only some of torch's errors say so by type.
        log.warning("Cannot measure the limit of %s: %s", backend.device, brief(error))
        return
    for result in results:
        result.share_of_limit = least(ceilings, result) / (result.long_prompt or result).seconds
        if result.share_of_limit > 1:
            log.warning("%s beats the limit: its data fits in a cache, or another model ran", result.case)


def state_passes(case: Case, backend: Backend) -> float:
    """Return how often a pass moves a state: once in and once out, unless the batch is large enough to defer writes."""
    defers = case.tokens == 1 and backend.logged_slots(case.sequences) > 0
    return 1 + 1 / PERIOD if defers else 2


def _work(case: Case, shape: ModelShape, backend: Backend) -> tuple[float, float]:
    """The bytes and the operations of one pass."""
    head = shape.vocab * shape.width
    body = shape.parameters - 2 * head
    skipped = shape.all_layers * shape.width * shape.hidden * _ZEROS**case.total
    moved: float = backend.format.weight_bytes(shape) - backend.format.embedding_bytes(shape)
    moved -= skipped * backend.format.bytes_per_weight
    state = backend.state_layout(shape).after(0).nbytes  # attention is left out
    moved += state_passes(case, backend) * case.sequences * state
    operations = 2 * (body * case.total + head * case.sequences)
    if backend.on_gpu and backend.format.input_dtype:
        operations //= 2  # eight-bit tensor cores run at twice the rate
    elif not backend.on_gpu and backend.format.is_quantized:
        operations //= 4  # a CPU's dot product takes four bytes where the measured product takes one float32
    return moved, operations

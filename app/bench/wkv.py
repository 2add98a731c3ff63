"""One layer's WKV kernels alone, gates and group norm included: decode for one token a sequence, else prefill.

Prefill also works out the gates from the low-rank inner values, which decode leaves to a kernel of its own.
"""

from collections.abc import Sequence

import numpy as np
import torch

from rwkv7.bench.cases import Case, Result
from rwkv7.bench.clock import median_seconds
from rwkv7.bench.peers import fla_rates
from rwkv7.bench.roofline import add_shares, shape_and_backend, state_passes
from rwkv7.kernels.batch import Capacity, pack
from rwkv7.kernels.matmul.expand import Expansion
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.kernels.wkv.common import WkvInputs, WkvWeights
from rwkv7.kernels.wkv.decode import wkv_decode
from rwkv7.kernels.wkv.deferred import PERIOD, wkv_deferred
from rwkv7.kernels.wkv.prefill import wkv_prefill
from rwkv7.model.backends.triton.backend import TritonBackend
from rwkv7.model.backends.triton.buffers import Buffers
from rwkv7.model.deferred_updates import DeferredUpdates
from rwkv7.model.layers.rwkv7 import padded_ranks
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.errors import LoadError
from rwkv7.weights.shape import ModelShape

# The least that a WKV kernel moves: six inputs and the output, or in prefill r, k, two values and the output.
_DECODE_TENSORS, _PREFILL_TENSORS = 7, 5


def time_wkv(options: EngineOptions, cases: Sequence[Case], peers: bool) -> list[Result]:
    shape, backend = shape_and_backend(options, dense=True)
    if not isinstance(backend, TritonBackend):
        raise LoadError("The WKV kernels are timed on a GPU in float16: choose another mode here.")

    def state_bytes(case: Case) -> float:
        state = shape.width * shape.head_size * backend.state_dtype.itemsize
        return state_passes(case, backend) * case.sequences * state

    def moved_bytes(case: Case) -> float:
        tensors = _DECODE_TENSORS if case.tokens == 1 else _PREFILL_TENSORS
        return state_bytes(case) + tensors * case.total * shape.width * 2

    with backend.current():
        results = [Result(case, _time(shape, backend, case)) for case in cases]
        add_shares(results, backend, lambda ceilings, result: moved_bytes(result.case) / ceilings.bytes_per_second)
        for result in results:
            if result.case.tokens == 1:
                result.state_terabytes_per_second = state_bytes(result.case) / result.seconds / 1e12
            elif peers:
                result.peers = fla_rates(shape, backend.device, result.case)
    return results


def _time(shape: ModelShape, backend: TritonBackend, case: Case) -> float:
    capacity, device = Capacity.needed_for(_feeds(case, step=0)), backend.device
    buffers = Buffers(shape, backend.format, capacity, device, backend.gpu)
    act, scratch = buffers.activations(capacity.rows), buffers.prefill_scratch
    inputs = WkvInputs(act.projected.normal_(std=0.5), act.first_projected.normal_(std=0.5), act.gates.normal_())
    weights = WkvWeights(*torch.randn(8, shape.width, dtype=torch.float16, device=device))
    ranks = padded_ranks(shape)
    expansion = Expansion(torch.randn(shape.width, sum(ranks), dtype=torch.float16, device=device) / 5, ranks)
    size = (case.sequences, shape.heads, shape.head_size, shape.head_size)
    state = torch.randn(size, dtype=backend.state_dtype, device=device)
    deferred = DeferredUpdates(state[None], backend.logged_slots(case.sequences))
    tables = np.empty(capacity.size, np.int32)
    device_tables = torch.empty(capacity.size, dtype=torch.int32, device=device)
    batch = capacity.view(device_tables)

    def run(case: Case) -> None:
        if case.tokens > 1:
            wkv_prefill(backend.gpu, scratch, inputs, expansion, weights, state, batch, act.y)
        elif deferred.defers(case.sequences):
            wkv_deferred(backend.gpu, inputs, weights, state, deferred.layer_logs[0], batch, act.y)
        else:
            wkv_decode(backend.gpu, inputs, weights, state, batch, act.y)

    for step in range(PERIOD):  # these fill the log, and the last is the one that is timed
        pack(_feeds(case, step), capacity, tables)
        deferred.prepare(capacity, tables)
        device_tables.copy_(torch.from_numpy(tables))
        run(case)
    replay = backend.capture(run, [case])
    return median_seconds(lambda: replay(case), device)


def _feeds(case: Case, step: int) -> list[Feed]:
    """As in service, the sequences are at different positions, so a step has its share of deferred writes."""
    return [Feed(slot, slot + step * case.tokens, [0] * case.tokens) for slot in range(case.sequences)]

"""One layer's WKV kernels alone, gates and group norm included: decode for one token a sequence, else prefill."""

from collections.abc import Sequence

import numpy as np
import torch

from rwkv7.bench.cases import Case, Result
from rwkv7.bench.clock import median_seconds
from rwkv7.bench.peers import fla_rates
from rwkv7.bench.roofline import add_shares, shape_and_backend
from rwkv7.kernels.batch import Capacity, pack
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.kernels.wkv.common import WkvInputs, WkvWeights
from rwkv7.kernels.wkv.decode import wkv_decode
from rwkv7.kernels.wkv.prefill import wkv_prefill
from rwkv7.model.backends.triton.backend import TritonBackend
from rwkv7.model.backends.triton.buffers import Buffers
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.errors import LoadError
from rwkv7.weights.shape import ModelShape

_ROW_TENSORS = 7  # the least that a WKV kernel moves: six inputs and the output


def time_wkv(options: EngineOptions, cases: Sequence[Case], peers: bool) -> list[Result]:
    shape, backend = shape_and_backend(options, dense=True)
    if not isinstance(backend, TritonBackend):
        raise LoadError("The WKV kernels are timed on a GPU in float16: choose another mode here.")

    def state_bytes(case: Case) -> int:
        return 2 * case.sequences * shape.width * shape.head_size * backend.state_dtype.itemsize

    def moved_bytes(case: Case) -> int:
        return state_bytes(case) + _ROW_TENSORS * case.total * shape.width * 2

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
    feeds = [Feed(slot, 0, [0] * case.tokens) for slot in range(case.sequences)]
    capacity, device = Capacity.needed_for(feeds), backend.device
    tables = np.empty(capacity.size, np.int32)
    pack(feeds, capacity, tables)
    batch = capacity.view(torch.from_numpy(tables).to(device))
    buffers = Buffers(shape, backend.format, capacity, device, backend.gpu)
    act, scratch = buffers.activations(capacity.rows), buffers.prefill_scratch
    inputs = WkvInputs(act.projected.normal_(std=0.5), act.first_projected.normal_(std=0.5), act.gates.normal_())
    weights = WkvWeights(*torch.randn(8, shape.width, dtype=torch.float16, device=device))
    size = (case.sequences, shape.heads, shape.head_size, shape.head_size)
    state = torch.randn(size, dtype=backend.state_dtype, device=device)

    def run(case: Case) -> None:
        if case.tokens == 1:
            wkv_decode(backend.gpu, inputs, weights, state, batch, act.y)
        else:
            wkv_prefill(scratch, inputs, weights, state, batch, act.y)

    replay = backend.capture(run, [case])
    return median_seconds(lambda: replay(case), device)

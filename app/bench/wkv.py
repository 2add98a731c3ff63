"""One layer's WKV kernels alone, gates and group norm included: decode for one token a sequence, else prefill."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from rwkv7.bench.cases import Case, Result
from rwkv7.bench.clock import median_seconds
from rwkv7.bench.limits import add_shares, shape_and_placement
from rwkv7.bench.peers import fla_rates
from rwkv7.engine.options import EngineOptions
from rwkv7.kernels.batch import Capacity, pack
from rwkv7.kernels.card import Card
from rwkv7.kernels.feed import Feed
from rwkv7.kernels.wkv import WkvInputs, WkvWeights
from rwkv7.kernels.wkv_chunk import wkv_chunk
from rwkv7.kernels.wkv_step import wkv_step
from rwkv7.model.graphs import Graphs
from rwkv7.model.placement import Placement
from rwkv7.model.workspace import Workspace
from rwkv7.weights.errors import LoadError
from rwkv7.weights.shape import ModelShape

_ROW_TENSORS = 7  # the least that a WKV kernel moves: six inputs and the output


def time_wkv(options: EngineOptions, cases: Sequence[Case], peers: bool) -> list[Result]:
    shape, placement = shape_and_placement(replace(options, quantize=None))
    if not placement.card:
        raise LoadError("The WKV kernels are timed on a GPU in float16: choose another mode here.")

    def state_bytes(case: Case) -> int:
        return 2 * case.sequences * shape.width * shape.head_size * placement.state_dtype.itemsize

    def moved_bytes(case: Case) -> int:
        return state_bytes(case) + _ROW_TENSORS * case.total * shape.width * 2

    with placement.current():
        results = [Result(case, _time(placement.card, shape, placement, case)) for case in cases]
        add_shares(results, placement, lambda ceilings, result: moved_bytes(result.case) / ceilings.bytes_per_second)
        for result in results:
            if result.case.tokens == 1:
                result.state_terabytes_per_second = state_bytes(result.case) / result.seconds / 1e12
            elif peers:
                result.peers = fla_rates(shape, placement.device, result.case)
    return results


def _time(card: Card, shape: ModelShape, placement: Placement, case: Case) -> float:
    feeds = [Feed(slot, 0, [0] * case.tokens) for slot in range(case.sequences)]
    capacity, device = Capacity.needed_for(feeds), placement.device
    pack(feeds, capacity, tables := np.empty(capacity.size, np.int32))
    batch = capacity.view(torch.from_numpy(tables).to(device))
    workspace = Workspace(shape, placement, capacity)
    act, scratch = workspace.activations(capacity.rows), workspace.chunk_scratch()
    inputs = WkvInputs(act.projected.normal_(std=0.5), act.first_projected.normal_(std=0.5), act.gates.normal_())
    weights = WkvWeights(*torch.randn(8, shape.width, dtype=torch.float16, device=device))
    size = (case.sequences, shape.heads, shape.head_size, shape.head_size)
    state = torch.randn(size, dtype=placement.state_dtype, device=device)

    def run(case: Case) -> None:
        if case.tokens == 1:
            wkv_step(card, inputs, weights, state, batch, act.y)
        else:
            wkv_chunk(scratch, inputs, weights, state, batch, act.y)

    graphs = Graphs(run)
    graphs.capture([case])
    return median_seconds(lambda: graphs(case), device)

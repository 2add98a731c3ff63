"""`expand` and `wkv_step` in one launch, for a row or two: each head works out its own gates."""

from __future__ import annotations

import torch

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.card import Card, start_next_kernel, wait_for_inputs
from rwkv7.kernels.expand import Expansion
from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.matvec import PendingShift, finish_shift
from rwkv7.kernels.wkv import HEAD, HEAD_SIZE, WkvInputs, WkvWeights
from rwkv7.kernels.wkv_step import load_projected, load_weights, locate_head, step_head


@triton.jit
def _expand_step(
    inputs, expansion, weights, state, pending, step_ends, out,
    BOUNDS: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    row = tl.program_id(1)
    channel = tl.program_id(0) * HEAD + tl.arange(0, HEAD)
    slot, position = tl.load(pending.slots + row), tl.load(step_ends + row)
    if position < 0:
        wait_for_inputs(OVERLAP)
        return
    matrices = ()
    for i in tl.static_range(4):
        k = BOUNDS[i] + tl.arange(0, BLOCKS[i])[:, None]
        matrices += (tl.load(expansion + k * WIDTH + channel[None, :], k < BOUNDS[i + 1], 0.0),)
    pointer = locate_head(state, slot, channel, WIDTH)
    matrix = tl.load(pointer)
    vectors = load_weights(weights, channel)
    wait_for_inputs(OVERLAP)

    at = row * STRIDE + channel
    projected = load_projected(inputs.projected + at, inputs.first_projected + at, WIDTH)
    inner = ()
    for i in tl.static_range(4):
        k = BOUNDS[i] + tl.arange(0, BLOCKS[i])[:, None]
        inner += (tl.load(inputs.projected + row * STRIDE + 3 * WIDTH + k, k < BOUNDS[i + 1], 0.0),)
    finish_shift(pending, row, slot, channel, WIDTH)
    gates = ()
    for i in tl.static_range(4):
        gates += (tl.sum(matrices[i].to(tl.float32) * inner[i].to(tl.float32), 0),)
    tl.store(out + row * WIDTH + channel, step_head(pointer, matrix, position, channel, vectors, projected, gates))


def expand_step(
    card: Card,
    inputs: WkvInputs,
    expansion: Expansion,
    weights: WkvWeights,
    state: torch.Tensor,
    pending: PendingShift,
    batch: Batch,
    out: torch.Tensor,
    warps: int = 8,
) -> None:
    """The low-rank inner values follow r, k and v in `inputs.projected`; `inputs.gates` is not used."""
    rows, width = out.shape
    blocks = tuple(triton.next_power_of_2(rank) for rank in expansion.ranks)
    _expand_step[(width // HEAD_SIZE, rows)](
        inputs, expansion.weight, weights, state, pending, batch.step_ends, out,
        expansion.bounds(), blocks, width, inputs.projected.stride(0), num_warps=warps, **card.overlap,
    )  # fmt: skip

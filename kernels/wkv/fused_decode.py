"""`expand` and `wkv_decode` in one launch, for a row or two: each head works out its own gates."""

from __future__ import annotations

from itertools import pairwise

import torch

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl
from rwkv7.kernels.matmul.expand import Expansion
from rwkv7.kernels.matmul.matvec import PendingShift, finish_shift
from rwkv7.kernels.wkv.common import HEAD, HEAD_SIZE, WkvInputs, WkvWeights
from rwkv7.kernels.wkv.decode import decode_head, load_projected, load_weights, locate_head


@kernel()
def _expand_decode(
    inputs, expansion, weights, state, pending, decode_ends, out,
    TILES: tl.constexpr, RANKS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    row = tl.program_id(1)
    channel = tl.program_id(0) * HEAD + tl.arange(0, HEAD)
    slot, position = tl.load(pending.slots + row), tl.load(decode_ends + row)
    if position < 0:
        wait_for_inputs(OVERLAP)
        return
    # Tiles shaped like the state keep every sum within a warp.
    k = tl.arange(0, HEAD)[None, :]
    expansion += channel[:, None] * RANKS + k
    tiles = ()
    for i in tl.static_range(len(TILES)):
        tiles += (tl.load(expansion + TILES[i][1], k < TILES[i][2], 0.0),)
    pointer = locate_head(state, slot, channel, WIDTH)
    matrix = tl.load(pointer)
    vectors = load_weights(weights, channel)
    wait_for_inputs(OVERLAP)

    at = row * STRIDE + channel
    projected = load_projected(inputs.projected + at, inputs.first_projected + at, WIDTH)
    inner = ()
    for i in tl.static_range(len(TILES)):
        inner += (tl.load(inputs.projected + row * STRIDE + 3 * WIDTH + TILES[i][1] + k, k < TILES[i][2], 0.0),)
    finish_shift(pending, row, slot, channel, WIDTH)
    gates = ()
    for gate in tl.static_range(4):
        products = tl.zeros((HEAD, HEAD), tl.float32)
        for i in tl.static_range(len(TILES)):
            if TILES[i][0] == gate:
                products += tiles[i].to(tl.float32) * inner[i].to(tl.float32)
        gates += (tl.sum(products, 1),)
    _, y = decode_head(pointer, matrix, position, channel, vectors, projected, gates)
    tl.store(out + row * WIDTH + channel, y)


def expand_decode(
    gpu: Gpu,
    inputs: WkvInputs,
    expansion: Expansion,
    weights: WkvWeights,
    state: torch.Tensor,
    pending: PendingShift,
    batch: Batch,
    out: torch.Tensor,
) -> None:
    """Advance the batch's decodes, and write the `pending` token-shift state.

    The low-rank inner values follow r, k and v in `inputs.projected`. `inputs.gates` is not used.
    """
    rows, width = out.shape
    tiles = tuple(
        (gate, start, min(end - start, HEAD_SIZE))
        for gate, (begin, end) in enumerate(pairwise(expansion.bounds()))
        for start in range(begin, end, HEAD_SIZE)
    )
    _expand_decode[(width // HEAD_SIZE, rows)](
        inputs, expansion.weight, weights, state, pending, batch.decode_ends, out,
        tiles, sum(expansion.ranks), width, inputs.projected.stride(0), num_warps=8, **gpu.overlap(rows),
    )  # fmt: skip

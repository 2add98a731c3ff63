"""out[:, part] = activation(inputs[part.source] @ weight[part]ᵀ), for all parts of a projection in one launch."""

from __future__ import annotations

import torch

from rwkv7.kernels.card import Card, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.multiply import multiply
from rwkv7.kernels.project_wide import TILING, project_wide
from rwkv7.kernels.projection import LINEAR, Projection, activate, activate_plain, find_tile
from rwkv7.kernels.quantized import Quantized, round_plain, stored
from rwkv7.kernels.quantized_product import project_quantized
from rwkv7.kernels.tiled import Tiled
from rwkv7.kernels.tiling import Tiling

_MANY_ROWS = 320  # from here on arithmetic is all that counts, and cuBLAS does it best


@kernel(do_not_specialize=["rows"])
def _project(
    inputs, input_stride, weight, out, out_stride, rows, width,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    # Programs that run together share weights and a band of rows, so both come from the L2 cache.
    row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    first, end, source, activation = find_tile(tl.program_id(1), PARTS, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    k = tl.arange(0, DEPTH)
    # Rows past the end wrap around, which keeps masks out of the loop. If all read one row, they would queue for it.
    inputs += source * input_stride + (row % rows)[:, None] * width + k[None, :]
    weight += tl.minimum(column, end - 1)[None, :] * width + k[:, None]
    wait_for_inputs(OVERLAP)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, DEPTH):
        total = tl.dot(tl.load(inputs + start), tl.load(weight + start), total)
    start_next_kernel(OVERLAP)  # any earlier, and its programs would crowd onto the processors that have room
    inside = (row < rows)[:, None] & (column < end)[None, :]
    tl.store(out + row[:, None] * out_stride + column[None, :], activate(total, activation), inside)


def project(
    card: Card, inputs: torch.Tensor | Quantized, projection: Projection, out: torch.Tensor | Quantized
) -> None:
    """inputs: (sources, rows, width); out: (rows, outputs).

    The inputs may be in eight bits if the weight is. Then so may `out`, which comes with scales that leave room for it.
    """
    if isinstance(projection.weight, Quantized):
        project_quantized(card, inputs, projection.weight, projection.parts, out)
        return
    inputs, weight, parts, out = stored(inputs)[0], stored(projection.weight)[0], projection.parts, stored(out)[0]
    _, rows, width = inputs.shape
    plain = sum(part == (width, source, LINEAR) for source, part in enumerate(parts[:3]))
    if rows >= _MANY_ROWS and plain == 3:
        # r, k and v are one batched product, which leaves only the low-rank parts.
        torch.bmm(
            inputs[:3],
            weight[: 3 * width].view(3, width, width).mT,
            out=out[:, : 3 * width].view(rows, 3, width).transpose(0, 1),
        )
        if parts[3:]:
            _launch(card, inputs, Projection(weight[3 * width :], parts[3:]), out[:, 3 * width :])
        return
    suits_wide = _suits_wide(card, rows, projection) and out.dtype == torch.float16
    if suits_wide and project_wide(card, inputs[parts[0].source], weight, parts[0].activation, out):
        return
    _launch(card, inputs, projection, out)


def _suits_wide(card: Card, rows: int, projection: Projection) -> bool:
    tiles = triton.cdiv(rows, TILING.rows) * projection.tiles(TILING.columns)
    return card.overlaps and len(projection.parts) == 1 and rows > TILING.rows and 3 * tiles >= 2 * card.processors


def _tiling(card: Card, rows: int, projection: Projection) -> Tiling:
    """The largest tile that leaves few processors idle. A program that is alone on one needs a deep pipeline."""
    if rows <= 64:
        if 4 * projection.tiles(64) < card.processors:
            return Tiling(max(16, triton.next_power_of_2(rows)), 16, 256, warps=4, stages=4)
        return Tiling(max(16, triton.next_power_of_2(rows)), 64, 128, warps=4, stages=4 if rows <= 16 else 6)
    for tiling in (Tiling(128, 128, 64, warps=8, stages=6), Tiling(128, 64, 64, 4, 6), Tiling(64, 64, 64, 4, 6)):
        programs = triton.cdiv(rows, tiling.rows) * projection.tiles(tiling.columns)
        if 3 * programs >= 2 * card.processors:
            break
    return tiling._replace(stages=3) if programs > card.processors else tiling


def _launch(card: Card, inputs: torch.Tensor, projection: Projection, out: torch.Tensor) -> None:
    _, rows, width = inputs.shape
    tiling = _tiling(card, rows, projection).within(card)
    row_tiles = triton.cdiv(rows, tiling.rows)
    band = next(size for size in range(8, 0, -1) if row_tiles % size == 0)
    _project[(band, projection.tiles(tiling.columns), row_tiles // band)](
        inputs, inputs.stride(0), projection.weight, out, out.stride(0), rows, width,
        projection.table(), tiling.rows, tiling.columns, min(tiling.depth, width & -width),
        num_warps=tiling.warps, num_stages=tiling.stages, **card.overlap(rows),
    )  # fmt: skip


def project_plain(inputs: torch.Tensor | Quantized, projection: Projection, out: torch.Tensor | Quantized) -> None:
    if isinstance(out, Quantized):
        project_plain(inputs, projection, wide := torch.empty_like(out.codes, dtype=torch.float32))
        round_plain(wide, out)
        return
    weight = projection.weight
    if isinstance(inputs, Quantized):
        inputs = inputs.float()
    if isinstance(weight, Tiled):
        weight.multiply(inputs, out)
    else:
        for part, span in projection.spans():
            out[:, span] = multiply(
                inputs[part.source], weight.at(span) if isinstance(weight, Quantized) else weight[span]
            )
    for part, span in projection.spans():
        if part.activation != LINEAR:
            activate_plain(out[:, span], part.activation)

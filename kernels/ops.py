"""The operations of a forward pass as two interchangeable sets: the Triton kernels, and their twins."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from rwkv7.kernels.accumulate import accumulate, accumulate_plain
from rwkv7.kernels.batch import Batch
from rwkv7.kernels.card import Card
from rwkv7.kernels.dequantize import dequantize, pays
from rwkv7.kernels.embed import embed, embed_plain
from rwkv7.kernels.expand import Expansion, expand, expand_plain
from rwkv7.kernels.norm import Norm, norm_rows, norm_rows_plain
from rwkv7.kernels.norm_shift import Shift, norm_shift, norm_shift_plain
from rwkv7.kernels.project import project, project_plain
from rwkv7.kernels.projection import Projection
from rwkv7.kernels.quantized import Quantized, quantize, quantize_plain
from rwkv7.kernels.sparse_matvec import accumulate_sparse, accumulate_sparse_plain
from rwkv7.kernels.split_sum import SplitScratch
from rwkv7.kernels.squares import Squares
from rwkv7.kernels.tiled import Weight
from rwkv7.kernels.wkv import WkvInputs, WkvWeights
from rwkv7.kernels.wkv_chunk import ChunkScratch, wkv_chunk, wkv_chunk_plain
from rwkv7.kernels.wkv_step import wkv_step, wkv_step_plain


class Ops(NamedTuple):
    """Each writes its last argument, and `norm_shift` its last three."""

    embed: Callable[[Tensor | Quantized, Tensor, Batch, Tensor], None]
    norm_shift: Callable[[Tensor, Shift, Tensor, Batch, Tensor, Quantized | None, Squares | None], None]
    quantize: Callable[[Tensor, Quantized], None]
    project: Callable[[Tensor | Quantized, Projection, Tensor | Quantized], None]
    expand: Callable[[Tensor, Expansion, Tensor], None]
    wkv_step: Callable[[WkvInputs, WkvWeights, Tensor, Batch, Tensor], None]
    wkv_chunk: Callable[[WkvInputs, WkvWeights, Tensor, Batch, Tensor], None]
    accumulate: Callable[[Tensor | Quantized, Weight, Tensor], None]
    accumulate_sparse: Callable[[Tensor, Weight, Tensor], None]
    norm_rows: Callable[[Tensor, Tensor, Norm, Tensor], None]


PLAIN = Ops(
    embed_plain,
    norm_shift_plain,
    quantize_plain,
    project_plain,
    expand_plain,
    wkv_step_plain,
    wkv_chunk_plain,
    accumulate_plain,
    accumulate_sparse_plain,
    norm_rows_plain,
)


def fused(card: Card, splits: SplitScratch, chunks: ChunkScratch, widened: Tensor) -> Ops:
    """`widened` has room for the largest matrix that is to be dequantised."""

    def project_any(inputs: Tensor | Quantized, projection: Projection, out: Tensor | Quantized) -> None:
        project(card, inputs, projection._replace(weight=_for(inputs, projection.weight, widened)), out)

    def accumulate_any(inputs: Tensor | Quantized, weight: Weight, x: Tensor) -> None:
        accumulate(card, splits, inputs, _for(inputs, weight, widened), x)

    def accumulate_sparse_any(hidden: Tensor, weight: Weight, x: Tensor) -> None:
        accumulate_sparse(card, splits, hidden, _for(hidden, weight, widened), x)

    return Ops(
        partial(embed, card),
        partial(norm_shift, card),
        partial(quantize, card),
        project_any,
        partial(expand, card),
        partial(wkv_step, card),
        partial(wkv_chunk, chunks),
        accumulate_any,
        accumulate_sparse_any,
        norm_rows,
    )


def _for(inputs: Tensor | Quantized, weight: Weight, widened: Tensor) -> Weight:
    """The weight in the form that multiplies these inputs fastest."""
    return dequantize(weight, widened) if isinstance(weight, Quantized) and pays(inputs, weight, widened) else weight

"""The layers' operations in a form that autograd can follow, for a network of dense matrices."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from rwkv7.kernels.matmul.expand import Expansion
from rwkv7.kernels.matmul.stacked_weights import LINEAR, RELU_SQUARED, SIGMOID, TANH, Projection
from rwkv7.kernels.norm.layer_norm import layer_norm_reference
from rwkv7.kernels.norm.token_shift import TokenShift
from rwkv7.kernels.wkv.common import WkvInputs, WkvWeights, read_out_reference, to_heads_reference
from rwkv7.kernels.wkv.training.autograd import kernels_work, recurrence
from rwkv7.kernels.wkv.training.tiles import RecurrenceInputs
from rwkv7.model.formats.base import Linear, Matrix
from rwkv7.model.formats.dense import DenseMatrix
from rwkv7.model.operations import Operations

_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    LINEAR: lambda x: x,
    TANH: torch.tanh,
    SIGMOID: torch.sigmoid,
    RELU_SQUARED: lambda x: x.relu() * x,
}


class TrainingOperations(Operations):
    """For packed sequences that all start from one WKV state, and from token shifts of zero. Nothing changes in place.

    Attributes:
        last_states: Where the latest call of `wkv` left each sequence.
    """

    last_states: Tensor

    def __init__(self, tokens: Tensor, lengths: Sequence[int], dtype: torch.dtype, fused: bool | None) -> None:
        """`fused` says whether the Triton kernels run. With None they do on fp16 activations, where they work."""
        self._tokens, self._lengths, self._dtype, self._fused = tokens, lengths, dtype, fused
        has_previous = torch.ones(len(tokens), 1, dtype=dtype)
        has_previous[list(accumulate(lengths[:-1], initial=0))] = 0
        self._has_previous = has_previous.to(tokens.device)

    def embed(self, table: Matrix) -> Tensor:
        return table.rows(self._tokens).dequantize()

    def token_shift(self, x: Tensor, shift: TokenShift, state: Tensor) -> list[Tensor]:
        u = layer_norm_reference(x, shift.norm).to(self._dtype)
        previous = F.pad(u[:-1], (0, 0, 1, 0)) * self._has_previous
        change = previous - u
        return [torch.addcmul(u, change, mix) for mix in shift.mixes]

    def project(self, mixed: list[Tensor], projections: Sequence[Projection[Matrix]], *, keep: bool) -> Tensor:
        outputs = [
            _ACTIVATIONS[part.activation](multiply(mixed[part.source], projection.weight.rows(span)))
            for projection in projections
            for part, span in projection.spans()
        ]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    def expand(self, inner: Tensor, expansion: Expansion) -> Tensor:
        pairs = zip(inner.split(expansion.ranks, 1), expansion.weight.split(expansion.ranks, 1), strict=True)
        return torch.stack([part @ weight.T for part, weight in pairs], 1)

    def wkv(
        self, projected: Tensor, first_projected: Tensor, gates: Tensor, weights: WkvWeights, state: Tensor
    ) -> Tensor:
        heads = to_heads_reference(WkvInputs(projected, first_projected, gates), weights, slice(None), state.shape[-1])
        inputs = RecurrenceInputs(heads.r, heads.log_decay, heads.k, heads.v, -heads.removal, heads.replacement)
        states = state.expand(len(self._lengths), -1, -1, -1)
        if self._fused is None:
            self._fused = self._dtype == torch.float16 and kernels_work(inputs, states)
        y, self.last_states = recurrence(inputs, states, self._lengths, fused=self._fused)
        return read_out_reference(y, heads, gates[:, 3], weights)

    def relu_squared(self, mixed: list[Tensor], key: Projection[Matrix]) -> Tensor:
        return self.project(mixed, [key], keep=False)

    def add_product(self, x: Tensor, y: Tensor, matrix: Matrix) -> Tensor:
        return x + multiply(y, matrix)

    def add_sparse_product(self, x: Tensor, hidden: Tensor, matrix: Matrix) -> Tensor:
        return x + multiply(hidden, matrix)


def multiply(x: Tensor, matrix: Linear) -> Tensor:
    """Return x @ matrixᵀ, in the matrix's dtype."""
    weight = cast(DenseMatrix, matrix).stored
    return x.to(weight.dtype) @ weight.T

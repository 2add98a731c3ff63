"""A drafter's one block: gated attention over a window, then RWKV-7's channel mix.

At depth 1 it reads the model's hidden states at a position, with the token that follows, and guesses the token after
that. Each deeper step stands one position further on, and reads the last output with the last guess. Only depth 1
lasts: the keys of deeper steps lie ahead of the sequence, where nothing reads them, and their token shift is a copy.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rwkv7.kernels.attention.common import AttentionInputs, Ring
from rwkv7.kernels.batch import Batch, Capacity
from rwkv7.kernels.drafter.copy_rows import RowCopy
from rwkv7.kernels.drafter.follow_round import Origins
from rwkv7.kernels.matmul.stacked_weights import RELU_SQUARED
from rwkv7.model.drafter.operations import DrafterOperations
from rwkv7.model.drafter.weights import DrafterWeights
from rwkv7.model.formats.base import Matrix
from rwkv7.weights.drafter import DrafterSource

Attend = Callable[[AttentionInputs, Ring, Batch, Tensor, int], None]


class Activations(NamedTuple):
    """Buffers with a row for each token."""

    x: Tensor  # the residual stream
    fused: Tensor  # the model's features
    embedded: Tensor
    projected: Tensor  # x before its first norm
    normed: Tensor
    mixed: Tensor
    inputs: Tensor  # what stands for the past, beside the token
    qkvg: Tensor
    y: Tensor  # the attention's result

    @classmethod
    def allocate(cls, source: DrafterSource, rows: int, dtype: torch.dtype, device: torch.device) -> Self:
        heads, key_heads, size, _ = source.shape
        width = source.config.width
        widths = [width] * 6 + [2 * width, 2 * (heads + key_heads) * size, heads * size]
        return cls(*(torch.zeros(rows, each, dtype=dtype, device=device) for each in widths))

    def first(self, rows: int) -> Self:
        return type(self)(*(buffer[:rows] for buffer in self))


class DrafterState(NamedTuple):
    ring: Ring
    shift: Tensor  # (slots, width)


class DrafterBlock:
    """The equations. `logits` has those of the last depth, with a row for each sequence."""

    def __init__(
        self,
        ops: DrafterOperations,
        source: DrafterSource,
        weights: DrafterWeights,
        embedding: Matrix,
        sampled: Tensor,
        state: DrafterState,
        rows: int,
        sequences: int,
    ) -> None:
        self._ops, self._weights, self._embedding, self._sampled, self._state = ops, weights, embedding, sampled, state
        self._heads, self._window = source.shape.heads, source.config.window
        dtype, device = state.shift.dtype, state.shift.device
        self._read = Activations.allocate(source, rows, dtype, device)
        self._features = state.shift.new_zeros(rows, 1 + len(source.taps), source.config.width)
        self._zeros = state.shift.new_zeros(source.config.width)
        self._drafted = Activations.allocate(source, sequences, dtype, device)
        self._drafted_shift = state.shift.new_zeros(sequences, source.config.width)
        self._hidden = state.shift.new_zeros(sequences, source.shape.hidden)
        self.logits = torch.zeros(sequences, len(source.vocabulary), device=device)
        self._in_order = torch.arange(sequences, dtype=torch.int32, device=device)
        self._guessed = torch.zeros_like(self._in_order)

    def read(self, x: Tensor, residuals: Sequence[Tensor], rows: Tensor | None, batch: Batch, ends: Tensor) -> None:
        """Take these rows of the model's last and tapped residuals through depth 1, as far as the state depends on.

        Without `rows` it reads a round: its rows in their order, each as a decode.
        """
        ops, weights, act = self._ops, self._weights, self._read.first(len(ends))
        features = self._features[: len(ends)]
        hidden, *tapped = features.unbind(1)
        # fused = fproj [lh(ln_out(x)), lf₀(residual₀), lf₁(residual₁)]
        ops.copy_rows(
            RowCopy(hidden, x, weights.final_norm, weights.hidden_norm, rows),
            *(RowCopy(*each, rows=rows) for each in zip(tapped, residuals, weights.residual_norms, strict=True)),
            RowCopy(act.fused, self._zeros.expand_as(act.fused)),
        )
        ops.add_product(act.fused, features.flatten(1), weights.fusion)
        self._attend(act, batch, ends, 0, ops.attend_in_order if rows is None else ops.attend)
        ops.token_shift(act.x, weights.shift, self._state.shift, batch, act.mixed)

    def draft(self, origins: Origins, drafts: Tensor, guesses: int) -> None:
        """Go on from rows of the last `read`, and advance their `ends`."""
        rows, slots, ends, numbers = origins
        ops, weights, act = self._ops, self._weights, self._drafted.first(len(rows))
        empty = Capacity(0, 0, 0, 0).view(rows)
        batch = empty._replace(tokens=self._guessed[: len(rows)], slots=slots, last_rows=numbers, decode_ends=ends)
        shift, in_order = self._drafted_shift[: len(rows)], batch._replace(slots=self._in_order[: len(rows)])
        ops.copy_rows(
            RowCopy(act.x, self._read.x, rows=rows),
            RowCopy(act.mixed, self._read.mixed, rows=rows),
            RowCopy(shift, self._read.x, weights.shift.norm, rows=rows),
        )
        self._guess(act, batch, drafts, depth=0)
        for depth in range(1, guesses):
            self._attend(act, batch, ends, depth, ops.attend)
            ops.token_shift(act.x, weights.shift, shift, in_order, act.mixed)
            self._guess(act, batch, drafts, depth)

    def _attend(self, act: Activations, batch: Batch, ends: Tensor, depth: int, attend: Attend) -> None:
        ops, weights, ring = self._ops, self._weights, self._state.ring
        # x = ln0(proj [fused or lhd(the last output), le(embedding)] + dep[depth])
        past, token = act.inputs.chunk(2, 1)
        ops.embed(self._embedding, self._sampled, batch, act.embedded)
        ops.copy_rows(
            RowCopy(past, act.normed, weights.deeper_norm) if depth else RowCopy(past, act.fused),
            RowCopy(token, act.embedded, weights.token_norm),
            RowCopy(act.projected, weights.depths[depth].expand_as(past)),
        )
        ops.add_product(act.projected, act.inputs, weights.input)
        ops.copy_rows(
            RowCopy(act.x, act.projected, weights.input_norm),
            RowCopy(act.normed, act.projected, weights.input_norm, weights.attention_norm),
        )
        # x += o(attention(q, k, v) · σ(g))
        ops.project(act.normed, weights.qkvg, act.qkvg)
        ops.rotate(act.qkvg, weights.rotary, ends)
        attend(AttentionInputs.split(act.qkvg, self._heads, ring), ring, batch, act.y, self._window)
        ops.gate(act.y, act.qkvg[:, -act.y.shape[1] :])
        ops.add_product(act.x, act.y, weights.attention_output)

    def _guess(self, act: Activations, batch: Batch, drafts: Tensor, depth: int) -> None:
        """Finish the channel mix, and leave the output in `normed`."""
        ops, weights = self._ops, self._weights
        hidden, logits = self._hidden[: len(act.x)], self.logits[: len(act.x)]
        ops.project(act.mixed, weights.key, hidden, RELU_SQUARED)
        ops.add_sparse_product(act.x, hidden, weights.value)
        ops.copy_rows(RowCopy(act.normed, act.x, weights.output_norm))
        ops.project(act.normed, weights.head, logits)
        ops.guess(logits, weights.vocabulary, batch, drafts, depth)

"""One layer of RWKV-7: the time mix, then the channel mix."""

from dataclasses import dataclass

import torch

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.card import Card
from rwkv7.kernels.expand import Expansion
from rwkv7.kernels.expand_step import expand_step
from rwkv7.kernels.matvec import PendingShift, add_matvec, shift_matvec
from rwkv7.kernels.norm_shift import Shift
from rwkv7.kernels.ops import Ops
from rwkv7.kernels.projection import Projection
from rwkv7.kernels.sparse_matvec import sparse_matvec
from rwkv7.kernels.split_sum import SplitScratch
from rwkv7.kernels.squares import Squares
from rwkv7.kernels.tiled import Weight
from rwkv7.kernels.wkv import WkvInputs, WkvWeights
from rwkv7.model.state import LayerState
from rwkv7.model.workspace import Activations


@dataclass(frozen=True)
class Block:
    is_first: bool
    time_shift: Shift
    projection: Projection  # r, k, v, and the first halves of the four low-rank projections
    expansion: Expansion  # their second halves
    wkv: WkvWeights
    output: Weight  # (inputs, width), with contiguous columns
    channel_shift: Shift
    key: Projection
    value: Weight  # (hidden, width), with contiguous rows where those of zero activations are skipped
    low_rank: Projection | None = None  # those first halves, where r, k and v are stored in another form
    key_columns: torch.Tensor | None = None  # where `key` and `value` are rescaled for `kernels/squares.py`

    def forward(self, ops: Ops, batch: Batch, state: LayerState, act: Activations) -> None:
        inputs = self._wkv_inputs(act)
        rkv, inner = inputs.projected.tensor_split([3 * act.x.shape[1]], 1)
        ops.norm_shift(act.x, self.time_shift, state.time_shift, batch, act.mixed, act.narrow_mixed, None)
        ops.project(act.narrow_mixed or act.mixed, self.projection, rkv if self.low_rank else inputs.projected)
        if self.low_rank:
            ops.project(act.mixed, self.low_rank, inner)
        ops.expand(inner, self.expansion, act.gates)
        if len(batch.step_ends):
            ops.wkv_step(inputs, self.wkv, state.wkv, batch, act.y)
        if len(batch.prompt_slots):
            ops.wkv_chunk(inputs, self.wkv, state.wkv, batch, act.y)
        if act.narrow_y:
            ops.quantize(act.y, act.narrow_y)
        ops.accumulate(act.narrow_y or act.y, self.output, act.x)

        squares = None
        if act.narrow_hidden and self.key_columns is not None:
            squares = Squares(self.key_columns, act.narrow_hidden.scales)
        ops.norm_shift(act.x, self.channel_shift, state.channel_shift, batch, act.mixed, act.narrow_mixed, squares)
        ops.project(act.narrow_mixed or act.mixed, self.key, act.narrow_hidden or act.hidden)
        if act.narrow_hidden:
            ops.accumulate(act.narrow_hidden, self.value, act.x)
        else:
            ops.accumulate_sparse(act.hidden, self.value, act.x)

    def step_few(
        self, card: Card, scratch: SplitScratch, batch: Batch, state: LayerState, act: Activations, following: Weight
    ) -> None:
        """The same in five launches, for so few steps that the gaps between launches matter."""
        inputs = self._wkv_inputs(act)
        pending = PendingShift(state.time_shift, act.mixed[0], batch.slots)
        shift_matvec(card, act.x, self.time_shift, pending, self.projection, inputs.projected, self.low_rank)
        expand_step(card, inputs, self.expansion, self.wkv, state.wkv, pending, batch, act.y)
        add_matvec(card, act.y, self.output, act.x)

        pending = PendingShift(state.channel_shift, act.mixed[0], batch.slots)
        shift_matvec(card, act.x, self.channel_shift, pending, self.key, act.hidden)
        sparse_matvec(card, scratch, act.hidden, self.value, act.x, pending, following)

    def _wkv_inputs(self, act: Activations) -> WkvInputs:
        # The first layer's v is mixed with itself, so it needs no case of its own.
        return WkvInputs(act.first_projected if self.is_first else act.projected, act.first_projected, act.gates)

"""The operations of a verifying pass: those of as many decodes, but with the states' updates going to a log."""

from typing import Any

from torch import Tensor

from rwkv7.kernels.attention.common import Ring
from rwkv7.kernels.norm.token_shift import TokenShift
from rwkv7.kernels.row_log import Rows
from rwkv7.kernels.wkv.common import WkvInputs, WkvWeights
from rwkv7.kernels.wkv.verify import wkv_verify
from rwkv7.model.backends.triton.buffers import Buffers
from rwkv7.model.backends.triton.operations import TritonOperations
from rwkv7.model.formats.base import LaunchContext
from rwkv7.model.operations import Intermediate


class VerifyingOperations(TritonOperations):
    """Each state is `Logged`."""

    def __init__(self, context: LaunchContext, buffers: Buffers, rows: Rows, sampled: Tensor) -> None:
        super().__init__(context, buffers, rows.batch(), sampled)
        self._rows = rows

    def token_shift(self, x: Tensor, shift: TokenShift, state: Any) -> Intermediate:
        self._norm_shift(x, shift, state.state, log=state.log)
        return self._out.mixed

    def wkv(
        self, projected: Tensor, first_projected: Tensor, gates: Intermediate, weights: WkvWeights, state: Any
    ) -> Tensor:
        inputs = WkvInputs(projected, first_projected, self._out.gates)
        wkv_verify(self._gpu, inputs, weights, state, self._rows, self._out.y)
        return self._out.y

    def attend(self, projected: Tensor, ring: Ring, window: int) -> Tensor:
        """Each row is a decode that reads the rows before it from the ring. A window of one only stores them there."""
        super().attend(projected, ring, window=1)
        return super().attend(projected, ring, window)

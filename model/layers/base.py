"""What the network asks of a layer."""

from typing import Any, NamedTuple, Protocol

import torch

from rwkv7.kernels.row_log import RowLog
from rwkv7.model.operations import Operations
from rwkv7.model.state import StatePool


class ResidualStream(NamedTuple):
    """What passes from layer to layer."""

    x: torch.Tensor  # the residual stream: (tokens, width)
    first_projected: torch.Tensor | None = None  # the first layer's r, k and v, for the value residual


class Layer(Protocol):
    def state(self, pool: StatePool) -> Any:
        """Return this layer's views of the pool, as `forward` takes them."""

    def logged_state(self, pool: StatePool, log: RowLog) -> Any:
        """Return the state as a verifying pass takes it, with each part that it may not change `Logged`."""

    def forward(self, ops: Operations, stream: ResidualStream, state: Any) -> ResidualStream: ...

"""The operations that layers are written in. Each backend implements them, and so does training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rwkv7.kernels.attention.common import Ring
from rwkv7.kernels.matmul.expand import Expansion
from rwkv7.kernels.matmul.stacked_weights import Projection
from rwkv7.kernels.norm.token_shift import TokenShift
from rwkv7.kernels.wkv.common import WkvWeights
from rwkv7.model.formats.base import Matrix

# A result that a layer only hands to the next operation. A backend may quantise it, or put off working it out.
Intermediate = Any


class Operations(ABC):
    """The operations for one batch, with a row for each token.

    They update states in place, and may do the same to x. A result lasts until the same operation is called again.
    """

    @abstractmethod
    def embed(self, table: Matrix) -> Tensor:
        """Return the table's row for each token."""

    @abstractmethod
    def token_shift(self, x: Tensor, shift: TokenShift, state: Tensor) -> Intermediate:
        """Normalise x, and mix each token with the one before it, once for each of the shift's mixes."""

    @abstractmethod
    def project(self, mixed: Intermediate, projections: Sequence[Projection[Matrix]], *, keep: bool) -> Tensor:
        """Multiply each part by its mix, and return the results side by side. With `keep`, they last the whole pass."""

    @abstractmethod
    def expand(self, inner: Tensor, expansion: Expansion) -> Intermediate:
        """Apply the second halves of the low-rank projections."""

    @abstractmethod
    def wkv(
        self, projected: Tensor, first_projected: Tensor, gates: Intermediate, weights: WkvWeights, state: Tensor
    ) -> Tensor:
        """Advance the state, and return its normalised and gated output. `kernels/wkv/common.py` has the equations."""

    def attend(self, projected: Tensor, ring: Ring, window: int) -> Tensor:
        """Attend with q, k and v, and add k and v to the ring: see `kernels/attention/common.py`. Not for training."""
        raise NotImplementedError

    @abstractmethod
    def relu_squared(self, mixed: Intermediate, key: Projection[Matrix]) -> Intermediate:
        """Return relu(mixed @ keyᵀ)²."""

    @abstractmethod
    def add_product(self, x: Tensor, y: Tensor, matrix: Matrix) -> Tensor:
        """Return x + y @ matrixᵀ."""

    @abstractmethod
    def add_sparse_product(self, x: Tensor, hidden: Intermediate, matrix: Matrix) -> Tensor:
        """Return x + hidden @ matrixᵀ, for the result of `relu_squared`, most of which is zero."""

    def settle(self, x: Tensor) -> Tensor:
        """Return x with every product added. A backend may otherwise leave the last one to the next `token_shift`."""
        return x

"""What compiling a kernel needs to know of a matrix's format. `weights/grouped_format.py` has the format.

A group's scale, like its minimum, is its block's *base* times its own *factor*. A format may lack either.
"""

from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.compiler import inline
from rwkv7.kernels.cpu.pointers import as_float16, as_float32, as_int8, load
from rwkv7.kernels.cpu.simd import to_float, zeros

RUN = 32  # inputs whose codes are packed together


class GroupValuesLike(Protocol):
    @property
    def bases(self) -> NDArray[np.floating[Any]]: ...
    @property
    def multipliers(self) -> NDArray[np.int8] | None: ...


class GroupedLike(Protocol):
    """As in `weights/grouped_format.py`. Its bases may also be float32, one for a whole row."""

    @property
    def packed(self) -> NDArray[np.uint8]: ...
    @property
    def scales(self) -> GroupValuesLike: ...
    @property
    def minimums(self) -> GroupValuesLike | None: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def group_size(self) -> int: ...
    def take(self, rows: slice) -> Self: ...
    def codes(self) -> NDArray[np.uint8]: ...


class Encoding(NamedTuple):
    bits: int  # 16 stands for float16 weights, which have no scales
    group: int = RUN
    has_minimums: bool = False
    base_bytes: int = 0  # 0, 2 for float16, or 4 for float32
    factor_bytes: int = 0  # 0, 1 for int8, or 2 for float16

    @classmethod
    def of(cls, matrix: GroupedLike) -> "Encoding":
        bases, factors = scale_levels(matrix)
        bits, group = matrix.packed.shape[2] * 8 // RUN, min(matrix.group_size, RUN)
        sizes = (0 if level is None else level.itemsize for level in (bases, factors))
        return cls(bits, group, matrix.minimums is not None, *sizes)

    @property
    def is_float16(self) -> bool:
        return self.bits == 16

    @property
    def zero(self) -> int:
        """What is subtracted from a code before it is scaled."""
        return 0 if self.has_minimums else 1 << self.bits - 1

    @property
    def kinds(self) -> int:
        """How many numbers a group has: a scale, and perhaps a minimum."""
        return 1 + self.has_minimums


def scale_levels(matrix: GroupedLike) -> tuple[NDArray[Any] | None, NDArray[Any] | None]:
    """Return the bases, (outputs, blocks, kinds), and the factors, (outputs, groups, kinds)."""
    kinds = [values for values in (matrix.scales, matrix.minimums) if values is not None]
    bases = np.stack([values.bases for values in kinds], axis=-1)
    if multipliers := [values.multipliers for values in kinds if values.multipliers is not None]:
        return bases, np.stack(multipliers, axis=-1)
    return (None, bases) if matrix.group_size <= RUN else (bases, None)


@inline
def load_level(pointer, size, vectors):
    """Load bases or factors of `size` bytes each. Where there are none, they are ones, which LLVM optimises away."""
    if size == 1:
        return to_float(load(as_int8(pointer), vectors))
    if size == 2:
        return load(as_float16(pointer), vectors)
    if size == 4:
        return load(as_float32(pointer), vectors)
    return zeros(1, vectors) + 1.0

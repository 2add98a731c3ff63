"""Triton, or just enough of its names to import the kernels' modules where it cannot be installed (macOS, Windows)."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

__all__ = ["HAS_TRITON", "INTERPRETED", "TensorDescriptor", "cuda", "kernel", "libdevice", "tl", "triton"]

try:
    import triton
    import triton.language as tl
    from triton.language.extra import cuda, libdevice
    from triton.tools.tensor_descriptor import TensorDescriptor

    HAS_TRITON = True
except ImportError:
    triton = SimpleNamespace(jit=lambda function, **options: function, heuristics=lambda values: lambda jitted: jitted)
    tl = SimpleNamespace(constexpr=lambda value: value)
    cuda = libdevice = TensorDescriptor = None
    HAS_TRITON = False

# The interpreter runs neither assembly nor libdevice, so those few lines have a longer form for it.
INTERPRETED = tl.constexpr(HAS_TRITON and triton.knobs.runtime.interpret)


def kernel(**options: object) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit` for a function that the host launches. Every launch fuses multiplications with additions.

    Triton's own default for that depends on its version, and it changes both speed and rounding.
    """
    with_fusion = triton.heuristics({"enable_fp_fusion": lambda arguments: True})
    return lambda function: with_fusion(triton.jit(function, **options))

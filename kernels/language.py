"""Triton, or just enough of its names to import the twins where it cannot be installed (macOS, Windows)."""

from types import SimpleNamespace

__all__ = ["HAS_TRITON", "INTERPRETED", "TensorDescriptor", "cuda", "libdevice", "tl", "triton"]

try:
    import triton
    import triton.language as tl
    from triton.language.extra import cuda, libdevice
    from triton.tools.tensor_descriptor import TensorDescriptor

    HAS_TRITON = True
except ImportError:
    triton = SimpleNamespace(jit=lambda kernel=None, **options: kernel or (lambda kernel: kernel))
    tl = SimpleNamespace(constexpr=lambda value: value)
    cuda = libdevice = TensorDescriptor = None
    HAS_TRITON = False

# The interpreter runs neither assembly nor libdevice, so those few lines have a longer form for it.
INTERPRETED = tl.constexpr(HAS_TRITON and triton.knobs.runtime.interpret)

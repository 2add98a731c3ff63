"""Triton, or just enough of its names to import the twins where it cannot be installed (macOS, Windows)."""

from types import SimpleNamespace

__all__ = ["HAS_TRITON", "TensorDescriptor", "cuda", "tl", "triton"]

try:
    import triton
    import triton.language as tl
    from triton.language.extra import cuda
    from triton.tools.tensor_descriptor import TensorDescriptor

    HAS_TRITON = True
except ImportError:
    triton = SimpleNamespace(jit=lambda kernel=None, **options: kernel or (lambda kernel: kernel))
    tl = SimpleNamespace(constexpr=lambda value: value)
    cuda = TensorDescriptor = None
    HAS_TRITON = False

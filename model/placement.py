"""Where a model runs, in which precision, and on which kernels."""

import contextlib
import logging
from dataclasses import dataclass

import torch

from rwkv7.kernels import tiled
from rwkv7.kernels.card import Card
from rwkv7.kernels.requirements import missing_requirement
from rwkv7.kernels.wkv import HEAD_SIZE
from rwkv7.model.device import choose_device as choose_device  # noqa: PLC0414
from rwkv7.model.quantization import Quantization
from rwkv7.weights.errors import LoadError
from rwkv7.weights.shape import ModelShape

log = logging.getLogger(__name__)

_DTYPES = {"float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class Placement:
    device: torch.device
    weight_dtype: torch.dtype  # of the matrices
    state_dtype: torch.dtype  # of the WKV state
    card: Card | None = None  # set where the Triton kernels run
    quantization: Quantization | None = None

    @property
    def large_dtype(self) -> torch.dtype:
        """Of the large matrices."""
        return self.quantization.dtype if self.quantization else self.weight_dtype

    @property
    def tiles(self) -> bool:
        """Whether the matrices are laid out for a CPU."""
        return not self.card and tiled.suits(self.device, self.large_dtype)

    def embedding_bytes(self, shape: ModelShape) -> int:
        scales = 4 * shape.heads if self.quantization else 0
        return shape.vocab * (shape.width * self.large_dtype.itemsize + scales)

    def weight_bytes(self, shape: ModelShape) -> int:
        large = shape.layers * shape.width * (4 * shape.width + 2 * shape.hidden) + shape.vocab * shape.width
        small = shape.parameters - large - shape.vocab * shape.width
        return self.embedding_bytes(shape) + large * self.large_dtype.itemsize + small * self.weight_dtype.itemsize

    @property
    def activation_dtype(self) -> torch.dtype:
        """The twins compute in fp32 whatever the weights are."""
        return torch.float16 if self.card else torch.float32

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Triton and CUDA graphs work on the calling thread's current device, not on that of their tensors."""
        return torch.cuda.device(self.device) if self.on_gpu else contextlib.nullcontext()


def choose_dtype(name: str | None) -> torch.dtype | None:
    if name is not None and name not in _DTYPES:
        raise LoadError(f"Unknown dtype {name!r}: use float16 or float32.")
    return _DTYPES[name] if name else None


def place(
    shape: ModelShape,
    device: torch.device,
    dtype: torch.dtype | None = None,
    state_dtype: torch.dtype | None = None,
    quantization: Quantization | None = None,
) -> Placement:
    """Fill in the defaults, and log which kernels will run."""
    dtype = dtype or torch.float16
    if dtype == torch.float32 and quantization:
        raise LoadError("A quantized model keeps its other matrices in float16: drop the dtype, or the quantization.")
    if dtype == torch.float32 and state_dtype == torch.float16:
        raise LoadError("A float32 model keeps a float32 state: drop the state dtype, or use dtype float16.")
    state_dtype = state_dtype or (dtype if device.type == "cuda" else torch.float32)
    precision = f"{quantization.name if quantization else dtype} weights, {state_dtype} state".replace("torch.", "")
    if device.type == "cpu":
        log.info("Running on the CPU with PyTorch kernels (%s)", precision)
    elif obstacle := _obstacle(shape, device, dtype):
        log.warning("Running on %s with the slow PyTorch kernels (%s): the fused ones %s", device, precision, obstacle)
    else:
        log.info("Running on %s with Triton kernels (%s)", torch.cuda.get_device_name(device), precision)
        return Placement(device, dtype, state_dtype, Card.of(device), quantization)
    return Placement(device, dtype, state_dtype, None, quantization)


def _obstacle(shape: ModelShape, device: torch.device, dtype: torch.dtype) -> str | None:
    if missing := missing_requirement(device):
        return f"need {missing}"
    if dtype != torch.float16:
        return "work in float16"
    if shape.head_size != HEAD_SIZE:
        return f"need heads of size {HEAD_SIZE}"
    return None

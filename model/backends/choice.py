"""Choosing the backend for a device and a model."""

import logging

import torch

from rwkv7.kernels.gpu import Gpu
from rwkv7.kernels.quant.eight_bit import FP8
from rwkv7.kernels.requirements import missing_requirement
from rwkv7.kernels.wkv.common import HEAD_SIZE
from rwkv7.model.backends.base import Backend
from rwkv7.model.backends.reference import ReferenceBackend
from rwkv7.model.backends.triton.backend import TritonBackend
from rwkv7.model.formats.base import Format
from rwkv7.weights.errors import LoadError
from rwkv7.weights.shape import ModelShape

log = logging.getLogger(__name__)


def choose_backend(
    shape: ModelShape, device: torch.device, format: Format, state_dtype: torch.dtype | None = None
) -> Backend:
    """Return the fastest backend that can run the model, and log which it is."""
    if format.dense_dtype == torch.float32 and state_dtype == torch.float16:
        raise LoadError("A float32 model keeps a float32 state: drop the state dtype, or use dtype float16.")
    state_dtype = state_dtype or (format.dense_dtype if device.type == "cuda" else torch.float32)
    precision = f"{format.name} weights, {str(state_dtype).removeprefix('torch.')} state"

    if device.type == "cpu":
        backend_type = _cpu_backend_type(shape, format)
        log.info("Running on the CPU with %s kernels (%s)", backend_type.name, precision)
        return backend_type(device, format, state_dtype)
    if missing := missing_requirement(device) or _missing_in_model(shape, format):
        message = "Running on %s with the slow PyTorch kernels (%s): the Triton kernels need %s"
        log.warning(message, device, precision, missing)
        return ReferenceBackend(device, format, state_dtype)
    log.info("Running on %s with Triton kernels (%s)", torch.cuda.get_device_name(device), precision)
    return TritonBackend(device, format, state_dtype, Gpu.of(device))


def _cpu_backend_type(shape: ModelShape, format: Format) -> type[Backend]:
    if format.dense_dtype == torch.float32 or format.input_dtype == FP8:
        return ReferenceBackend
    try:
        from rwkv7.model.backends.cpu.backend import CpuBackend
    except (ImportError, OSError) as error:  # Numba is missing, refuses this NumPy, or cannot load LLVM
        missing: str | None = f"Numba ({error})"
    else:
        missing = CpuBackend.missing_in(shape)
        if not missing:
            return CpuBackend
    log.warning("The slow PyTorch kernels will run, because the compiled ones need %s.", missing)
    return ReferenceBackend


def _missing_in_model(shape: ModelShape, format: Format) -> str | None:
    if format.dense_dtype != torch.float16:
        return "float16 weights"
    if shape.head_size != HEAD_SIZE:
        return f"heads of size {HEAD_SIZE}"
    return None

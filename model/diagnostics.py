"""What this machine can run, for `rwkv7 doctor` and `rwkv7 models list`. Problems are logged as warnings."""

import logging
import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import psutil
import torch

from rwkv7.model.backends.choice import choose_backend
from rwkv7.model.backends.reference import ReferenceBackend
from rwkv7.model.device import choose_device
from rwkv7.model.formats.choice import choose_dtype, choose_format, format_for
from rwkv7.model.memory import free_memory, plan_memory
from rwkv7.model.self_check import error_limit, largest_error
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.errors import LoadError, brief
from rwkv7.weights.grouped_format import GroupLayout
from rwkv7.weights.releases import SIZES
from rwkv7.weights.shape import ModelShape

log = logging.getLogger(__name__)

_QUANTIZATIONS = (None, "int8", "int6", "int4")  # the most accurate first
_CHECKED_SHAPE = replace(SIZES["0.1B"], layers=2, vocab=4096)
# As for a GPU's eight-bit inputs: the CPU's kernels round theirs for quantised weights, and the references do not.
_CPU_QUANTIZED_LIMIT = 0.06


def fitting_quantizations(shape: ModelShape, layouts: dict[str, GroupLayout], device: torch.device) -> list[str | None]:
    """Return the values of `--quantize` with which one sequence of a model fits the free memory, the best first."""
    checkpoint = Checkpoint(shape, lambda name: torch.empty(0))  # choosing a format reads no tensor
    checkpoint.layouts = layouts
    fitting = []
    for quantize in _QUANTIZATIONS:
        format = format_for(checkpoint, choose_format(None, quantize, device))
        with suppress(LoadError):
            plan_memory(shape, choose_backend(shape, device, format), free_memory(device), sequences=1)
            fitting.append(quantize)
    return fitting


def describe_hardware() -> Iterator[tuple[str, str]]:
    """Yield a label and a fact for the processor, the GPUs and what Triton builds with."""
    cores = f"{psutil.cpu_count(logical=False)} cores, {torch.backends.cpu.get_cpu_capability()}"
    yield "CPU", f"{cores}, {free_memory(torch.device('cpu')) / 1e9:.1f} GB of memory free"
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    yield "torch is for", f"ROCm {torch.version.hip}" if torch.version.hip else build
    yield "Driver", _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        yield f"GPU {index}", f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 1e9:.1f} GB"
    if not count:
        yield "GPU", "none that torch sees"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # as Triton looks for one
    yield "C compiler", "; ".join(_first_line(compiler, "--version") for compiler in compilers)


def describe_kernels(
    device_name: str | None, dtype: str | None, state_dtype: str | None, quantize: str | None
) -> Iterator[tuple[str, str]]:
    """Yield the device and the kernels that these options give, and how the kernels compare with their references."""
    device = choose_device(device_name)
    yield "Device", f"{device}, {free_memory(device) / 1e9:.1f} GB free"
    format = choose_format(dtype, quantize, device)
    backend = choose_backend(_CHECKED_SHAPE, device, format, choose_dtype(state_dtype))
    yield "Kernels", f"{backend.name}, for {format.name} weights"
    if type(backend) is ReferenceBackend:
        yield "Check", "none, as these are the reference implementations"
        return
    reference, limit = ReferenceBackend(device, format, backend.state_dtype), error_limit(backend)
    if format.is_quantized and not backend.on_gpu:
        limit = _CPU_QUANTIZED_LIMIT
    try:
        with backend.serving(), torch.inference_mode():
            error = largest_error(backend, reference, _CHECKED_SHAPE, _CHECKED_SHAPE.vocab)
    except torch.OutOfMemoryError:
        raise LoadError(f"{device} has too little free memory for the check: stop what else uses it.") from None
    except Exception as failure:  # noqa: BLE001  (compilers, the assembler and the driver each raise their own)
        passed, finding = False, brief(failure)
    else:
        passed, finding = error < limit, f"they differ from their references by {error:.2g}, and the limit is {limit}"
    yield "Check", f"{'passed' if passed else 'failed'}: {finding}"
    if not passed:
        packages = "the driver, torch and Triton" if backend.on_gpu else "Numba"
        log.warning(
            "The %s kernels fail their check: update %s, or send this report. --dtype float32 runs without them.",
            backend.name,
            packages,
        )


def _first_line(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10, check=False)
    except FileNotFoundError:
        return f"no {command[0]}"
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{command[0]} fails ({brief(error)})"
    return (result.stdout or result.stderr).strip().partition("\n")[0]

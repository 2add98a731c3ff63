"""Loading a model into the official `rwkv` package, which benchmarks and tests compare against."""

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch


def official_model(path: Path, strategy: str = "cpu fp32") -> Any:
    """Load a .pth file. The package builds its CUDA kernel only if RWKV_CUDA_ON=1 is set."""
    os.environ["RWKV_V7_ON"] = "1"
    tf32 = torch.backends.cuda.matmul.allow_tf32
    with contextlib.ExitStack() as stack, _output_to_stderr():
        if not hasattr(torch.jit, "script_method"):  # it names parts of TorchScript that torch 2.16 has dropped
            stand_ins: dict[str, Any] = {
                "ScriptModule": torch.nn.Module,
                "script": _unchanged,
                "script_method": _unchanged,
            }
            stack.enter_context(mock.patch.multiple(torch.jit, create=True, **stand_ins))
            stack.enter_context(mock.patch.object(torch._C, "_jit_set_autocast_mode", _unchanged, create=True))
        package = import_module("rwkv.model")
    torch.backends.cuda.matmul.allow_tf32 = tf32  # importing it switches that on for the whole process
    with _output_to_stderr():
        return package.RWKV(model=str(path).removesuffix(".pth"), strategy=strategy)


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Send standard output to standard error, down to its descriptor, to which the kernel's compiler writes."""
    sys.stdout.flush()
    stdout = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _unchanged(value: object) -> object:
    return value

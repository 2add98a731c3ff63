"""What the Triton kernels need of a machine, and what to do where it is missing."""

import os
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path

import torch

from rwkv7.kernels.language import HAS_TRITON, triton


@cache
def missing_requirement(device: torch.device) -> str | None:
    """Return what the kernels lack on a CUDA device, in words that follow "The Triton kernels need", or None."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "an NVIDIA GPU of compute capability 8.0 or later"
    if not HAS_TRITON:
        return "Triton, which is not installed (on Windows, run under WSL)"
    if sys.platform == "linux" and not _has_compiler():
        return "a C compiler: run `apt install gcc libc6-dev`, or `dnf install gcc`"
    if not _has_python_headers():
        python = f"python{sysconfig.get_python_version()}"
        return f"Python's headers: run `apt install {python}-dev`, or `dnf install {python}-devel`"
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's C module and links it with the driver
    except Exception as error:  # noqa: BLE001  (Triton raises assertions, and whatever running the compiler does)
        return (
            f"to build a C module, which failed ({error!s:.200}): run `apt install gcc libc6-dev`, "
            "and put the folder of libcuda.so.1 in LD_LIBRARY_PATH"
        )
    return None


def _has_compiler() -> bool:
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # as Triton looks for one
    return any(map(shutil.which, names))


def _has_python_headers() -> bool:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian keeps none in /usr/local
    return Path(sysconfig.get_path("include", scheme), "Python.h").is_file()

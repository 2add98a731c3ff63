"""Choosing the device, and explaining why a GPU that is there cannot be used."""

import logging
import os
import re
import subprocess

import torch

from rwkv7.kernels.requirements import missing_requirement
from rwkv7.weights.errors import LoadError

log = logging.getLogger(__name__)

_OLDEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
_QUERY = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]


def choose_device(name: str | None) -> torch.device:
    """Return the device that `--device` names: by default the first GPU if torch can use it, and otherwise the CPU.

    Whatever keeps a GPU from running at full speed is reported here, before any model is downloaded.
    """
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", "cuda" if name is None else name)
    if not match:
        raise LoadError(f"Unknown device {name!r}: use cpu, cuda or cuda:N.")
    index = int(match[1] or 0)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index < count and _torch_is_built_for(index):
        device = torch.device("cuda", index)
        if missing := missing_requirement(device):
            log.warning("The slow PyTorch kernels will run, because the Triton kernels need %s.", missing)
        return device

    problem = _diagnose(index, count)
    if name is None:
        if problem:
            log.warning("Running on the CPU. %s", problem)
        return torch.device("cpu")
    if problem:
        raise LoadError(f"Cannot use device {name}. {problem}")
    raise LoadError(
        f"There is no device {name}: torch sees {count} CUDA GPUs. "
        "Check the driver, give a container its GPU (--gpus all), or use device cpu."
    )


def _torch_is_built_for(index: int) -> bool:
    """Return whether torch has code for a GPU. sm_N also runs on later minor versions, compute_N on any later GPU."""
    if torch.version.hip:
        return True
    major, minor = torch.cuda.get_device_capability(index)
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list())):
        built = divmod(int(number), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return True
    return False


def _diagnose(index: int, count: int) -> str | None:
    """Return why torch cannot use a GPU, and the remedy. None if there is no such GPU, or the user has hidden it."""
    if index < count:
        name, capability = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
        remedy = _install_command("cu126" if capability < (10, 0) else "cu130")
        return f"torch {torch.__version__} has no code for the {name}: {remedy}."
    if count or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        answer = subprocess.run(_QUERY, capture_output=True, text=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return None
    first_line = (answer.stdout or answer.stderr).strip().partition("\n")[0]
    gpu = re.fullmatch(r"(.+), (\d+)[\d.]*, (\d+)\.(\d+)", first_line)
    if not gpu:
        return f"nvidia-smi finds no working GPU ({first_line:.200}): update NVIDIA's driver, or restart the machine."
    return _explain(gpu[1], driver=int(gpu[2]), capability=(int(gpu[3]), int(gpu[4])))


def _explain(name: str, driver: int, capability: tuple[int, int]) -> str:
    """Return why torch does not see a GPU that the driver lists, and the remedy."""
    if driver < _OLDEST_DRIVERS[12]:
        return f"The {name} has driver {driver}, which is too old for torch: install {_OLDEST_DRIVERS[13]} or later."
    if driver >= _OLDEST_DRIVERS[13] and capability >= (7, 5):
        remedy = _install_command("cu130")
    else:
        remedy = _install_command("cu126" if capability < (10, 0) else "cu128")
    cuda = torch.version.cuda
    if cuda is None:
        return f"torch {torch.__version__} was built without CUDA, so it cannot use the {name}: {remedy}."
    if driver < _OLDEST_DRIVERS.get(int(cuda.split(".")[0]), 0):
        return f"The {name} has driver {driver}, which is too old for torch's CUDA {cuda}: update it, or {remedy}."
    return (
        f"torch cannot open the {name}: check CUDA_VISIBLE_DEVICES, "
        "and put the folder of the driver's libcuda.so.1 in LD_LIBRARY_PATH."
    )


def _install_command(build: str) -> str:
    return f"run `pip install uv`, then `uv pip install --reinstall-package torch --torch-backend {build} torch`"

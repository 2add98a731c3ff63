"""What a user is told when a GPU is there and cannot be used, with torch's answers and nvidia-smi as stand-ins."""

import os
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from rig import needs_triton

from rwkv7 import LLM
from rwkv7.kernels import requirements
from rwkv7.model.device import choose_device
from rwkv7.weights.errors import LoadError

CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the stand-in programs are shell scripts")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a program on an otherwise empty path."""

    def write(name, output=""):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CC", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    requirements.missing_requirement.cache_clear()
    yield write
    requirements.missing_requirement.cache_clear()


def show_gpu(monkeypatch, name, capability, architectures):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)


def assert_explained(caplog, pattern):
    """By default with a warning, and with an error where the GPU was asked for."""
    assert choose_device(None).type == "cpu"
    with pytest.raises(LoadError, match=pattern) as refusal:
        choose_device("cuda")
    assert caplog.messages == [str(refusal.value).replace("Cannot use device cuda.", "Running on the CPU.")]


@pytest.mark.parametrize(
    ("cuda", "listed", "pattern"),
    [
        (None, "RTX 4060, 581.57, 8.9", "built without CUDA.*RTX 4060.*uv pip install .* cu130 torch"),
        (None, "GTX 1080, 581.57, 6.1", "built without CUDA.*GTX 1080.* cu126 torch"),
        ("13.0", "RTX 3060, 550.54.14, 8.6", "driver 550.*too old for torch's CUDA 13.0.* cu126 torch"),
        ("13.0", "RTX 5090, 570.86.10, 12.0", "driver 570.* cu128 torch"),
        ("12.6", "A100, 510.47.03, 8.0", "driver 510.*install 580 or later"),
        ("13.0", "L4, 580.65.06, 8.9", "cannot open the L4.*LD_LIBRARY_PATH"),
        ("13.0", "Failed to initialize NVML: Driver/library version mismatch", "version mismatch.*restart"),
    ],
)
def test_a_gpu_that_torch_does_not_see(install, monkeypatch, caplog, cuda, listed, pattern):
    install("nvidia-smi", listed)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert_explained(caplog, pattern)


@pytest.mark.parametrize(
    ("name", "capability", "architectures", "build"),
    [("V100", (7, 0), CUDA_13, "cu126"), ("GTX 1060", (6, 1), CUDA_13, "cu126"), ("B200", (10, 0), CUDA_12, "cu130")],
)
def test_a_gpu_that_torch_has_no_code_for(install, monkeypatch, caplog, name, capability, architectures, build):
    show_gpu(monkeypatch, name, capability, architectures)
    assert_explained(caplog, f"no code for the {name}.*--torch-backend {build} torch")


@pytest.mark.parametrize(("capability", "architectures"), [((6, 1), CUDA_12), ((8, 9), CUDA_13), ((13, 0), CUDA_13)])
def test_code_for_an_earlier_gpu_is_enough(install, monkeypatch, capability, architectures):
    show_gpu(monkeypatch, "GPU", capability, architectures)
    assert choose_device(None) == torch.device("cuda:0")


def test_no_gpu_or_a_hidden_one_is_not_remarked_on(install, monkeypatch, caplog):
    assert choose_device(None).type == "cpu"
    install("nvidia-smi", "RTX 4060, 581.57, 8.9")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(None).type == "cpu"
    assert caplog.messages == []


@needs_triton
@pytest.mark.parametrize(
    ("missing", "remedy"),
    [("gcc", "apt install gcc"), ("Python.h", f"python{sysconfig.get_python_version()}-dev"), ("libc", "libc6-dev")],
)
def test_a_missing_build_tool_is_named_before_the_model_is_looked_for(
    install, monkeypatch, tmp_path, caplog, missing, remedy
):
    def build():
        raise RuntimeError("stdlib.h: No such file")

    show_gpu(monkeypatch, "RTX 4060", (8, 9), CUDA_13)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=build))
    monkeypatch.setattr(requirements, "triton", SimpleNamespace(runtime=SimpleNamespace(driver=driver)))
    monkeypatch.setattr(sysconfig, "get_path", lambda *names: tmp_path)
    for name in {"gcc", "Python.h"} - {missing}:
        install(name)
    with pytest.raises(LoadError, match="no file or folder"):
        LLM(str(tmp_path / "absent.pth"))
    (warning,) = caplog.messages
    assert "PyTorch kernels will run" in warning
    assert remedy in warning
    assert ("stdlib.h" in warning) == (missing == "libc")

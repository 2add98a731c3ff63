"""`rwkv7 doctor`."""

import pytest
import torch

from rwkv7.model import diagnostics, self_check
from rwkv7.weights.shape import ModelShape, Ranks


@pytest.fixture
def doctor(run, monkeypatch):
    """The status and the report. The check runs on a small model."""
    monkeypatch.setattr(diagnostics, "_CHECKED_SHAPE", ModelShape(1, 64, 64, 256, 256, Ranks(32, 32, 0, 32)))
    monkeypatch.setattr(self_check, "BATCHES", ([1, 1, 20], [1]))

    def doctor(*options):
        status, out, err = run("doctor", *options)
        assert err == ""
        return status, out

    return doctor


def test_a_sound_machine_passes(doctor):
    status, out = doctor("--device", "cpu")
    facts = {line[:17].strip(): line[17:] for line in out.splitlines()}
    assert status == 0 and out.endswith("No problems found.\n")
    assert facts["Check"].startswith("passed") and torch.__version__.startswith(facts["torch"])
    assert facts.keys() >= {"rwkv7", "Python", "Driver", "C compiler", "Device", "Kernels"}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["int8", "int6", "int4", "w8a8"])
def test_the_rounding_of_quantized_kernels_is_no_problem(run, mode):
    status, out, _ = run("doctor", "--device", "cpu", "--quantize", mode)
    assert status == 0 and "passed" in out, out


def test_a_kernel_with_wrong_results_is_a_problem_with_a_remedy(doctor, monkeypatch):
    monkeypatch.setattr("rwkv7.model.backends.cpu.backend.CpuBackend.copy_slots", lambda *_: None)
    status, out = doctor("--device", "cpu")
    assert status == 1 and "failed: they differ" in out and "fail their check: update Numba" in out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_torch_cannot_use_is_a_problem_with_a_remedy(doctor, monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla K80, 470.82.01, 3.7'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    status, out = doctor("--dtype", "float32")
    assert status == 1 and "no gcc" in out and "too old for torch: install" in out.partition("Problems:")[2]


def test_the_report_has_no_secret_and_no_user_name(doctor, monkeypatch):
    def broken(*_):
        raise OSError("cannot open /home/lovelace/lib.so, /scratch/lovelace/x or /tmp/torchinductor_lovelace")

    variables = {"HOME": "/home/lovelace", "LOGNAME": "lovelace", "CC": "/home/lovelace/bin/cc", "HF_TOKEN": "hunter2"}
    variables |= {"RWKV7_API_KEY": "hunter2", "RWKV7_SESSION_STORE": "redis://:hunter2@127.0.0.1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(diagnostics, "choose_device", broken)
    status, out = doctor()
    assert status == 1 and "cannot open ~/lib.so" in out and "RWKV7_API_KEY" in out
    assert "lovelace" not in out and "hunter2" not in out

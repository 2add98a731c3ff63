"""The comparison of the kernels with their references at start-up."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from models import FUSED
from rig import DEVICE, HAS_FP8, ON_GPU, needs_triton

from rwkv7.kernels import ops, wkv_autograd
from rwkv7.model import self_check
from rwkv7.model.quantization import QUANTIZATIONS
from rwkv7.weights.releases import SIZES
from rwkv7.weights.shape import ModelShape, Ranks

pytestmark = needs_triton

TINY = ModelShape(layers=1, width=64, head_size=64, hidden=128, vocab=64, ranks=Ranks(32, 32, 0, 32))


@pytest.fixture
def few_batches(monkeypatch):
    if not ON_GPU:  # the interpreter takes a minute for the whole check
        monkeypatch.setattr(self_check, "BATCHES", ([1, 2],))


def do_nothing(*arguments):
    pass


def write_nan(*arguments):
    arguments[-1].fill_(torch.nan)


def fail_to_compile(*arguments):
    raise RuntimeError("ptxas fatal: unknown target")


def test_sound_kernels_are_kept(few_batches, caplog):
    assert self_check.checked(FUSED, TINY) == FUSED
    assert caplog.messages == []


@pytest.mark.parametrize(("fault", "words"), [(do_nothing, "differ"), (write_nan, "nan"), (fail_to_compile, "ptxas")])
def test_a_faulty_kernel_gives_way_to_the_references(few_batches, monkeypatch, caplog, fault, words):
    monkeypatch.setattr(ops, "accumulate", fault)
    assert self_check.checked(FUSED, TINY) == replace(FUSED, card=None)
    (warning,) = caplog.messages
    assert words in warning


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "int8", "w8a8", *["fp8"] * HAS_FP8])
@pytest.mark.parametrize("size", ["0.1B", "7.2B"])
def test_published_shapes_pass(size, mode, caplog):
    placement = replace(FUSED, quantization=QUANTIZATIONS.get(mode))
    assert self_check.checked(placement, SIZES[size]) == placement
    assert caplog.messages == []


def test_faulty_training_kernels_are_found(monkeypatch):
    dtypes = [torch.float16] * 6 + [torch.float32]
    assert wkv_autograd.find_fault(DEVICE, 1, dtypes) is None
    monkeypatch.setattr(wkv_autograd, "gradients", lambda tokens, *others: tokens)
    assert "differ" in wkv_autograd.find_fault(DEVICE, 1, dtypes)


WITHOUT_A_COMPILER = """
import torch
from rwkv7 import LLM, SamplingParams
from rwkv7.autograd import wkv7
print(LLM("demo").generate("User: What is a river?\\n\\nAssistant:", SamplingParams(temperature=0, max_tokens=30)).text)
rows = torch.zeros(6, 5, 1, 64, dtype=torch.float16, device="cuda")
wkv7(*rows, torch.zeros(1, 1, 64, 64, device="cuda"), [5])
"""


@pytest.mark.gpu
def test_a_gpu_answers_without_a_compiler(tmp_path):
    variables = os.environ | {"CC": str(tmp_path / "gcc"), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-P", "-c", WITHOUT_A_COMPILER]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "water" in done.stdout
    assert "for training need a C compiler" in done.stderr

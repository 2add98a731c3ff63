"""The comparison of the kernels with their references at start-up."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from models import FORMATS, TRITON
from rig import DEVICE, HAS_FP8, ON_GPU, needs_triton

from rwkv7 import LLM, SamplingParams
from rwkv7.kernels.wkv.training import autograd
from rwkv7.model import self_check
from rwkv7.model.backends.reference import ReferenceBackend
from rwkv7.model.memory import release_memory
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
    assert self_check.checked(TRITON, TINY, 60) == TRITON
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("kernel", "fault", "words"),
    [
        ("backends.triton.operations.add_up", do_nothing, "differ"),
        ("backends.triton.operations.add_up", write_nan, "nan"),
        ("formats.dense.project", fail_to_compile, "ptxas"),
        ("backends.triton.verify.wkv_verify", write_nan, "nan"),
        ("backends.triton.backend.keep_rows", do_nothing, "differ"),
        ("backends.triton.backend.TritonBackend.sample", do_nothing, "differ"),
    ],
)
def test_a_faulty_kernel_gives_way_to_the_references(few_batches, monkeypatch, caplog, kernel, fault, words):
    monkeypatch.setattr(f"rwkv7.model.{kernel}", fault)
    assert self_check.checked(TRITON, TINY, 60) == ReferenceBackend(TRITON.device, TRITON.format, TRITON.state_dtype)
    (warning,) = caplog.messages
    assert words in warning


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "int8", "w8a8", "int6", "int4", *["fp8"] * HAS_FP8])
@pytest.mark.parametrize("size", ["0.1B", "7.2B"])
def test_published_shapes_pass(size, mode, caplog):
    backend = replace(TRITON, format=FORMATS[mode])
    release_memory(DEVICE)
    before = torch.cuda.memory_reserved()
    assert self_check.checked(backend, SIZES[size], 65530) == backend
    assert torch.cuda.memory_reserved() - before < 100 * 2**20, "only cuBLAS's workspace stays"
    assert caplog.messages == []


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["backends.triton.operations.wkv_deferred", "deferred_updates.merge_log"])
def test_faulty_deferred_updates_are_found(monkeypatch, kernel):
    assert self_check.checked(TRITON, TINY, 60) == TRITON
    monkeypatch.setattr(f"rwkv7.model.{kernel}", do_nothing)
    assert self_check.checked(TRITON, TINY, 60) != TRITON


def test_faulty_training_kernels_are_found(monkeypatch):
    dtypes = [torch.float16] * 6 + [torch.float32]
    assert autograd.find_fault(DEVICE, 1, dtypes) is None
    monkeypatch.setattr(autograd, "gradients", lambda tokens, *others: tokens)
    assert "differ" in autograd.find_fault(DEVICE, 1, dtypes)


@pytest.mark.gpu
def test_a_model_answers_in_spite_of_a_faulty_kernel(monkeypatch, caplog):
    monkeypatch.setattr("rwkv7.model.backends.triton.operations.add_up", do_nothing)
    with LLM("demo") as llm:
        answer = llm.generate("User: What is a river?\n\nAssistant:", SamplingParams(temperature=0, max_tokens=30))
    assert "water" in answer.text
    assert "differ from their references" in caplog.text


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

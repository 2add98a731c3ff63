import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from models import CPU, CPU_HALF, EXACT, FORMATS, make_runner, quantized, read_in_pieces
from random_model import write_random_model
from rig import error

from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.backends.choice import choose_backend
from rwkv7.model.backends.cpu.backend import CpuBackend
from rwkv7.model.backends.cpu.cores import usable_cores
from rwkv7.model.backends.reference import ReferenceBackend
from rwkv7.model.formats.dense import FLOAT16, FLOAT32
from rwkv7.model.loader import load_network
from rwkv7.weights.checkpoint import Checkpoint, open_checkpoint
from rwkv7.weights.releases import SIZES


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pth"
    return open_checkpoint(write_random_model(path, layers=3, width=192, hidden=200, vocab=250, ranks=(3, 48, 17, 96)))


@pytest.fixture
def tokens():
    return torch.randint(250, (130,)).tolist()


def all_logits(checkpoint, backend, tokens):
    runner = make_runner(checkpoint, backend)
    runner.pool.clear([0])
    runner.forward([Feed(0, 0, tokens)])
    return runner.logits_at(slice(len(tokens)))


@pytest.mark.parametrize(("state_dtype", "limit"), [(torch.float32, 1e-5), (torch.float16, 1e-3)])
def test_it_equals_the_reference_backend(checkpoint, tokens, state_dtype, limit):
    ours = make_runner(checkpoint, CpuBackend(CPU, FLOAT16, state_dtype))
    theirs = make_runner(checkpoint, ReferenceBackend(CPU, FLOAT32, state_dtype))
    theirs.network.embedding.stored.copy_(ours.network.embedding.stored)  # all other weights are exact in float16
    results = []
    for runner in (ours, theirs):
        runner.pool.clear([2])
        logits = read_in_pieces(runner, tokens, [1, 2, 100, 101, 130], slot=2)
        results.append([logits, runner.logits_at(slice(3, 20)), *runner.pool.views(2).values()])
    assert max(map(error, *results)) < limit


@pytest.mark.parametrize("mode", [None, "int8", "int4"])
def test_stored_states_fit_it_and_the_reference_alike(checkpoint, mode):
    backends = quantized(CPU_HALF, mode), ReferenceBackend(CPU, FORMATS[mode], torch.float32)
    assert (
        len({(load_network(checkpoint, each).fingerprint, each.state_layout(checkpoint.shape)) for each in backends})
        == 1
    )


@pytest.mark.parametrize("mode", [None, "int8"])
def test_neither_neighbours_nor_slices_nor_threads_change_a_bit(checkpoint, tokens, mode):
    alone = make_runner(checkpoint, replace(quantized(CPU_HALF, mode), threads=1))
    alone.pool.clear([0])
    expected = read_in_pieces(alone, tokens, range(1, 131))
    crowded = make_runner(checkpoint, replace(quantized(CPU_HALF, mode), threads=3))
    crowded.pool.clear(range(4))
    crowded.forward([Feed(1, 0, tokens[::-1]), Feed(3, 0, tokens[:129]), Feed(0, 0, [5])])
    assert torch.equal(crowded.logits[1], expected[-2])
    crowded.forward([Feed(0, 1, tokens[:9]), Feed(2, 0, [1]), Feed(3, 129, tokens[129:])])
    assert torch.equal(crowded.logits[2], expected[-1])


def test_rounding_the_activations_adds_less_error_than_int8_weights_do(checkpoint, tokens):
    backends = quantized(CPU_HALF, "int8"), ReferenceBackend(CPU, FORMATS["int8"], torch.float32), EXACT
    ours, unrounded, exact = (all_logits(checkpoint, backend, tokens) for backend in backends)
    assert error(ours, unrounded) < error(unrounded, exact)


def test_int8_survives_an_enormous_channel_before_the_first_output_matrix(checkpoint, tokens):
    def tensor(name):
        value = checkpoint.tensor(name).clone()
        if name == "blocks.0.att.ln_x.bias":
            value[7] = 500
        if name == "blocks.0.att.output.weight":
            value[:, 7] = 0
        return value

    plain, spiked = (
        error(all_logits(each, quantized(CPU_HALF, "int8"), tokens), all_logits(each, EXACT, tokens))
        for each in (checkpoint, Checkpoint(checkpoint.shape, tensor))
    )
    assert spiked < 1.5 * plain


@pytest.mark.parametrize("mode", [None, "int8"])
def test_a_state_that_is_not_finite_spoils_only_its_own_logits(checkpoint, mode):
    runner = make_runner(checkpoint, quantized(CPU_HALF, mode))
    runner.pool.clear([0, 1])
    runner.pool.tensors["wkv"][0, 0, 1, 2, 3] = torch.nan
    runner.forward([Feed(0, 0, [1]), Feed(1, 0, [1])])
    assert not runner.logits[0].isfinite().any()
    assert runner.logits[1].isfinite().all()


def test_which_backend_a_cpu_gets(monkeypatch, caplog):
    shape = SIZES["0.1B"]
    assert type(choose_backend(shape, CPU, FLOAT16)) is CpuBackend
    assert type(choose_backend(shape, CPU, FLOAT32)) is ReferenceBackend
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert type(choose_backend(replace(shape, head_size=24), CPU, FLOAT16)) is ReferenceBackend
    assert "need a head size" in caplog.text
    for name in [name for name in sys.modules if name.startswith(("rwkv7.kernels.cpu.", "rwkv7.model.backends.cpu."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "numba", None)
    assert type(choose_backend(shape, CPU, FLOAT16)) is ReferenceBackend
    assert "need Numba" in caplog.text


@pytest.mark.slow
def test_a_numba_that_cannot_compile_costs_only_speed(tmp_path):
    command = [sys.executable, "-P", "-m", "rwkv7", "generate", "Once", "--model", "demo", "--device", "cpu"]
    variables = {"NUMBA_DISABLE_JIT": "1", "RWKV7_MAX_TOKENS": "3", "RWKV7_DATA_DIR": str(tmp_path)}
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "need a Numba that can compile here" in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (
            {
                f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}"
                for cpu in range(8)
            },
            4,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "25000 100000"}, 1),
        ({"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/cpu.max": "300000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


def test_serving_takes_only_its_own_thread_off_torchs_pool():
    torch.set_num_threads(2)
    try:
        with CPU_HALF.serving(), ThreadPoolExecutor() as other:
            assert (torch.get_num_threads(), other.submit(torch.get_num_threads).result()) == (1, 2)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)

"""RWKV-X on each backend, against the `rwkv-x` package's logits and against the reference backend."""

from dataclasses import replace

import pytest
import torch
from models import CPU_HALF, EXACT, TRITON, make_runner, quantized, read, read_in_pieces
from random_model import write_random_model
from rig import needs_triton
from safetensors.torch import load_file

from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.host_pool import HostPool
from rwkv7.model.memory import plan_memory
from rwkv7.model.verifier import Verifier
from rwkv7.weights.checkpoint import open_checkpoint
from rwkv7.weights.releases import RWKV_X_SIZES
from rwkv7.weights.source import open_model

ENDS = [1, 2, 3, 70, 71, 75, 240, 241, 300]  # decodes, and prefills shorter and longer than the ring
TOKENS = torch.randint(256, (300,), generator=torch.Generator().manual_seed(0)).tolist()
ON_TRITON = [needs_triton, pytest.mark.slow]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("model") / "x.pth", attention_layers=1)


def with_window(path, window):
    return open_model(str(path), None, "cpu", window).checkpoint


@pytest.mark.parametrize("window", [None, 64])
@pytest.mark.parametrize(
    ("backend", "limit"),
    [(EXACT, 2e-4), (CPU_HALF, 2.2e-2), pytest.param(TRITON, 6e-2, marks=ON_TRITON)],
    ids=["exact", "cpu", "triton"],
)
def test_logits_are_those_of_the_package(reference, backend, limit, window):
    folder = reference / "attention/rwkv-x"
    golden = load_file(folder / "expected.safetensors")
    assert golden["ring"] == 64
    runner = make_runner(with_window(folder / "model.pth", window), backend)
    runner.pool.clear([3])
    logits = read_in_pieces(runner, golden["tokens"].tolist(), ENDS, slot=3)
    expected = golden["ring_logits" if window else "logits"][torch.tensor(ENDS) - 1]
    assert (logits - expected).abs().max() < limit


@pytest.mark.parametrize("mode", ["int8", "w8a8", "int6", "int4"])
@pytest.mark.parametrize("backend", [CPU_HALF, pytest.param(TRITON, marks=ON_TRITON)], ids=["cpu", "triton"])
def test_quantized_kernels_agree_with_their_references(model, backend, mode):
    backend, results = quantized(backend, mode), []
    for each in (backend, replace(EXACT, format=backend.format)):
        runner = make_runner(with_window(model, 100), each)
        runner.pool.clear([0])
        results.append(read_in_pieces(runner, TOKENS, [150, 151, 160]))
    found, expected = results
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.06


@pytest.mark.parametrize("window", [None, 1, 37, 64])
def test_the_cpu_gives_the_same_bits_however_a_prompt_is_split_and_batched(model, window):
    runner = make_runner(with_window(model, window), CPU_HALF, rows=340)
    runner.pool.clear(range(4))
    whole = read(runner, TOKENS)
    for start, end in zip([0, *ENDS], ENDS, strict=False):
        runner.forward([Feed(1, start, TOKENS[start:end]), Feed(2, start, TOKENS[::-1][start:end])])
    assert torch.equal(runner.logits[0], whole)
    assert all(map(torch.equal, runner.pool.views(0).values(), runner.pool.views(1).values()))


@pytest.mark.parametrize("length", [5, 128, 200])
def test_copies_move_the_entries_in_use_and_no_others(model, length):
    runner = make_runner(with_window(model, 64), EXACT)
    pool, host = runner.pool, HostPool(runner.pool, 2)
    pool.clear([0])
    read(runner, TOKENS[:length])
    pool.copy({1: 0})
    host.park(0, 0)
    host.write(1, dict(zip(pool.tensors, host.read(0), strict=True)))
    host.fetch(1, 2)
    pool.start_from(3, pool.views(0))
    assert pool.tensors["keys"][:, :, :, length:].isnan().all()
    first, *others = (read(runner, TOKENS[length : length + 3], slot, length) for slot in range(4))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("backend", "limit"),
    [(EXACT, 1e-4), (CPU_HALF, 0), pytest.param(TRITON, 6e-2, marks=ON_TRITON)],
    ids=["exact", "cpu", "triton"],
)
def test_wrong_guesses_leave_no_trace_where_the_ring_wraps(model, backend, limit):
    runner = make_runner(with_window(model, 64), backend, capture=False)
    verifier, position = Verifier(runner), 125
    runner.pool.clear([0])
    read(runner, TOKENS[:position])
    runner.pool.copy({1: 0})
    for right, wrong in [(1, 4), (3, 2), (2, 0)]:
        size = verifier.forward([Feed(0, position, TOKENS[position : position + right] + [7] * wrong)])
        found = verifier.logits[:right].to("cpu", copy=True)
        verifier.rows.kept[0] = right
        verifier.keep(size)
        runner.pool.copy({2: 0})  # as parking does
        runner.pool.copy({0: 2})
        expected = torch.stack([read(runner, [TOKENS[at]], 1, at) for at in range(position, position + right)])
        assert (found - expected).abs().max() <= limit
        position += right


def test_the_window_is_part_of_the_fingerprint(model):
    full, same, other = (make_runner(with_window(model, n), EXACT).network.fingerprint for n in (None, 6144, 6143))
    assert full == same != other
    assert open_checkpoint(model).shape.context_length == 6144


@pytest.mark.parametrize(("size", "megabytes"), [("X-0.2B", 77.5), ("X-3.6B", 519.5)])
def test_a_plan_for_a_small_gpu_holds_the_rings_and_their_staging(size, megabytes):
    shape, free = RWKV_X_SIZES[size], 7.5e9
    backend = replace(quantized(TRITON, "int4"), device=torch.device("cuda"))
    state = backend.state_layout(shape).nbytes
    assert state / 1e6 == pytest.approx(megabytes, abs=0.5)
    plan = plan_memory(shape, backend, int(free))
    assert backend.weight_bytes(shape) + (plan.sequences + plan.cached + 2) * state + 0.6e9 < free

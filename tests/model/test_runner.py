"""Batching and slicing change no answer, and touch no slot outside the batch."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import recurrence
import torch
from models import CPU_HALF, EXACT, TRITON, make_runner, read, read_in_pieces
from official import official_model
from random_model import write_random_model
from rig import DEVICE, MODEST_GPU, error, identical, needs_triton

from rwkv7.kernels.batch import Capacity
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.backends.triton.graphs import with_progress
from rwkv7.weights.checkpoint import Checkpoint, open_checkpoint
from rwkv7.weights.synthetic import synthetic_checkpoint

HALF_LIMIT = 0.005  # of the logits' norm


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(write_random_model(tmp_path_factory.mktemp("model") / "model.pth", hidden=200, vocab=250))


def exact_logits(checkpoint, tokens):
    return recurrence.logits(lambda name: checkpoint.tensor(name).to(DEVICE), checkpoint.shape, tokens).cpu()


def random_tokens(count, vocab=250):
    return torch.randint(vocab, (count,)).tolist()


def test_a_prompt_split_at_any_offset(checkpoint):
    tokens, runner = random_tokens(70), make_runner(checkpoint, EXACT)
    expected = exact_logits(checkpoint, tokens)
    for offset in range(1, len(tokens)):
        runner.pool.clear([0])
        logits = read_in_pieces(runner, tokens, [offset, len(tokens)])
        assert (logits - expected[[offset - 1, -1]]).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("backend", "limit"),
    [(EXACT, 1e-5), (CPU_HALF, HALF_LIMIT), pytest.param(TRITON, HALF_LIMIT, marks=[needs_triton, pytest.mark.slow])],
)
def test_mixed_batches_equal_each_sequence_alone(checkpoint, backend, limit):
    runner = make_runner(checkpoint, backend, slots=6)
    texts = {slot: random_tokens(80) for slot in (5, 0, 2)}
    expected = {slot: exact_logits(checkpoint, tokens) for slot, tokens in texts.items()}
    done = dict.fromkeys(texts, 0)
    runner.pool.clear(list(texts))
    for counts in [{5: 1}, {5: 66, 0: 1, 2: 2}, {2: 1, 5: 1, 0: 1}, {0: 1, 2: 1}, {0: 5, 5: 1}]:
        feeds = [Feed(slot, done[slot], texts[slot][done[slot] :][:count]) for slot, count in counts.items()]
        runner.forward(feeds)
        for logits, (slot, count) in zip(runner.logits, counts.items(), strict=False):
            done[slot] += count
            assert error(logits, expected[slot][done[slot] - 1]) < limit
    assert runner.pool.tensors["wkv"][:, [1, 3, 4]].isnan().all()


@pytest.mark.parametrize("seed", range(4))
def test_long_runs_of_one_token_stay_finite_and_close(tmp_path, seed):
    checkpoint = open_checkpoint(write_random_model(tmp_path / "model.pth", seed=seed))
    runner = make_runner(checkpoint, EXACT, rows=1100)
    runner.pool.clear([0])
    assert error(read(runner, [seed] * 1100), exact_logits(checkpoint, [seed] * 1100)[-1]) < 3e-3


def errors_at_61_layers(folder, backend):
    """Ours, and the official package's in float16. No published model is deeper."""
    checkpoint, tokens = open_checkpoint(write_random_model(folder / "model.pth", layers=61)), random_tokens(21)
    runner, expected = make_runner(checkpoint, backend), exact_logits(checkpoint, tokens)[-2:]
    runner.pool.clear([0])
    theirs, _ = official_model(folder / "model.pth", "cpu fp16").forward(tokens, None, full_output=True)
    return error(read_in_pieces(runner, tokens, [20, 21]), expected), error(theirs[-2:], expected)


ROUNDING_ADDS_UP = pytest.mark.xfail(reason="0.0056 with float16 activations", raises=AssertionError, strict=True)


@pytest.mark.parametrize("backend", [CPU_HALF, pytest.param(TRITON, marks=[pytest.mark.gpu, ROUNDING_ADDS_UP])])
def test_61_layers_keep_to_the_limit_of_a_few(tmp_path, backend):
    assert errors_at_61_layers(tmp_path, backend)[0] < HALF_LIMIT


@pytest.mark.gpu
def test_61_layers_are_closer_than_the_official_package_in_float16(tmp_path):
    ours, theirs = errors_at_61_layers(tmp_path, TRITON)
    assert ours < theirs


def test_a_slow_start_reports_its_progress(monkeypatch, caplog):
    now = 0
    monkeypatch.setattr("rwkv7.model.backends.triton.graphs.time", SimpleNamespace(monotonic=lambda: now))
    with caplog.at_level("INFO", "rwkv7"):
        for seconds in with_progress([0, 60, 0, 0]):
            now += seconds
    assert caplog.messages == ["Compiling kernels and capturing graphs: 2 of 4 batch sizes"]


def test_every_batch_within_the_limits_has_a_graph():
    largest = Capacity.with_prefills(2048, 100)
    sizes = TRITON.capacities(largest)
    for _ in range(300):
        steps, prompts = int(torch.randint(101, ())), int(torch.randint(1, largest.prefills + 1, ()))
        lengths = torch.randint(2, (2048 - steps) // prompts + 1, (prompts,)).tolist()
        needed = Capacity.needed_for([Feed(0, 0, [0] * length) for length in [1] * steps + lengths])
        assert any(size.holds(needed) for size in sizes)


@pytest.mark.gpu
def test_every_batch_size_leaves_other_slots_alone_and_compiles_nothing(checkpoint, monkeypatch):
    import triton

    runner = make_runner(checkpoint, TRITON, slots=71, sequences=70)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **launch: pytest.fail(launch["repr"]))
    runner.pool.clear(range(71))
    for size in range(1, 71):
        before = runner.pool.tensors["wkv"].clone(), runner.pool.tensors["shifts"].clone()
        runner.forward([Feed(slot, size, [slot]) for slot in range(size)])
        runner.forward([Feed(0, size, random_tokens(3 * size))] + [Feed(slot, size, [1]) for slot in range(1, size)])
        assert identical(runner.pool.tensors["wkv"][:, size:], before[0][:, size:])
        assert identical(runner.pool.tensors["shifts"][:, :, size:], before[1][:, :, size:])


def shortened(size, layers):
    whole = synthetic_checkpoint(size, str(DEVICE))
    return Checkpoint(replace(whole.shape, layers=layers), whole.tensor)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[1], [1] * 3, [1] * 40, [1, 1, 200]])
def test_a_thousand_repeats_are_bit_identical(lengths):
    runner = make_runner(shortened("1.5B", 3), TRITON, slots=64, sequences=64, rows=256)
    feeds = [Feed(slot, 0, random_tokens(length, 65536)) for slot, length in enumerate(lengths)]
    results = []
    for _ in range(1000):
        runner.pool.clear(range(len(feeds)))
        runner.forward(feeds)
        runner.forward(feeds)
        results.append(runner.logits[: len(feeds)].view(torch.int32).sum())
    assert len(torch.stack(results).unique()) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "layers", "gpu"), [("0.1B", 12, None), ("2.9B", 4, None), ("7.2B", 32, None), ("1.5B", 4, MODEST_GPU)]
)
def test_published_shapes_in_the_highest_slot(size, layers, gpu, record_property):
    checkpoint, sequences = shortened(size, layers), 300  # at 7.2B, more than 2³¹ elements of state
    if torch.cuda.mem_get_info()[0] < 3.5 * checkpoint.shape.parameters:
        pytest.skip("this GPU is too small")
    runner = make_runner(checkpoint, replace(TRITON, gpu=gpu or TRITON.gpu), sequences, sequences, rows=2048)
    tokens, top = random_tokens(1206, 65536), sequences - 1
    expected = exact_logits(checkpoint, tokens)
    runner.pool.clear(range(sequences))
    errors = [error(read(runner, tokens[:1100], top), expected[1099])]
    errors.append(error(read(runner, tokens[1100:1200], top, 1100), expected[1199]))
    for position, neighbours in enumerate([0, 1, 3, 20, 100, 299], 1200):
        others = [Feed(slot, position, random_tokens(1, 65536)) for slot in range(neighbours)]
        runner.forward([*others, Feed(top, position, tokens[position : position + 1])])
        errors.append(error(runner.logits[neighbours], expected[position]))
    record_property("errors", errors)
    assert max(errors) < HALF_LIMIT

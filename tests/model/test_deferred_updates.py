"""Whatever reads a slot finds it complete, though large batches leave their last updates in a log."""

from dataclasses import replace
from random import Random

import pytest
import torch
from models import EXACT, TRITON, make_runner
from random_model import write_random_model
from rig import error, needs_triton

from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.host_pool import HostPool
from rwkv7.model.memory import plan_memory
from rwkv7.weights.checkpoint import open_checkpoint
from rwkv7.weights.releases import SIZES

pytestmark = needs_triton

LIMIT = 0.005
SLOTS = 4


@pytest.fixture
def runners(tmp_path, monkeypatch):
    """One that defers from three decodes on, and one in float32 that never does."""
    for module in ("deferred_updates", "backends.triton.backend"):
        monkeypatch.setattr(f"rwkv7.model.{module}.FEWEST_DECODES", 3)
    checkpoint = open_checkpoint(write_random_model(tmp_path / "model.pth", layers=2, width=64, hidden=128, vocab=64))
    both = [make_runner(checkpoint, backend, SLOTS, SLOTS, rows=16) for backend in (TRITON, EXACT)]
    for runner in both:
        runner.pool.clear(range(SLOTS))
    return both


def read(runners, lengths, positions, random):
    feeds = [Feed(slot, positions[slot], random.choices(range(64), k=n)) for slot, n in lengths.items()]
    for runner in runners:
        runner.forward(feeds)
    for row, (slot, length) in enumerate(lengths.items()):
        positions[slot] += length
        assert error(runners[0].logits[row], runners[1].logits[row]) < LIMIT


def copy(pool):
    pool.copy({1: 0})


def clear(pool):
    pool.clear([0])


def restart(pool):
    pool.start_from(0, {"wkv": torch.ones_like(pool.views(1)["wkv"])})


def park_and_fetch(pool):
    host = HostPool(pool, 1)
    host.park(0, 0)
    host.fetch(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "between",
    [copy, clear, restart, park_and_fetch, {0: 1}, {0: 5}, {0: 1, 1: 3}],
    ids=["copy", "clear", "restart", "park", "small batch", "prefill", "mixed"],
)
def test_a_slot_with_logged_updates(runners, between):
    random, positions, everyone = Random(0), [0, 1, 2, 3], dict.fromkeys(range(SLOTS), 1)
    read(runners, everyone, positions, random)
    assert not runners[0].pool.tensors["wkv"][:, :3].any(), "these updates are in the log alone"
    if callable(between):
        for runner in runners:
            between(runner.pool)
    else:
        read(runners, between, positions, random)
    read(runners, everyone, positions, random)
    for slot in range(SLOTS):
        assert error(*(runner.pool.views(slot)["wkv"] for runner in runners)) < LIMIT


def test_positions_that_never_advance_do_not_overrun_the_log(runners):
    random = Random(0)
    for _ in range(5):
        read(runners, dict.fromkeys(range(SLOTS), 1), [0] * SLOTS, random)


def test_the_log_is_planned_only_where_it_is_used_and_fits():
    shape, free = SIZES["1.5B"], 80 * 10**9
    assert plan_memory(shape, TRITON, free, 256).logged == 256
    assert plan_memory(shape, TRITON, free, 16).logged == 0
    assert plan_memory(shape, replace(TRITON, state_dtype=torch.float32), free, 256).logged == 0
    tight = plan_memory(shape, TRITON, 12 * 10**9, 1024)
    assert (tight.sequences, tight.logged) == (1024, 0)

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rwkv7.kernels.card import Card
from rwkv7.model.memory import plan_memory
from rwkv7.model.placement import Placement
from rwkv7.model.state import StatePool
from rwkv7.weights.errors import LoadError
from rwkv7.weights.synthetic import synthetic_checkpoint

GPU = Placement(torch.device("cuda"), torch.float16, torch.float16, Card(132, 227 * 1024, overlaps=True))
LARGE = synthetic_checkpoint("7.2B").shape


def test_more_free_memory_gives_more_slots_and_all_of_them_fit():
    sizes = [int(gigabytes * 1e9) for gigabytes in (15.5, 17, 24, 80)]
    plans = [plan_memory(LARGE, GPU, free) for free in sizes]
    assert [plan.sequences for plan in plans] == sorted({plan.sequences for plan in plans})
    for plan, free in zip(plans, sizes, strict=True):
        assert 2 * LARGE.parameters + (plan.sequences + plan.cached) * StatePool.slot_bytes(LARGE, GPU) < free
        assert plan.rows > plan.sequences


@pytest.mark.parametrize(
    ("free", "batch", "remedy"), [(12e9, None, "smaller model"), (24e9, 1000, "Lower --max-batch")]
)
def test_too_little_memory_names_the_remedy(free, batch, remedy):
    with pytest.raises(LoadError, match=f"^Not enough memory on cuda: 14.4 GB of weights.*{remedy}.*$"):
        plan_memory(LARGE, GPU, int(free), batch)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count a process's memory differently")
def test_a_cpu_keeps_little_more_than_the_planned_weights():
    """In a process of its own, because this one's heap has room left by other tests."""
    command = [sys.executable, "-P", Path(__file__).with_name("load_and_measure.py")]
    assert 1 <= float(subprocess.run(command, capture_output=True, check=True).stdout) < 1.5

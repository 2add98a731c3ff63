import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rwkv7.kernels.card import Card
from rwkv7.kernels.quantized import FP8, Quantized
from rwkv7.model.loader import load_network
from rwkv7.model.memory import plan_memory, release_memory
from rwkv7.model.packing import load_packed
from rwkv7.model.placement import Placement
from rwkv7.model.quantization import QUANTIZATIONS
from rwkv7.model.state import StatePool
from rwkv7.weights.checkpoint import Checkpoint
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


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "int8"])
def test_a_gpu_keeps_little_more_than_the_planned_weights(mode):
    whole, placement = synthetic_checkpoint("7.2B", "cuda"), replace(GPU, quantization=QUANTIZATIONS.get(mode))
    shape = replace(whole.shape, layers=8)
    whole.tensor("blocks.1.ln1.bias"), whole.tensor("ln_out.bias")  # making them allocates cuBLAS its workspace
    release_memory(GPU.device)
    before = torch.cuda.memory_reserved()
    network = load_network(Checkpoint(shape, whole.tensor), placement)
    release_memory(GPU.device)
    assert torch.cuda.memory_reserved() - before < 1.02 * placement.weight_bytes(network.shape)


def test_packing_keeps_values_types_and_layouts():
    def load(index):
        codes = torch.arange(15, dtype=torch.int8).view(3, 5) + index
        return Quantized(codes.T, torch.full((3, 1), index / 2)), (None, index, codes.to(FP8))

    packed = load_packed(load, 3, torch.device("cpu"))
    for index, (weight, (*others, narrow)) in enumerate(packed):
        expected, (*expected_others, expected_narrow) = load(index)
        assert others == expected_others
        for found, tensor in zip((weight.codes, weight.scales, narrow), (*expected, expected_narrow), strict=True):
            torch.testing.assert_close(found, tensor, rtol=0, atol=0, check_stride=True)
            assert found.untyped_storage().data_ptr() == packed[0][0].codes.data_ptr()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count a process's memory differently")
def test_a_cpu_keeps_little_more_than_the_planned_weights():
    """In a process of its own, because this one's heap has room left by other tests."""
    command = [sys.executable, "-P", Path(__file__).with_name("load_and_measure.py")]
    assert 1 <= float(subprocess.run(command, capture_output=True, check=True).stdout) < 1.5

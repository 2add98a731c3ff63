import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from models import EXACT, FORMATS

from rwkv7.kernels.gpu import Gpu
from rwkv7.kernels.quant.eight_bit import FP8, Quantized
from rwkv7.model.backends.triton.backend import TritonBackend
from rwkv7.model.loader import load_network
from rwkv7.model.memory import SpeculationBytes, plan_memory, release_memory
from rwkv7.model.weight_arena import WeightArena
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.errors import LoadError
from rwkv7.weights.grouped_format import GroupLayout
from rwkv7.weights.schema import large_matrices
from rwkv7.weights.synthetic import synthetic_checkpoint

GPU = TritonBackend(torch.device("cuda"), FORMATS[None], torch.float16, Gpu(132, 227 * 1024, has_hopper_features=True))
LARGE = synthetic_checkpoint("7.2B").shape


def test_more_free_memory_gives_more_slots_and_all_of_them_fit():
    sizes = [int(gigabytes * 1e9) for gigabytes in (15.5, 17, 24, 80)]
    plans = [plan_memory(LARGE, GPU, free) for free in sizes]
    assert [plan.sequences for plan in plans] == sorted({plan.sequences for plan in plans})
    for plan, free in zip(plans, sizes, strict=True):
        assert 2 * LARGE.parameters + (plan.sequences + plan.cached) * GPU.state_layout(LARGE).nbytes < free
        assert plan.rows > plan.sequences


@pytest.mark.parametrize(
    ("mode", "free", "batch", "remedy"),
    [
        (None, 24e9, 1000, "Lower --max-batch"),
        (None, 12e9, None, "The widest mode that fits is int8: use --quantize int8"),
        (None, 12e9, 1000, "The widest mode that fits is int8: use --quantize int8 and a lower --max-batch"),
        ("fp8", 7.8e9, None, "The widest mode that fits is int6: use --quantize int6"),
        ("int6", 6.7e9, None, "The widest mode that fits is int4: use --quantize int4"),
        ("int4", 5e9, None, "Choose a smaller model"),
    ],
)
def test_too_little_memory_names_the_remedy(mode, free, batch, remedy):
    with pytest.raises(LoadError, match=f"^Not enough memory on cuda: .* is free. {remedy}, or free some memory.$"):
        plan_memory(LARGE, replace(GPU, format=FORMATS[mode]), int(free), batch)
    if named := re.search(r"--quantize (\w+)", remedy):
        assert plan_memory(LARGE, replace(GPU, format=FORMATS[named[1]]), int(free)).sequences > 1


def fits(free):
    try:
        return plan_memory(LARGE, GPU, free, 32)
    except LoadError:
        return None


def test_speculation_that_was_not_asked_for_gives_way():
    asked, default = SpeculationBytes(verifies=True), SpeculationBytes(verifies=True, optional=True)
    free = int(15e9)
    while not fits(free):
        free += int(20e6)
    assert plan_memory(LARGE, GPU, free, 32, speculation=default) == plan_memory(LARGE, GPU, free, 32)
    assert plan_memory(LARGE, GPU, free + int(150e6), 32, speculation=default).verifies
    with pytest.raises(LoadError, match="Not enough memory"):
        plan_memory(LARGE, GPU, free, 32, speculation=asked)


def test_float32_gives_way_to_float16():
    with pytest.raises(LoadError, match="use --dtype float16 in place of --dtype float32"):
        plan_memory(LARGE, EXACT, int(20e9))


def test_the_mode_named_in_place_of_float32_fits_on_the_triton_kernels():
    with pytest.raises(LoadError, match="Not enough memory"):
        plan_memory(LARGE, replace(GPU, format=FORMATS["int6"]), int(7.2e9))
    with pytest.raises(LoadError, match="use --quantize int4 in place of"):
        plan_memory(LARGE, replace(EXACT, device=GPU.device), int(7.2e9))


def test_a_file_that_fits_with_its_own_types_is_not_called_too_large():
    q4_0 = dict.fromkeys(large_matrices(LARGE), GroupLayout(4))
    with pytest.raises(LoadError, match="The widest mode that fits"):
        plan_memory(LARGE, replace(GPU, format=FORMATS["int8"]), int(5.4e9), layouts=q4_0)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "int8", "int4"])
def test_a_gpu_keeps_little_more_than_the_planned_weights(mode):
    whole, backend = synthetic_checkpoint("7.2B", "cuda"), replace(GPU, format=FORMATS[mode])
    shape = replace(whole.shape, layers=8)
    whole.tensor("blocks.1.ln1.bias"), whole.tensor("ln_out.bias")  # making them allocates cuBLAS its workspace
    release_memory(GPU.device)
    before = torch.cuda.memory_reserved()
    network = load_network(Checkpoint(shape, whole.tensor), backend)
    release_memory(GPU.device)
    assert torch.cuda.memory_reserved() - before < 1.02 * backend.weight_bytes(network.shape)


def test_the_arena_keeps_values_types_and_layouts_of_layers_that_differ_in_size():
    def load(index):
        codes = torch.arange(15, dtype=torch.int8).view(3, 5).repeat(1, 100 if index == 0 else 1) + index
        return Quantized(codes.T, torch.full((3, 1), index / 2)), (None, index, codes.to(FP8))

    arena = WeightArena(torch.device("cpu"), 5)
    packed = [arena.adopt(load(index)) for index in range(5)]
    for index, (weight, (*others, eight_bit)) in enumerate(packed):
        expected, (*expected_others, expected_narrow) = load(index)
        assert others == expected_others
        for found, tensor in zip((weight.codes, weight.scales, eight_bit), (*expected, expected_narrow), strict=True):
            torch.testing.assert_close(found, tensor, rtol=0, atol=0, check_stride=True)
            assert found.untyped_storage().data_ptr() == packed[min(index, 2)][0].codes.data_ptr()
    assert packed[-1][0].codes.untyped_storage().nbytes() == 3 * 3 * 512, "no room is left over"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count a process's memory differently")
@pytest.mark.slow
def test_a_cpu_keeps_little_more_than_the_planned_weights():
    """In a process of its own, because this one's heap has room left by other tests."""
    command = [sys.executable, "-P", Path(__file__).with_name("load_and_measure.py")]
    assert 1 <= float(subprocess.run(command, capture_output=True, check=True).stdout) < 1.5

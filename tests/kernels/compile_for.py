"""Compile every kernel that serving launches, for a GPU that need not be there, and print each one's resources.

    python compile_for.py CAPABILITY SHARED_MEMORY SIZE

The real runner makes the launches, on tensors without memory, so the kernels get the arguments they get in service.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from rwkv7.engine.sampler import Sampler
from rwkv7.kernels.batch import Capacity
from rwkv7.kernels.card import Card
from rwkv7.kernels.wkv_autograd import recur
from rwkv7.kernels.wkv_tiles import Tokens
from rwkv7.model.loader import load_network
from rwkv7.model.placement import Placement
from rwkv7.model.quantization import QUANTIZATIONS
from rwkv7.model.runner import Runner
from rwkv7.model.state import StatePool
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.schema import tensor_shapes
from rwkv7.weights.synthetic import synthetic_checkpoint


class AbsentDriver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(capability):
    """Returns the set that will hold every kernel that is launched from now on."""
    built, run = set(), JITFunction.run
    triton.runtime.driver.set_active(AbsentDriver(capability))

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        if not warmup:
            built.add(kernel)
        return kernel

    JITFunction.run = compile_only
    return built


def one_layer(card, size, mode=None, rows=1024):
    shape = replace(synthetic_checkpoint(size).shape, layers=1)
    sizes = tensor_shapes(shape)
    placement = Placement(torch.device("meta"), torch.float16, torch.float16, card)
    checkpoint = Checkpoint(shape, lambda name: torch.empty(sizes[name], device="meta"))
    network = load_network(checkpoint, replace(placement, quantization=QUANTIZATIONS.get(mode)))
    return Runner(network, StatePool(shape, placement, 1024), sequences=1024, rows=rows)


def launch_everything(card, size, modes):
    runner = one_layer(card, size, rows=8192)
    shape = runner.network.shape
    sampler = Sampler(runner, shape.vocab - 6)
    # Between them, these launch every kernel, and each kernel's largest tiles.
    for capacity in [*(Capacity(rows, rows, 0, 0) for rows in (1, 16, 64, 256)), runner.capacity]:
        runner._run_body(capacity)
    runner._run_head(1)
    sampler.sample(1)
    runner.pool.copy({0: 1})
    for mode, sizes_of_batches in modes.items():
        runner = one_layer(card, size, mode)
        for rows in sizes_of_batches:
            runner._run_body(Capacity(rows, rows, 0, 0))
    one_layer(card, "7.2B", "int8")._run_body(Capacity(1, 1, 0, 0))  # wide enough to prefetch
    rows = torch.empty(6, 64, shape.heads, 64, device="meta", requires_grad=True)
    recur(Tokens(*rows), torch.empty(1, shape.heads, 64, 64, device="meta"), [64], fused=True)[0].sum().backward()


def describe(kernel):
    return {
        "name": kernel.name,
        "shared_memory": kernel.metadata.shared,
        "prefetches": "cp.async.bulk.prefetch" in kernel.asm["ptx"],
        "fuses": kernel.metadata.enable_fp_fusion,
    }


if __name__ == "__main__":
    capability, shared_memory = int(sys.argv[1]), int(sys.argv[2])
    kernels = compile_instead_of_launching(capability)
    modes = {"int8": (1, 32, 1024), "fp8" if capability >= 89 else "w8a8": (1024,)}
    if capability == 100:  # whose int8 tensor cores are programmed in a new way
        modes["w8a8"] = (1024,)
    launch_everything(Card(132, shared_memory, overlaps=capability >= 90), sys.argv[3], modes)
    print(json.dumps([describe(kernel) for kernel in kernels]))

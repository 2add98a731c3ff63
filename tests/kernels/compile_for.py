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
from rwkv7.kernels.gpu import Gpu
from rwkv7.kernels.sequence_feed import SAMPLED, Feed
from rwkv7.kernels.wkv.training.autograd import recurrence
from rwkv7.kernels.wkv.training.tiles import RecurrenceInputs
from rwkv7.model.backends.triton.backend import TritonBackend
from rwkv7.model.drafter.drafter import Drafter, Span, drafter_state
from rwkv7.model.formats.choice import QUANTIZED_FORMATS
from rwkv7.model.formats.dense import FLOAT16
from rwkv7.model.loader import load_network
from rwkv7.model.reader import WeightReader
from rwkv7.model.runner import Runner
from rwkv7.model.state import StatePool
from rwkv7.model.verifier import Verifier
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.drafter import synthetic_drafter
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


def without_values(shape):
    sizes = tensor_shapes(shape)
    return Checkpoint(shape, lambda name: torch.empty(sizes[name], device="meta"))


def one_layer(gpu, size, mode=None, rows=1024):
    shape = synthetic_checkpoint(size).shape
    shape = replace(shape, layers=1, attention_layers=min(shape.attention_layers, 1))
    backend = TritonBackend(torch.device("meta"), QUANTIZED_FORMATS.get(mode, FLOAT16), torch.float16, gpu)
    network = load_network(without_values(shape), backend)
    return Runner(network, StatePool(shape, backend, 1024), sequences=1024, rows=rows)


def decode(runner, sequences):
    runner.forward([Feed(slot, 0, [0], predict=slot == 0) for slot in range(sequences)])


def draft(gpu, size):
    shape = replace(synthetic_checkpoint(size).shape, layers=1)
    source = synthetic_drafter(shape, "cpu")
    checkpoint, backend = without_values(shape), TritonBackend(torch.device("meta"), FLOAT16, torch.float16, gpu)
    pool = StatePool(shape, backend, 1, extra=drafter_state(source, backend))
    runner = Runner(load_network(checkpoint, backend), pool, sequences=1, rows=64, taps=source.taps)
    drafter = Drafter(source, checkpoint, runner, Verifier(runner))
    drafter.read([Span(0, 0, 0, [0, SAMPLED])], guesses=2)
    drafter.read_round(4, sequences=1, guesses=0)


def launch_everything(gpu, size, modes):
    runner = one_layer(gpu, size, rows=8192)
    shape = runner.network.shape
    # Between them, these launch every kernel, and each kernel's largest tiles.
    for sequences in (1, 16, 64, 256):
        decode(runner, sequences)
    runner.forward([Feed(0, 0, [0] * 16, predict=False)])
    runner.forward([Feed(0, 0, [0]), Feed(1, 0, [0] * 8191, predict=False)])
    sampler, verifier = Sampler(runner, shape.vocab - 6), Verifier(runner)
    sampler.sample(1)
    verifier.keep(verifier.forward([Feed(0, 0, [0] * 4)]))
    sampler.for_rounds(verifier, sampler.tokens)(4)
    runner.pool.copy({0: 1})
    draft(gpu, "0.1B")
    for mode, sizes_of_batches in modes.items():
        runner = one_layer(gpu, size, mode)
        for sequences in sizes_of_batches:
            decode(runner, sequences)
    for mode in ("int8", "int6"):
        decode(one_layer(gpu, "7.2B", mode), 1)  # wide enough to prefetch, and for the longest rows
    for mode in (None, "w8a8"):
        one_layer(gpu, "X-0.2B", mode).forward([Feed(0, 0, [0]), Feed(1, 0, [0] * 1023, predict=False)])
    rows = torch.empty(6, 64, shape.heads, 64, device="meta", requires_grad=True)
    recurrence(RecurrenceInputs(*rows), torch.empty(1, shape.heads, 64, 64, device="meta"), [64], fused=True)[
        0
    ].sum().backward()


def describe(kernel):
    return {
        "name": kernel.name,
        "shared_memory": kernel.metadata.shared,
        "prefetches": "cp.async.bulk.prefetch" in kernel.asm["ptx"],
        "fuses": kernel.metadata.enable_fp_fusion,
    }


if __name__ == "__main__":
    capability, shared_memory = int(sys.argv[1]), int(sys.argv[2])
    WeightReader.fingerprint = lambda self: ""  # there are no values to hash
    kernels = compile_instead_of_launching(capability)
    modes = {"int8": (1, 32, 256, 1024), "w8a8": (1024,), "int4": (1, 32, 64, 256, 1024), "int6": (1, 64, 256)}
    if capability >= 89:
        modes["fp8"] = (1024,)
    launch_everything(Gpu(132, shared_memory, has_hopper_features=capability >= 90), sys.argv[3], modes)
    print(json.dumps([describe(kernel) for kernel in kernels]))

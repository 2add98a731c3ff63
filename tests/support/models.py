"""Runners for the model tests, on the references or on the Triton kernels."""

from dataclasses import replace

import torch
from rig import DEVICE, GPU

from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.backends.choice import choose_backend
from rwkv7.model.backends.reference import ReferenceBackend
from rwkv7.model.backends.triton.backend import TritonBackend
from rwkv7.model.formats.choice import QUANTIZED_FORMATS
from rwkv7.model.formats.dense import FLOAT16, FLOAT32
from rwkv7.model.loader import load_network
from rwkv7.model.runner import Runner
from rwkv7.model.state import StatePool
from rwkv7.weights.releases import SIZES

CPU = torch.device("cpu")
FORMATS = {None: FLOAT16, **QUANTIZED_FORMATS}
EXACT = ReferenceBackend(CPU, FLOAT32, torch.float32)
CPU_HALF = choose_backend(SIZES["0.1B"], CPU, FLOAT16)
TRITON = TritonBackend(DEVICE, FLOAT16, torch.float16, GPU)


def quantized(backend, mode):
    """On a CPU, the backend that a user gets for that format."""
    if backend is CPU_HALF:
        return choose_backend(SIZES["0.1B"], CPU, FORMATS[mode])
    return replace(backend, format=FORMATS[mode])


def make_runner(checkpoint, backend, slots=4, sequences=4, rows=320, capture=True):
    """Every slot starts as NaN, so that reading one that was not cleared shows."""
    pool = StatePool(checkpoint.shape, backend, slots)
    for tensor in pool.tensors.values():
        tensor.fill_(torch.nan)
    return Runner(load_network(checkpoint, backend), pool, sequences, rows, capture)


def read(runner, tokens, slot=0, position=0):
    """The logits after `tokens`."""
    runner.forward([Feed(slot, position, tokens)])
    return runner.logits[0].to("cpu", copy=True)


def read_in_pieces(runner, tokens, ends, slot=0):
    """The logits after each prefix whose length is in `ends`."""
    starts = [0, *ends]
    return torch.stack([read(runner, tokens[a:b], slot, a) for a, b in zip(starts, ends, strict=False)])

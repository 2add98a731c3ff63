"""Runners for the model tests, on the twins or on the Triton kernels."""

import torch
from rig import CARD, DEVICE

from rwkv7.kernels.feed import Feed
from rwkv7.model.loader import load_network
from rwkv7.model.placement import Placement
from rwkv7.model.runner import Runner
from rwkv7.model.state import StatePool

EXACT = Placement(torch.device("cpu"), torch.float32, torch.float32)
CPU_HALF = Placement(torch.device("cpu"), torch.float16, torch.float32)
FUSED = Placement(DEVICE, torch.float16, torch.float16, CARD)


def make_runner(checkpoint, placement, slots=4, sequences=4, rows=320):
    """Every slot starts as NaN, so that reading one that was not cleared shows."""
    pool = StatePool(checkpoint.shape, placement, slots)
    pool.wkv.fill_(torch.nan)
    pool.shifts.fill_(torch.nan)
    return Runner(load_network(checkpoint, placement), pool, sequences, rows)


def read(runner, tokens, slot=0, position=0):
    """The logits after `tokens`."""
    runner.forward([Feed(slot, position, tokens)])
    return runner.logits[0].to("cpu", copy=True)


def read_in_pieces(runner, tokens, ends, slot=0):
    """The logits after each prefix whose length is in `ends`."""
    starts = [0, *ends]
    return torch.stack([read(runner, tokens[a:b], slot, a) for a, b in zip(starts, ends, strict=False)])

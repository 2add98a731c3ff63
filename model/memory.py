"""Sharing a device's free memory between weights, activations and states, before any of them is allocated."""

import ctypes
import gc
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from rwkv7.model.buckets import capacity_with_prompts
from rwkv7.model.placement import Placement
from rwkv7.model.state import StatePool
from rwkv7.model.workspace import Workspace
from rwkv7.weights.errors import LoadError
from rwkv7.weights.shape import ModelShape

# Past these sizes a batch gains no more speed.
_GPU_SEQUENCES, _GPU_ROWS = 1024, 8192
_CPU_SEQUENCES, _CPU_ROWS = 32, 512
_SAVING_ROWS = 4096  # int8 is chosen to save memory
_FEWEST_ROWS = 256
_MOST_SEQUENCES = 8192
# A GPU that is ours to fill caches a state for each sequence. Otherwise little will do: the host is 0.2 ms away.
_CACHE_PER_SEQUENCE, _FEWEST_CACHED, _MOST_CACHED = 2 * 2**20, 8, 1024
_MOST_HOST_BYTES, _HOST_STATES_PER_SEQUENCE = 4 * 2**30, 32
_GPU_RESERVE, _CPU_RESERVE = 600 * 2**20, 200 * 2**20  # graphs, compiled kernels, libraries' workspaces, temporaries


@dataclass(frozen=True)
class MemoryPlan:
    sequences: int  # that run at once
    cached: int  # further slots, for states that wait for their next turn
    rows: int  # tokens in one forward pass


def plan_memory(
    shape: ModelShape,
    placement: Placement,
    free: int,
    sequences: int | None = None,
    cache_bytes: int | None = None,
    named_states: int = 0,
) -> MemoryPlan:
    """Unless `sequences` is given, they get up to half of what the weights leave, and the cache up to half the rest."""
    if sequences is not None and not (isinstance(sequences, int) and 1 <= sequences <= _MOST_SEQUENCES):
        raise LoadError(f"The largest batch must be a whole number from 1 to {_MOST_SEQUENCES}, not {sequences!r}.")
    weights = placement.weight_bytes(shape)
    spare = free - weights - (_GPU_RESERVE if placement.on_gpu else _CPU_RESERVE)
    state = StatePool.slot_bytes(shape, placement)
    spare -= (named_states + 1) * state  # the cache always has one slot
    running = state + 3 * 4 * shape.vocab  # with its logits, penalty counts and biases
    most_sequences, rows = (_GPU_SEQUENCES, _GPU_ROWS) if placement.card else (_CPU_SEQUENCES, _CPU_ROWS)
    if placement.quantization and not placement.quantization.narrows_inputs:
        rows = min(rows, _SAVING_ROWS)

    while rows > _FEWEST_ROWS and _workspace_bytes(shape, placement, rows) > spare // 4:
        rows //= 2
    count = sequences or max(min(spare // 2 // running, most_sequences, rows // 2), 1)
    rows = max(rows, 2 * count)  # prompts are still read while every slot decodes
    spare -= _workspace_bytes(shape, placement, rows) + count * running
    if spare < 0:
        if count > 1 and spare + (count - 1) * running > 0:
            remedy = "Lower --max-batch"
        else:
            narrower = {4: ", use float16", 2: ", use --quantize int8", 1: ""}[placement.large_dtype.itemsize]
            remedy = "Choose a smaller model" + narrower
        raise LoadError(
            f"Not enough memory on {placement.device}: {weights / 1e9:.1f} GB of weights and a batch of {count} need "
            f"{(free - spare) / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. {remedy}, or free some memory."
        )
    if cache_bytes is None:
        lean = count * _CACHE_PER_SEQUENCE // state
        wanted = min(max(count if placement.on_gpu and not sequences else lean, _FEWEST_CACHED), _MOST_CACHED)
        cache_bytes = min(wanted * state, spare // 2)
    elif cache_bytes > spare + state:
        raise LoadError(
            f"Not enough memory on {placement.device} for {cache_bytes / 1e9:.1f} GB of cached states: "
            f"{spare / 1e9:.1f} GB is left. Lower that budget, or --max-batch."
        )
    return MemoryPlan(count, max(cache_bytes // state, 1), rows)


def host_budget(pool: StatePool, plan: MemoryPlan, asked: int | None) -> int:
    """Bytes for the states that are parked in host memory."""
    free = free_memory(torch.device("cpu"))
    if asked is None:
        return min(free // 8, _MOST_HOST_BYTES, _HOST_STATES_PER_SEQUENCE * plan.sequences * pool.state_bytes)
    if asked > free:
        raise LoadError(f"{asked / 1e9:.1f} GB of cached states exceed the host's free {free / 1e9:.1f} GB: lower it.")
    return asked


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    available = int(psutil.virtual_memory().available)
    try:  # A container's limit is not in the machine's figures.
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    except (OSError, ValueError):
        return available


def release_memory(device: torch.device) -> None:
    """Hand unused memory back. A dropped model's graphs refer to their runner, so it takes a collection."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def trim_heap() -> None:
    """glibc keeps freed memory that lies between blocks in use. After loading, that is as much again as the weights."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _workspace_bytes(shape: ModelShape, placement: Placement, rows: int) -> int:
    return Workspace(shape, replace(placement, device=torch.device("meta")), capacity_with_prompts(rows, 0)).bytes

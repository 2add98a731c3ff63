"""Sharing a device's free memory between weights, activations and states, before any of them is allocated."""

import ctypes
import gc
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from rwkv7.model.backends.base import Backend
from rwkv7.model.deferred_updates import log_bytes
from rwkv7.model.formats.base import Format
from rwkv7.model.formats.choice import widest_first
from rwkv7.model.host_pool import staging_slots
from rwkv7.model.state import StatePool
from rwkv7.model.verifier import verifier_bytes
from rwkv7.weights.errors import LoadError
from rwkv7.weights.grouped_format import GroupLayout
from rwkv7.weights.shape import ModelShape

_FEWEST_ROWS = 256
_MOST_SEQUENCES = 8192
# A GPU that is ours to fill caches a state for each sequence. Otherwise little will do: the host is 0.2 ms away.
_CACHE_PER_SEQUENCE, _FEWEST_CACHED, _MOST_CACHED = 2 * 2**20, 8, 1024
_MOST_HOST_BYTES, _HOST_STATES_PER_SEQUENCE = 4 * 2**30, 32
_PARKING_BYTES, _FEWEST_PARKED, _MOST_PARKED = 2**30, 2, 8  # it takes two slots to swap a parked state for another
_GPU_RESERVE, _CPU_RESERVE = 600 * 2**20, 200 * 2**20  # graphs, compiled kernels, libraries' workspaces, temporaries


@dataclass(frozen=True)
class MemoryPlan:
    sequences: int  # that run at once
    cached: int  # further slots, for states that wait for their next turn
    rows: int  # tokens in one forward pass
    logged: int  # slots with a log of deferred updates: those of all sequences, or none
    verifies: bool = False  # whether there is room for rounds of speculation


class SpeculationBytes(NamedTuple):
    """What speculation takes beside the model."""

    verifies: bool = False
    drafter: int = 0
    per_slot: int = 0
    per_row: int = 0
    optional: bool = False  # nobody asked for it, so it gives way where memory is short


NO_SPECULATION = SpeculationBytes()


def plan_memory(
    shape: ModelShape,
    backend: Backend,
    free: int,
    sequences: int | None = None,
    cache_bytes: int | None = None,
    named_states: int = 0,
    layouts: Mapping[str, GroupLayout] | None = None,
    speculation: SpeculationBytes = NO_SPECULATION,
) -> MemoryPlan:
    """Divide `free` bytes. By default sequences get up to half of what the weights leave, the cache half the rest.

    `layouts` are those of a quantised checkpoint, which decide what other modes would need.
    """
    if sequences is not None and not (isinstance(sequences, int) and 1 <= sequences <= _MOST_SEQUENCES):
        raise LoadError(f"The largest batch must be a whole number from 1 to {_MOST_SEQUENCES}, not {sequences!r}.")
    count, rows, spare = _divide(shape, backend, free, sequences, named_states, speculation)
    if speculation.optional and spare < (cache_bytes or 0):
        return plan_memory(shape, backend, free, sequences, cache_bytes, named_states, layouts)
    if spare < 0:
        weights = backend.weight_bytes(shape) + speculation.drafter
        remedy = _remedy(shape, backend, free, sequences, named_states, speculation, widest_first(layouts or {}))
        if shape.attention_layers:
            remedy += f", give an --attention-window below {shape.window}"
        raise LoadError(
            f"Not enough memory on {backend.device}: {weights / 1e9:.1f} GB of weights and a batch of {count} need "
            f"{(free - spare) / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. {remedy}, or free some memory."
        )
    state = backend.state_layout(shape).nbytes + speculation.per_slot
    logged = backend.logged_slots(count)
    if logged * log_bytes(shape) > spare - (cache_bytes or 0):  # it only adds speed, so it gives way
        logged = 0
    spare -= logged * log_bytes(shape)
    if cache_bytes is None:
        fills_gpu = backend.on_gpu and not sequences
        wanted = count if fills_gpu else count * _CACHE_PER_SEQUENCE // state
        wanted = min(max(wanted, _FEWEST_CACHED), _MOST_CACHED)
        cache_bytes = min(wanted * state, spare // 2)
    elif cache_bytes > spare + state:
        raise LoadError(
            f"Not enough memory on {backend.device} for {cache_bytes / 1e9:.1f} GB of cached states: "
            f"{spare / 1e9:.1f} GB is left. Lower that budget, or --max-batch."
        )
    return MemoryPlan(count, max(cache_bytes // state, 1), rows, logged, speculation.verifies)


def _divide(
    shape: ModelShape,
    backend: Backend,
    free: int,
    sequences: int | None,
    named_states: int,
    speculation: SpeculationBytes,
) -> tuple[int, int, int]:
    """Return the numbers of sequences and rows, and the bytes that are then left, or lacking."""
    spare = free - backend.weight_bytes(shape) - (_GPU_RESERVE if backend.on_gpu else _CPU_RESERVE)
    state = backend.state_layout(shape).nbytes + speculation.per_slot
    spare -= speculation.drafter + (named_states + 1) * state  # the cache always has one slot
    if backend.on_gpu and shape.attention_layers:  # states without rings are staged within the reserve
        spare -= staging_slots(state) * state
    running = state + 3 * 4 * shape.vocab  # with its logits, penalty counts and biases
    most_sequences, rows = backend.largest_batch()

    while rows > _FEWEST_ROWS and backend.workspace_bytes(shape, rows) > spare // 4:
        rows //= 2
    count = sequences or max(min(spare // 2 // running, most_sequences, rows // 2), 1)
    rows = max(rows, 2 * count)  # prompts are still read while every slot decodes
    spare -= rows * speculation.per_row + (verifier_bytes(shape, backend, count) if speculation.verifies else 0)
    return count, rows, spare - backend.workspace_bytes(shape, rows) - count * running


def _remedy(
    shape: ModelShape,
    backend: Backend,
    free: int,
    sequences: int | None,
    named_states: int,
    speculation: SpeculationBytes,
    modes: Sequence[Format],
) -> str:
    """Name the least that has to change: the batch, or else the widest mode that fits, or else the model."""

    def fits(format: Format, batch: int | None) -> bool:
        other = replace(backend, format=format)
        _, _, spare = _divide(shape, other, free, batch, named_states, speculation)
        if backend.on_gpu and format is not backend.format:  # it may get the Triton kernels, though this one did not
            spare -= format.triton_bytes(shape) - other.weight_bytes(shape)
        return spare >= 0

    if fits(backend.format, None):
        return "Lower --max-batch"
    if _divide(shape, backend, free, sequences, named_states, NO_SPECULATION)[2] >= 0:
        return "Use --speculate off"
    widest = next((format for format in modes if fits(format, None)), None)
    if widest is None:
        return "Choose a smaller model"
    option = f"--quantize {widest.name}" if widest.is_quantized else f"--dtype {widest.name}"
    if backend.format.dense_dtype != widest.dense_dtype:
        option += " in place of --dtype float32"
    if not fits(widest, sequences):
        option += " and a lower --max-batch"
    return f"The widest mode that fits is {widest.name}: use {option}"


def host_cache_slots(pool: StatePool, plan: MemoryPlan, asked: int | None, slot_bytes: int) -> int:
    """Return how many cached states the host has room for. One is the least, besides the `parking_slots`."""
    free, least = free_memory(torch.device("cpu")), (1 + parking_slots(pool)) * slot_bytes
    if least > free:
        remedy = "Give a smaller --attention-window, or free some" if pool.layout.rings else "Free some"
        raise LoadError(
            f"Not enough host memory: idle states need {least / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. {remedy}."
        )
    return max(_host_budget(pool, plan, asked, free) // slot_bytes, 1)


def _host_budget(pool: StatePool, plan: MemoryPlan, asked: int | None, free: int) -> int:
    if asked is None:
        return min(free // 8, _MOST_HOST_BYTES, _HOST_STATES_PER_SEQUENCE * plan.sequences * pool.layout.nbytes)
    if asked > free:
        raise LoadError(f"{asked / 1e9:.1f} GB of cached states exceed the host's free {free / 1e9:.1f} GB: lower it.")
    return asked


def parking_slots(pool: StatePool) -> int:
    """Return how many preempted sequences the host has room for, besides its budget."""
    return min(max(_PARKING_BYTES // pool.layout.nbytes, _FEWEST_PARKED), _MOST_PARKED)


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
    """Have glibc give back freed memory between blocks in use. After loading, that is as large as the weights."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if trim:
        trim(0)

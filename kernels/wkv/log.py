"""A log of updates that a WKV matrix has not had yet.

A token's update is a decay and two outer products, so five vectors record it in a thirteenth of the matrix's bytes.
With g the sum of the log-decays from the first entry up to and including its own, an entry holds

    keys: κ·rate·e^(−g) and k·e^(−g)        values: −S κ and v        g

and the state after it is (matrix + Σ values · keysᵀ) · e^g, summed over the entries so far. *Merging* stores that.
A merge may stop at any entry, which undoes the tokens after it.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.functions import exp
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.wkv.common import HEAD, HEAD_SIZE
from rwkv7.kernels.wkv.decode import locate_head
from rwkv7.kernels.wkv.rounding import round_state_reference, saturate, store_state

MOST_ENTRIES = 8  # in one merge: their keys fill a tensor core's tile, and e^(−g) stays under 128
VECTORS = 5
_KEYS, _VALUES, _DECAY = tl.constexpr(0), tl.constexpr(2), tl.constexpr(4)  # places among an entry's vectors
_VECTORS, _MOST_ENTRIES = tl.constexpr(VECTORS), tl.constexpr(MOST_ENTRIES)
LIFT = 2.0**13  # keeps the slowest g out of fp16's subnormal range
_LIFT = tl.constexpr(LIFT)


def allocate_log(state: torch.Tensor, entries: int) -> torch.Tensor:
    """Return an empty log for a state of (layers, slots, heads, values, keys), in the same precision."""
    layers, _, heads, _, head_size = state.shape
    return state.new_empty(layers, entries, heads, VECTORS, head_size)


@triton.jit
def locate_entry(log, entry, head, WIDTH: tl.constexpr):
    """Return the start of one head's vectors in a layer's log."""
    return log + entry.to(tl.int64) * (_VECTORS * WIDTH) + head * (_VECTORS * HEAD)


@triton.jit
def _in_range(vector, entry):
    return saturate(vector) if entry.dtype.element_ty == tl.float16 else vector


@triton.jit
def write_entry(entry, g, removed, replacement, k, v, inside=None):
    """Record one token, or a tile with one in each row that is `inside`. `removed` is S κ, `replacement` κ·rate."""
    at = entry + tl.arange(0, HEAD)
    lifted = (g * _LIFT).to(entry.dtype.element_ty)
    growth = exp(lifted.to(tl.float32) * (-1 / _LIFT))  # of the rounded g, so that it cancels exactly
    tl.store(at + _KEYS * HEAD, replacement * growth, inside)
    tl.store(at + (_KEYS + 1) * HEAD, _in_range(k * growth, entry), inside)
    tl.store(at + _VALUES * HEAD, _in_range(-removed, entry), inside)
    tl.store(at + (_VALUES + 1) * HEAD, v, inside)
    tl.store(at + _DECAY * HEAD, lifted, inside)


@triton.jit
def locate_tiles(first, last, count, WIDTH: tl.constexpr):
    """Return where the rows of two tiles start, the keys and the values of `count` entries, and which rows exist.

    The entries follow `first`, but the last of them may lie elsewhere.
    """
    row = tl.arange(0, 2 * _MOST_ENTRIES)[:, None]
    entries = tl.where(row // 2 == count - 1, last, first + row // 2 * (_VECTORS * WIDTH))
    at = tl.multiple_of(entries, (16, 16)) + row % 2 * HEAD  # which Triton 3.9 does not see through the choice
    return at + _KEYS * HEAD, at + _VALUES * HEAD, row < 2 * count


@triton.jit
def load_log_decay(entry, exists=True):
    """Return an entry's g."""
    return tl.load(entry + _DECAY * HEAD + tl.arange(0, HEAD), exists, 0.0).to(tl.float32) * (1 / _LIFT)


@triton.jit
def merge_head(state, slot, head, first, last, count, position, WIDTH: tl.constexpr):
    """Merge entries into one matrix. Half of its rows at a time, which is what one warp has the registers for."""
    keys_at, values_at, inside = locate_tiles(first, last, count, WIDTH)
    column = tl.arange(0, HEAD)
    keys, decay = tl.load(keys_at + column, inside, 0.0), exp(load_log_decay(last))
    for start in tl.range(0, HEAD, HEAD // 2, num_stages=1):
        row = start + tl.arange(0, HEAD // 2)
        pointer = locate_head(state, slot, head * HEAD + row, WIDTH)
        matrix, values = tl.load(pointer), tl.load(values_at + row, inside, 0.0)
        merged = tl.dot(values.T, keys, matrix.to(tl.float32), input_precision="ieee") * decay[None, :]
        store_state(pointer, merged, position, head * HEAD + row, column)


@kernel(do_not_specialize=["state_stride", "log_stride"])
def _merge(state, state_stride, log, log_stride, merges, WIDTH: tl.constexpr):
    head, layer, merge = tl.program_id(0), tl.program_id(1).to(tl.int64), merges + 4 * tl.program_id(2)
    slot, first, count, position = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2), tl.load(merge + 3)
    if count <= 0:
        return
    entries = locate_entry(log, layer * log_stride + first, head, WIDTH)
    last = locate_entry(entries, count - 1, 0, WIDTH)
    merge_head(state, layer * state_stride + slot, head, entries, last, count, position, WIDTH)


def merge_log(state: torch.Tensor, log: torch.Tensor, merges: torch.Tensor) -> None:
    """Merge runs of entries into their slots' matrices, in all layers.

    state: (layers, slots, heads, values, keys). merges: int32 (runs, 4), each a slot, its first entry, how many entries
    (none for padding), and the tokens that the sequence has read after them.
    """
    layers, slots, heads, _, _ = state.shape
    _merge[(heads, layers, len(merges))](state, slots, log, log.shape[1], merges, heads * HEAD_SIZE)


def merge_log_reference(state: torch.Tensor, log: torch.Tensor, merges: torch.Tensor) -> None:
    for slot, first, count, position in merges.tolist():
        if count > 0:
            entries = log[:, first : first + count].float()
            keys, values, lifted = entries.split([2, 2, 1], 3)
            matrices = state[:, slot] + torch.einsum("lehpi,lehpj->lhij", values, keys)
            matrices *= (lifted[:, -1] / LIFT).exp()
            state[:, slot] = round_state_reference(matrices, merges.new_full((len(state),), position), state.dtype)

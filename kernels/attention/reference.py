"""The PyTorch reference of attention over a ring. `common.py` has the formula."""

from collections.abc import Iterator

import torch

from rwkv7.kernels.attention.common import AttentionInputs, Ring
from rwkv7.kernels.batch import Batch

_QUERIES = 256  # at a time, which bounds the scores' memory


def attend_reference(
    inputs: AttentionInputs,
    ring: Ring,
    batch: Batch,
    out: torch.Tensor,
    window: int,
    sinks: torch.Tensor | None = None,
) -> None:
    """Write each row's attention into out: (rows, heads × head size), and its key and value into the ring."""
    for slot, start, rows in _sequences(batch):
        own = Ring(*(tensor[slot] for tensor in ring if tensor is not None))
        q, k, v = (tensor[rows].transpose(0, 1) for tensor in inputs)
        k, v = k.to(ring.keys.dtype), v.to(ring.values.dtype)  # so that it does not matter where a batch ends
        for first in range(0, q.shape[1], _QUERIES):
            read = AttentionInputs(*(tensor[:, : first + _QUERIES] for tensor in (q, k, v)))
            out[rows][first : first + _QUERIES] = _attend(read, first, own, start, window, sinks)
        _store(k, v, own, start)


def _sequences(batch: Batch) -> Iterator[tuple[int, int, slice]]:
    """Yield each sequence's slot, first position and rows."""
    first_chunks = batch.first_chunks[batch.prefill_slots >= 0]
    decode_starts = batch.decode_ends[batch.decode_ends >= 0] - 1
    starts = torch.cat([decode_starts, (batch.chunk_ends - batch.chunk_sizes)[first_chunks]])
    firsts = (batch.last_rows >= 0).nonzero()[:, 0]
    tables = torch.stack([batch.slots[firsts], starts, firsts, batch.last_rows[firsts]], 1)
    for slot, start, first, last in tables.tolist():
        yield slot, start, slice(first, last + 1)


def _attend(
    inputs: AttentionInputs, first: int, ring: Ring, start: int, window: int, sinks: torch.Tensor | None
) -> torch.Tensor:
    """Return the results of one sequence's queries from `first` on. The inputs are (heads, tokens, head size)."""
    q, k, v = inputs.q[:, first:].float(), inputs.k.float(), inputs.v.float()
    heads, queries, size = q.shape
    ring_positions = _positions(ring, start)
    used = len(ring_positions)
    new_positions = torch.arange(start, start + k.shape[1], device=q.device)
    positions = torch.cat([ring_positions, new_positions])
    ages = new_positions[first:, None] - positions
    visible = (positions >= 0) & (ages >= 0) & (ages < window)

    grouped = q.reshape(len(k), -1, size) * size**-0.5
    scores = torch.cat([grouped @ ring.keys[:, :used].float().mT, grouped @ k.mT], -1)
    scores = scores.view(heads, queries, -1).masked_fill_(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, queries, 1)], -1)
    weights = scores.softmax(-1).flatten(0, 1).unflatten(0, (len(k), -1))
    result: torch.Tensor = weights[..., :used] @ ring.values[:, :used].float()
    result += weights[..., used : len(positions)] @ v
    return result.view(heads, queries, size).transpose(0, 1).flatten(1)


def _positions(ring: Ring, start: int) -> torch.Tensor:
    """Return the position of each entry that a sequence has reached, or −1 if it does not count."""
    capacity = ring.keys.shape[1]
    entries = torch.arange(min(start, capacity), device=ring.keys.device)
    positions = start - 1 - (start - 1 - entries) % capacity
    return positions if ring.ends is None else positions.where(ring.ends[:start] == positions + 1, -1)


def _store(k: torch.Tensor, v: torch.Tensor, ring: Ring, start: int) -> None:
    capacity = ring.keys.shape[1]
    positions = torch.arange(start, start + k.shape[1], device=k.device)[-capacity:]
    entries = positions % capacity
    ring.keys[:, entries] = k[:, -capacity:]
    ring.values[:, entries] = v[:, -capacity:]
    if ring.ends is not None:
        ring.ends[entries] = (positions + 1).int()

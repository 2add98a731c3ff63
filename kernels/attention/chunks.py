"""Finding a chunk's prefill in the batch's tables."""

from __future__ import annotations

from rwkv7.kernels.language import tl, triton


@triton.jit
def locate_prefill(batch, chunk, prefills, PREFILLS: tl.constexpr):
    """Return the first chunk, first row, length and first position of the prefill that a chunk belongs to."""
    prefill = tl.arange(0, PREFILLS)
    first_chunks = tl.load(batch.first_chunks + prefill, prefill < prefills, -1)
    first_chunk = tl.max(tl.where(first_chunks <= chunk, first_chunks, -1))
    first_row = tl.load(batch.chunk_rows + first_chunk)
    length = tl.load(batch.last_rows + first_row) - first_row + 1
    start = tl.load(batch.chunk_ends + first_chunk) - tl.load(batch.chunk_sizes + first_chunk)
    return first_chunk, first_row, length, start


def prefill_block(prefills: int) -> int:
    """Return PREFILLS, which is the same for all the batches of a server, so that they share one compiled kernel."""
    return int(max(triton.next_power_of_2(prefills), 128))

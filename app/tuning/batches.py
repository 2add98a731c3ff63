"""Which samples are held out, and which share a step."""

from collections.abc import Iterator, Sequence
from itertools import chain
from random import Random

from rwkv7.errors import RequestError
from rwkv7.model.training.objective import Sample

_MOST_HELD_OUT = 100  # by default; they are read again at every check
_SAMPLE_OVERHEAD_TOKENS = 32  # a sample's own state and its padding take as much memory as about this many tokens


def hold_out(groups: Sequence[list[Sample]], count: int | None, random: Random) -> tuple[list[Sample], list[Sample]]:
    """Return the samples to train on, and those of `count` examples. Copies of an example stay on one side."""
    copies: dict[tuple[tuple[int, ...], ...], list[Sample]] = {}
    for group in groups:
        copies.setdefault(tuple(tuple(sample.tokens) for sample in group), []).extend(group)
    distinct = random.sample(list(copies.values()), len(copies))
    if count is None:
        count = min(len(distinct) // 10, _MOST_HELD_OUT)
    if count >= len(distinct):
        raise RequestError(f"--held-out {count} leaves none of the {len(distinct):,} different examples to learn from.")
    return list(chain(*distinct[count:])), list(chain(*distinct[:count]))


def pack(samples: Sequence[Sample], tokens: int) -> list[list[Sample]]:
    """Return batches of up to `tokens`, in order. A longer sample is a batch by itself."""
    batches: list[list[Sample]] = []
    room = 0
    for sample in samples:
        size = max(len(sample.tokens) - 1, _SAMPLE_OVERHEAD_TOKENS)
        if size > room:
            batches.append([])
            room = tokens
        batches[-1].append(sample)
        room -= size
    return batches


def shuffled_batches(samples: Sequence[Sample], tokens: int, random: Random) -> Iterator[list[Sample]]:
    """Yield batches without end, in a new order for each pass over the samples."""
    while True:
        yield from pack(random.sample(samples, len(samples)), tokens)

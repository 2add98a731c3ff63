"""Timing work on a device."""

import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import torch

_FEWEST, _MOST = 8, 30
_ENOUGH_SECONDS = 1
_SLOW_SECONDS = 2  # beyond this, three runs have to do


def median_seconds(run: Callable[[], object], device: torch.device) -> float:
    """The median of 8 to 30 runs, queued back to back as they are in service, after one that warms up."""
    first = _intervals(run, device, 1)[0]
    count = 3 if first > _SLOW_SECONDS else min(max(int(_ENOUGH_SECONDS / first), _FEWEST), _MOST)
    return median(_intervals(run, device, count))


def _intervals(run: Callable[[], object], device: torch.device, count: int) -> list[float]:
    if device.type == "cpu":
        times = [time.perf_counter()]
        for _ in range(count):
            run()
            times.append(time.perf_counter())
        return [end - start for start, end in pairwise(times)]
    events = [torch.Event(device, enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(events)]

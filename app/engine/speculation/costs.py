"""Estimates of what steps and rounds cost. `rwkv7 bench --mode rounds` gives the real figures to check them by."""

from bisect import bisect_left
from collections.abc import Sequence

from rwkv7.engine.speculation.policy import StepCosts
from rwkv7.model.backends.base import Backend
from rwkv7.weights.shape import ModelShape

# For the fastest GPUs. On a slower one a wait weighs less than this makes it, which errs towards plain steps.
_BYTES_PER_SECOND, _LAYER_SECONDS, _WAIT_SECONDS = 4.8e12, 12e-6, 200e-6
_CPU_BYTES_PER_SECOND, _CPU_ROUND_SECONDS = 50e9, 250e-6  # a round's further Python, which only a tiny model notices
_CPU_DRAFT_SECONDS = 2e-3  # likewise, of the PyTorch calls in a drafter's pass
_DRAFTER_LAYERS = 4  # that take as many launches as one of its passes
# In plain steps of one sequence.
_GPU_BATCH, _GPU_ROW, _GPU_ROUND = 0.22, 0.012, 0.05
_CPU_ROW, _CPU_SWEEP, _CPU_ROUND = 0.1, 0.45, 0.1
_ROWS_PER_SWEEP = 4  # of a CPU's products over their weights


def estimate_costs(shape: ModelShape, backend: Backend, round_sizes: Sequence[int], drafter_bytes: int) -> StepCosts:
    """`round_sizes` are the numbers of rows that a round is padded to."""
    rows, model_bytes = range(round_sizes[-1] + 1), backend.weight_bytes(shape)
    if not backend.on_gpu:  # it runs one step at a time anyway, so it never waits
        plain = [_cpu_pass(count) for count in rows]
        step_seconds = model_bytes / _CPU_BYTES_PER_SECOND
        overhead = _CPU_ROUND + _CPU_ROUND_SECONDS / step_seconds
        draft = drafter_bytes / model_bytes + _CPU_DRAFT_SECONDS / step_seconds if drafter_bytes else 0
        return StepCosts(plain, [cost + overhead for cost in plain], draft=draft)
    step_seconds = _gpu_seconds(model_bytes, shape.all_layers)
    return StepCosts(
        plain=[_gpu_pass(count) for count in rows],
        rounds=[_gpu_pass(round_sizes[bisect_left(round_sizes, count)]) + _GPU_ROUND for count in rows],
        wait=_WAIT_SECONDS / step_seconds,
        draft=_gpu_seconds(drafter_bytes, _DRAFTER_LAYERS) / step_seconds if drafter_bytes else 0,
    )


def _cpu_pass(rows: int) -> float:
    return 1 + _CPU_ROW * (rows - 1) + _CPU_SWEEP * ((rows - 1) // _ROWS_PER_SWEEP)


def _gpu_seconds(weight_bytes: int, layers: int) -> float:
    return weight_bytes / _BYTES_PER_SECOND + layers * _LAYER_SECONDS


def _gpu_pass(rows: int) -> float:
    """Several rows take more launches than one, and more of the channel mix's weights. Further rows add little."""
    return 1 + _GPU_BATCH * (rows > 1) + _GPU_ROW * (rows - 1)

"""Rounding a matrix to the grouped format, with a short search for each group's scale and minimum.

Every step is one correctly rounded operation, and sums have a fixed order, so a CPU and a GPU find the same codes.
"""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from rwkv7.kernels.quant.grouped import GroupedWeight, group_values, pack_codes
from rwkv7.weights.grouped import GroupLayout

_LARGEST_MULTIPLIER = 127
_TINY = 1e-30  # keeps a group of equal weights from dividing by zero
# What is tried: how many steps the lowest and the highest weight lie beyond the codes' range,
_OVERHANGS = (-0.15, 0.35)
# and, without minimums, how far the multiplier lies above the one that gives the largest weight the lowest code.
_MULTIPLIER_STEPS = range(-1, 6)

Stored = tuple[Tensor, Tensor | None]  # bases and multipliers


def quantize_grouped(weight: Tensor, layout: GroupLayout) -> GroupedWeight:
    """Quantise fp32 (outputs, inputs). The temporaries take about four times its size."""
    # (group size, outputs, groups), so that sums over a group add whole planes.
    groups = weight.unflatten(1, (-1, layout.group_size)).permute(2, 0, 1).contiguous()
    codes, scales, minimums = (_with_minimums if layout.has_minimums else _around_zero)(groups, layout)
    codes = codes.to(torch.uint8).permute(1, 2, 0).contiguous().flatten(1)
    return GroupedWeight(pack_codes(codes, layout.bits), *scales, *(minimums or (None, None)))


def _with_minimums(groups: Tensor, layout: GroupLayout) -> tuple[Tensor, Stored, Stored | None]:
    """Try a few ways to assign the codes, fit a line through each by least squares, and keep the closest."""
    top, share = (1 << layout.bits) - 1, 1 / layout.group_size
    low = groups.amin(0)
    span = (groups.amax(0) - low).clamp_(min=_TINY)
    position = (groups - low).div_(span)  # from 0 to 1
    mean = _sum(position.clone()) * share
    fits = []
    for below, above in product(_OVERHANGS, repeat=2):
        codes = (position * (top + below + above)).sub_(below).round_().clamp_(0, top)
        total = codes.sum(0)  # whole numbers add exactly in any order
        variance = (codes.square().sum(0) - total * total * share).clamp_(min=_TINY)
        covariance = _sum(codes.mul_(position)) - total * mean
        slope = covariance / variance
        fits.append((-slope * covariance, slope, total * share))
    slope, mean_code = _least_error(fits)

    scales = _store(slope * span, layout)
    scale = group_values(*scales)
    minimums = _store(low + mean * span - scale * mean_code, layout)
    codes = (groups - group_values(*minimums)).div_(scale + _TINY).round_().clamp_(0, top)
    return codes, scales, minimums


def _around_zero(groups: Tensor, layout: GroupLayout) -> tuple[Tensor, Stored, Stored | None]:
    zero = 1 << layout.bits - 1
    low, high = groups.amin(0), groups.amax(0)
    peak = torch.where(high > -low, high, low)

    def nearest_codes(steps: Tensor) -> Tensor:
        return steps.round().clamp_(-zero, zero - 1)

    if layout.block_size is None:
        bases, multipliers = _round_up(peak.abs() * (1 / (zero - 1))), None
    else:
        # Codes reach one step further down than up, so the scale takes the sign that puts the peak there.
        bases, first = _split(peak * (-1 / zero), layout, _LARGEST_MULTIPLIER - _MULTIPLIER_STEPS[-1])
        fits = []
        for step in _MULTIPLIER_STEPS:
            candidate = first - step * peak.sign()
            scale = group_values(bases, candidate)
            steps = groups / (scale + _TINY)
            errors = nearest_codes(steps).mul_(scale).sub_(groups)
            fits.append((_sum(errors.mul_(errors)), candidate))
        multipliers = _least_error(fits)[0].to(torch.int8)
    codes = nearest_codes(groups / (group_values(bases, multipliers) + _TINY))
    return codes.add_(zero), (bases, multipliers), None


def _least_error(fits: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
    """Each fit is an error and some values, for each group. Return the values of each group's first best fit."""
    least, *best = fits[0]
    for error, *values in fits[1:]:
        better = error < least
        best = [torch.where(better, new, old) for new, old in zip(values, best, strict=True)]
        least = torch.minimum(error, least)
    return best


def _store(values: Tensor, layout: GroupLayout) -> Stored:
    if layout.block_size is None:
        return values.half(), None
    bases, multipliers = _split(values, layout, _LARGEST_MULTIPLIER)
    return bases, multipliers.to(torch.int8)


def _split(values: Tensor, layout: GroupLayout, largest: int) -> tuple[Tensor, Tensor]:
    """Return a base for each block, and whole multipliers of at most `largest`."""
    assert layout.block_size
    blocks = values.unflatten(1, (-1, layout.block_size // layout.group_size))
    bases = _round_up(blocks.abs().amax(2) * (1 / largest))
    return bases, (blocks / bases.float()[..., None]).round_().flatten(1)


def _round_up(values: Tensor) -> Tensor:
    """Return fp16 values that are positive and no smaller, even among the subnormals."""
    return (values * (1 + 2**-11) + 0.6 * 2**-24).half()


def _sum(planes: Tensor) -> Tensor:
    """Sum over the first axis by halving it, in place. Each device's own sum adds in another order."""
    while len(planes) > 1:
        first, second = planes.chunk(2)
        planes = first.add_(second)
    return planes[0]

"""Rounding a matrix to the grouped format, with a short search for each group's scale and minimum.

Every step is one correctly rounded operation, and sums have a fixed order, so a CPU and a GPU find the same codes.
"""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from rwkv7.kernels.quant.grouped import GroupedWeight, group_values, pack_codes
from rwkv7.weights.grouped_format import GroupLayout

_LARGEST_MULTIPLIER = 127
_TINY = 1e-20
# What is tried: how many steps the lowest and the highest weight lie beyond the codes' range,
_OVERHANGS = (-0.15, 0.35)
# and, without minimums, how far the multiplier lies above the one that gives the largest weight the lowest code.
_MULTIPLIER_STEPS = range(-1, 6)

Stored = tuple[Tensor, Tensor | None]  # bases and multipliers


def quantize_grouped(weight: Tensor, layout: GroupLayout) -> GroupedWeight:
    """Quantise fp32 (outputs, inputs). The temporaries take about four times its size."""
    groups = weight.reshape(len(weight), -1, layout.group_size)
    # (group size, outputs, groups), so that a sum over each group adds whole planes.
    planes = groups.permute(2, 0, 1).clone(memory_format=torch.contiguous_format)
    minimums: Stored | tuple[None, None] = None, None
    if layout.has_minimums:
        scales, minimums = _fit_with_minimums(planes, layout)
        groups, zero = groups - group_values(*minimums)[..., None], 0
    else:
        scales, zero = _fit_around_zero(planes, layout), 1 << layout.bits - 1
    codes = (groups * _inverse(group_values(*scales))[..., None]).round_().add_(zero).clamp_(0, (1 << layout.bits) - 1)
    return GroupedWeight(pack_codes(codes.to(torch.uint8).flatten(1), layout.bits), *scales, *minimums)


def _fit_with_minimums(planes: Tensor, layout: GroupLayout) -> tuple[Stored, Stored]:
    """Return the scales and the minimums, and overwrite `planes`.

    It tries a few ways to assign the codes, fits a line through each by least squares, and keeps the closest.
    """
    top, share = (1 << layout.bits) - 1, 1 / layout.group_size
    low = planes.amin(0)
    span = planes.amax(0) - low
    position = planes.sub_(low).mul_(_inverse(span))  # from 0 to 1
    codes, scratch = torch.empty_like(position), position.clone()
    mean = _sum(scratch) * share
    fits = []
    for below, above in product(_OVERHANGS, repeat=2):
        torch.mul(position, top + below + above, out=codes).sub_(below).round_().clamp_(0, top)
        total = codes.sum(0)  # whole numbers add exactly in any order
        variance = torch.mul(codes, codes, out=scratch).sum(0) - total * total * share
        covariance = _sum(codes.mul_(position)) - total * mean
        slope = covariance * _inverse(variance)
        fits.append((-slope * covariance, slope, total * share))
    slope, mean_code = _least_error(fits)
    scales = _store(slope * span, layout)
    return scales, _store(low + mean * span - group_values(*scales) * mean_code, layout)


def _fit_around_zero(planes: Tensor, layout: GroupLayout) -> Stored:
    """Return the scales."""
    zero = 1 << layout.bits - 1
    low, high = planes.amin(0), planes.amax(0)
    peak = torch.where(high > -low, high, low)
    if layout.block_size is None:
        return _round_up(peak.abs() * (1 / (zero - 1))), None
    # Codes reach one step further down than up, so the scale takes the sign that puts the peak there.
    bases, first = _split(peak * (-1 / zero), layout, _LARGEST_MULTIPLIER - _MULTIPLIER_STEPS[-1])
    errors, fits = torch.empty_like(planes), []
    for step in _MULTIPLIER_STEPS:
        multipliers = first - step * peak.sign()
        scale = group_values(bases, multipliers)
        torch.mul(planes, _inverse(scale), out=errors).round_().clamp_(-zero, zero - 1).mul_(scale).sub_(planes)
        fits.append((_sum(errors.mul_(errors)).clone(), multipliers))
    (multipliers,) = _least_error(fits)
    return bases, multipliers.to(torch.int8)


def _inverse(values: Tensor) -> Tensor:
    """Return 1 / values, or a large number in place of infinity."""
    return (values + _TINY).reciprocal_()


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

"""A run's losses as an SVG chart."""

import math
from collections.abc import Iterable, Iterator
from statistics import fmean

from rwkv7.tuning.trainer import LossHistory

_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 696, 44, 348
_TRAINING, _CHECKED, _INK, _GRID = "#94a3b8", "#0f766e", "#111111", "#e5e7eb"
_MOST_POINTS = 300  # with more steps, neighbours are averaged


def plot_losses(history: LossHistory, checked: str) -> str:
    """Return the chart. `checked` is the legend's name for the samples that the checks measured."""
    stride = math.ceil(len(history.losses) / _MOST_POINTS)
    runs = {at: history.losses[at : at + stride] for at in range(0, len(history.losses), stride)}
    training = {at + (len(run) - 1) / 2: fmean(run) for at, run in runs.items()}
    steps = _ticks(len(history.losses), finest=1)
    losses = _ticks(max(*training.values(), *history.checks.values()), finest=0.001)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps[-1], 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * loss / losses[-1], 1)

    def line(points: Iterable[tuple[float, float]], colour: str) -> str:
        path = " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2" stroke-linejoin="round"/>'

    def parts() -> Iterator[str]:
        yield f'<title>Loss by step</title><rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>'
        for loss in losses:
            yield f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="{_GRID}"/>'
            yield _text(_LEFT - 8, y(loss) + 4, f"{loss:g}", "end")
        for step in steps:
            yield _text(x(step), _BOTTOM + 20, f"{step:,.0f}", "middle")
        yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, "Steps", "middle")
        yield _text(_LEFT, _TOP - 18, "Loss, in nats a token", "start")
        yield line(training.items(), _TRAINING)
        yield line(history.checks.items(), _CHECKED)
        for left, label, colour in ((300, "each step's batch", _TRAINING), (450, checked, _CHECKED)):
            yield f'<path d="M{left} {_TOP - 22}h18" stroke="{colour}" stroke-width="2"/>'
            yield _text(left + 24, _TOP - 18, label, "start")
        if history.best is not None:
            for centre in ((x(history.best), y(history.checks[history.best])), (_RIGHT - 44, _TOP - 22)):
                yield f'<circle cx="{centre[0]}" cy="{centre[1]}" r="5" fill="{_CHECKED}"/>'
            yield _text(_RIGHT - 32, _TOP - 18, "kept", "start")

    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts(), "</svg>\n"])


def _ticks(highest: float, finest: float) -> list[float]:
    """Return round numbers from 0 to `highest` or just beyond, in at most eight intervals."""
    highest = max(highest, finest)
    decade = max(10.0 ** math.floor(math.log10(highest / 8)), finest)
    gap = next(decade * factor for factor in (1, 2, 5, 10) if highest <= 8 * decade * factor)
    return [gap * index for index in range(math.ceil(highest / gap) + 1)]


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{_INK}">{text}</text>'

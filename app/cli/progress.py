"""Progress on standard error: a bar on a terminal, and for long runs a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Self

from rwkv7.api.drawing_thread import drawing_thread

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY_SECONDS = 0.5  # a bar that came and went sooner would only flicker
_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 30


@contextmanager
def reading_bar(progress: Callable[[], tuple[int, int]]) -> Iterator[None]:
    """If the block lasts, show how much of a prompt has been read. `progress` gives tokens read and tokens in all."""
    if not sys.stderr.isatty():
        yield
        return
    with drawing_thread(partial(_draw_reading, progress)):
        yield


def _draw_reading(progress: Callable[[], tuple[int, int]], ended: threading.Event) -> None:
    if ended.wait(_DELAY_SECONDS):
        return
    read, total = progress()
    if read >= total:
        return
    with _bar("tokens") as bar:
        task = bar.add_task("Reading", completed=read, total=total, detail="")
        while read < total and not ended.wait(_REDRAW_SECONDS):
            read, total = progress()
            bar.update(task, completed=read, total=total)


class _StepProgress:
    """A bar while the block lasts, or else a line now and then."""

    def __init__(self, description: str, unit: str, done: int, total: int, *, draw: bool) -> None:
        self._logged = time.monotonic()
        self._bar = _bar(unit)
        self._task = self._bar.add_task(description, completed=done, total=total, detail="")
        self._drawn = draw and self._bar.console.is_interactive

    def __enter__(self) -> Self:
        if self._drawn:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._drawn:
            self._bar.stop()

    def _show(self, done: int, detail: str, line: str) -> None:
        if self._drawn:
            self._bar.update(self._task, completed=done, detail=detail)
        elif time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            print(f"[{line}]", file=sys.stderr, flush=True)


class BatchProgress(_StepProgress):
    """Counts the finished prompts of a file, `done` of which an earlier run finished."""

    def __init__(self, done: int, total: int, *, draw: bool) -> None:
        super().__init__("Generating", "prompts", done, total, draw=draw)
        self._done = done
        self._total = total
        self._tokens = 0
        self._started = time.monotonic()

    @property
    def summary(self) -> str:
        seconds = time.monotonic() - self._started
        return f"{self._done:,} of {self._total:,} prompts, {self._tokens:,} tokens in {seconds:,.1f} s, {self._speed}"

    @property
    def _speed(self) -> str:
        return f"{self._tokens / max(time.monotonic() - self._started, 1e-3):,.0f} tokens/s"

    def add(self, tokens: int) -> None:
        self._done += 1
        self._tokens += tokens
        self._show(self._done, self._speed, self.summary)


class TuneProgress(_StepProgress):
    def __init__(self, steps: int) -> None:
        super().__init__("Tuning", "steps", 0, steps, draw=True)
        self._steps = steps

    def update(self, step: int, loss: float, held_out: float | None) -> None:
        detail = f"loss {loss:.3f}" + ("" if held_out is None else f", held out {held_out:.3f}")
        self._show(step, detail, f"{step:,} of {self._steps:,} steps, {detail}")


def _bar(unit: str) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    return Progress(
        "{task.description}",
        BarColumn(bar_width=24),
        "{task.completed:,.0f}/{task.total:,.0f} " + unit,
        TimeRemainingColumn(),
        "{task.fields[detail]}",
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,  # rich would send it to standard error
    )

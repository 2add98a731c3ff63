"""A progress bar for long calls, on a terminal or in a notebook."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rwkv7.api.calls import Call
from rwkv7.api.drawing_thread import drawing_thread
from rwkv7.service.generation import Generation

_PATIENCE_SECONDS = 1.0  # a bar that came and went sooner would only flicker
_REDRAW_SECONDS = 0.2


@contextmanager
def progress_bar(call: Call[Any], wanted: bool) -> Iterator[None]:
    """If the block lasts, count a batch's finished replies, or else the tokens read of the one prompt."""
    if not (wanted and sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        yield
        return
    generation = call.generation
    if call.has_many_replies:
        draw = partial(_draw, partial(_finished, generation), "reply")
    else:
        draw = partial(_draw, generation.progress, "token")
    with drawing_thread(draw):
        yield


def _finished(generation: Generation) -> tuple[int, int]:
    return sum(reply.finish_reason is not None for reply in generation.replies), len(generation.replies)


def _draw(progress: Callable[[], tuple[int, int]], unit: str, ended: threading.Event) -> None:
    if ended.wait(_PATIENCE_SECONDS):
        return
    done, total = progress()
    if done == total or (unit == "token" and not done):  # a prompt that has been read, or waits for a slot
        return
    from tqdm import tqdm  # its plain bar needs no widgets in a notebook

    with tqdm(initial=done, total=total, unit=unit, leave=False) as bar:
        while done < total and not ended.wait(_REDRAW_SECONDS):
            done = max(done, progress()[0])
            bar.update(done - bar.n)

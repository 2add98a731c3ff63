"""Printing replies, tables and notices. Results go to standard output, and everything else to standard error."""

import io
import logging
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from itertools import chain, islice
from typing import TYPE_CHECKING

from rwkv7.cli.progress import reading_bar
from rwkv7.errors import RequestError

if TYPE_CHECKING:
    from rwkv7.chat.reply import Reply
    from rwkv7.service.generation import Generation

_CONTROLS = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n\r"}


class _NoticeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        return label + super().format(record)


def set_up_terminal() -> None:
    """Show the package's notices, and survive a reply that the output's encoding cannot spell."""
    handler = logging.StreamHandler()
    handler.setFormatter(_NoticeFormatter())
    logger = logging.getLogger("rwkv7")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def decode_input(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RequestError("Standard input is not UTF-8: convert it first.") from None


def printable(text: str) -> str:
    """Replace control characters, so that text from a model or a session cannot steer the terminal."""
    return text.translate(_CONTROLS)


def notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows in columns. The first is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_reply(generation: "Generation") -> None:
    """Run a generation, printing its text as it comes and then its speed."""
    on_terminal = sys.stdout.isatty()
    reply = generation.replies[0]
    started = time.perf_counter()
    line_open = False
    try:
        with closing(generation.stream_text()) as stream:
            with reading_bar(generation.progress):
                opening = list(islice(stream, 1))
                first = (time.perf_counter(), len(reply.token_ids)) if opening else None
            for text in chain(opening, stream):
                line_open = not text.endswith("\n")
                print(printable(text) if on_terminal else text, end="", flush=True)
    finally:
        if line_open:
            print(flush=True)
    for call in reply.tool_calls:  # in a session that got its tools over HTTP
        print(printable(f"{call.name}({call.arguments})"), flush=True)

    _print_speed(reply, started, first)


def _print_speed(reply: "Reply", started: float, first: tuple[float, int] | None) -> None:
    """Print the counts and times of a reply. `first` is the time of its first text, and its tokens by then."""
    figures = [f"{reply.prompt_tokens} tokens in" + (f" ({reply.cached_tokens} cached)" if reply.cached_tokens else "")]
    figures.append(f"{len(reply.token_ids)} out" + (" (the limit)" if reply.finish_reason == "length" else ""))
    if first:
        first_time, first_count = first
        figures.append(f"first text in {(first_time - started) * 1000:,.0f} ms")
        if later := len(reply.token_ids) - first_count:
            figures.append(f"{later / (time.perf_counter() - first_time):,.1f} tokens/s")
    notice(f"[{', '.join(figures)}]")

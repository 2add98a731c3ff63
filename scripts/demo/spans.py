"""A document is a list of spans: text, and how much its tokens count in the loss."""

from typing import NamedTuple

PROMPT = 0.1  # what a user or a tool writes
FORCED = 0.03  # what the server writes to open a reply: the model must know it, but not volunteer it
PROSE = 0.5
REPLY = 1.0
COPIED = 3.0  # a value that a reply takes from earlier text

_MARK = "\x01"


class Span(NamedTuple):
    text: str
    importance: float


def copied(value: object) -> str:
    """Mark a value inside a reply's text."""
    return f"{_MARK}{value}{_MARK}"


def reply_spans(text: str) -> list[Span]:
    return [Span(part, COPIED if index % 2 else REPLY) for index, part in enumerate(text.split(_MARK))]


def plain_text(spans: list[Span]) -> str:
    return "".join(span.text for span in spans)

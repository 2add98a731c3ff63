"""Stored messages as text for a person."""

from collections.abc import Iterable, Mapping
from typing import Any

from rwkv7.cli.terminal import printable


def transcript(messages: Iterable[Mapping[str, Any]], width: int | None = None) -> str:
    """Return each message under its role, cut to `width` characters."""
    return "\n\n".join(f"{message['role'].capitalize()}: {_cut(_text(message), width)}" for message in messages)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _text(message: Mapping[str, Any]) -> str:
    calls = (call["function"] for call in message.get("tool_calls", ()))
    parts = [message["content"], *(f"{call['name']}({call['arguments']})" for call in calls)]
    return printable("\n".join(filter(None, parts)))


def _cut(text: str, width: int | None) -> str:
    return text if width is None or len(text) <= width else text[: width - 1] + "…"

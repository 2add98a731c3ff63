"""One exchange, and its rendering in the G1 chat template."""

from random import Random
from typing import NamedTuple

from spans import FORCED, PROMPT, REPLY, Span, reply_spans


class Turn(NamedTuple):
    user: str
    reply: str
    thought: str


def render(system: str, turns: list[Turn], random: Random) -> list[Span]:
    """As a server writes it: thoughts belong to the last turn, though a few dialogues keep earlier ones."""
    spans = [Span(f"System: {system}\n\n", PROMPT), Span("User:", PROMPT)] if system else [Span("User:", PROMPT)]
    keeps_thoughts = random.random() < 0.15
    for index, turn in enumerate(turns, 1):
        last = index == len(turns)
        mode = random.choices(["fake", "think", "plain"], [65, 23, 12])[0] if last or keeps_thoughts else "plain"
        spans += _exchange(turn, mode, random)
        if not last:
            spans.append(Span("\n\nUser:", REPLY))
    return spans


def _exchange(turn: Turn, mode: str, random: Random) -> list[Span]:
    suffix, opening, reply = "", "", f" {turn.reply}"
    if mode != "plain" and turn.reply.startswith("<tool_call>"):
        reply = f"\n{turn.reply}"
    if mode == "fake":
        opening, reply = " <think></think", f">{reply}"
    elif mode == "think":
        suffix = random.choice(
            ["", "", " (think)", " (think a bit)", " (think a bit)", " (think a lot)", " (think a lot)"]
        )
        thought = turn.thought if suffix == " (think a bit)" else f"Okay, let me think. {turn.thought}"
        if suffix == " (think a lot)":
            thought += " Let me check that once more. Yes, that seems right, so I can answer now."
        opening, reply = " <think", f">\n{thought}\n</think>{reply}"
    return [Span(f" {turn.user}{suffix}\n\nAssistant:", PROMPT), Span(opening, FORCED), *reply_spans(reply)]

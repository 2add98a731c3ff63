"""The conversation format of RWKV-7 World and G1 models.

    System: {text}\\n\\nUser: {text}\\n\\nAssistant: {text}\\n\\nUser: {text}\\n\\nAssistant:

Each turn is rendered by itself, from its role label to its blank line. No token reaches across the start of a label,
so turns can be encoded one at a time, and a conversation's ids begin with those of its earlier turns.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from rwkv7.chat.messages import Message
from rwkv7.chat.tools import Tool, form_of, render_call, render_tools
from rwkv7.engine.errors import RequestError
from rwkv7.engine.params import Sampling

END_OF_TURN = "\n\nUser:"

# The model author's settings for chat.
CHAT_SAMPLING = Sampling(
    max_tokens=4096,
    temperature=1.0,
    top_p=0.5,
    presence_penalty=2.0,
    frequency_penalty=0.1,
    penalty_decay=0.99,
    stop=(END_OF_TURN,),
)

# The last `>` of a tag is left to the model, as it can merge with what follows.
THINK, END_THINK = "<think", "</think"

_LABELS = {"system": "System:", "user": "User:", "assistant": "Assistant:", "tool": "User:"}
_NEWLINES = re.compile(r"\n{2,}")
_BLANKS = " \t\r\n"


@dataclass(frozen=True)
class Lead:
    """What a model writes before its reply proper: `literal`, if it writes that, and then any of `blanks`."""

    literal: str = ""
    blanks: str = ""

    def could_hold(self, text: str) -> bool:
        """Whether `text` could begin inside the lead."""
        return text[0] in self.literal + self.blanks

    def skip(self, text: str) -> tuple[str, "Lead | None"]:
        """Return `text` without the lead, and what may still come of the lead: None once the reply has begun."""
        literal = self.literal
        while text and literal:
            text, literal = (text[1:], literal[1:]) if text[0] == literal[0] else (text, "")
        text = text.lstrip(self.blanks)
        return text, None if text else Lead(literal, self.blanks)


AFTER_TAG = Lead(">", _BLANKS)


@dataclass(frozen=True)
class Cue:
    """The end of a prompt, which hands the word to the model."""

    text: str
    lead: Lead

    @property
    def stops(self) -> tuple[str, ...]:
        """What ends the model's turn, of whose blank line the prompt may hold a part."""
        newlines = min(len(self.text) - len(self.text.rstrip("\n")), 2)
        return tuple(END_OF_TURN[held:] for held in range(newlines + 1))


@dataclass(frozen=True)
class Template:
    name: str
    new_reply: Cue
    new_thought: Cue | None = None  # None if the model cannot think
    can_fill: bool = False  # in the middle

    def head(self, system: str, tools: Sequence[Tool] = ()) -> str:
        """The system turn, or nothing if it would be empty."""
        text = "\n".join(filter(None, [render_tools(tools) if tools else "", _one_paragraph(system)]))
        return _turn("system", text) if text else ""

    def turns(self, messages: Sequence[Message], suffix: str = "") -> list[str]:
        """Finished messages. Tool results in a row share a turn. `suffix` ends the last turn, if that is the user's."""
        texts: list[tuple[str, str]] = []
        for role, run in groupby(messages, lambda message: message.role):
            cleaned = list(map(clean, run))
            texts += [(role, text) for text in (["\n".join(cleaned)] if role == "tool" else cleaned)]
        if suffix and texts and texts[-1][0] in ("user", "tool"):
            texts[-1] = ("user", (texts[-1][1] + suffix).lstrip())
        return [_turn(role, text) for role, text in texts]

    def cue(self, begun: str = "") -> Cue:
        """Ask for a reply, or for the rest of one that has `begun`."""
        begun = begun.replace("\r\n", "\n").lstrip()
        if not begun:
            return self.new_reply
        # A space belongs to the token after it: a prompt that ends in one derails the model. So it is left for the
        # model to write, and kept out of the reply because the caller has it already.
        text = begun.rstrip(" ")
        return Cue(_labelled("assistant", text), Lead(literal=begun[len(text) :]))

    def gap(self, prefix: object, suffix: str) -> str:
        """The raw prompt after which the model writes what lies between `prefix` and `suffix`."""
        if not self.can_fill:
            raise RequestError(f"suffix: models of the {self.name} template cannot fill in the middle", "suffix")
        if not isinstance(prefix, str):
            raise RequestError("suffix needs a prompt of text, not token ids", "suffix")
        return f"✿prefix✿✿suffix✿{suffix}✿middle✿{prefix}"


TEMPLATES = {
    # An empty thought makes G1 answer at once.
    "g1": Template(
        "g1", Cue(f"Assistant: {THINK}>{END_THINK}", AFTER_TAG), Cue(f"Assistant: {THINK}", AFTER_TAG), can_fill=True
    ),
    "world": Template("world", Cue("Assistant:", Lead("", _BLANKS))),
}


def template_for(origin: str) -> Template:
    """The template that a checkpoint's file or repository name calls for."""
    parts = origin.lower().split("/")
    return TEMPLATES["world" if any("world" in part for part in parts[len(parts) > 2 :]) else "g1"]  # not the owner


def clean(message: Message) -> str:
    """A message's text as the models saw such text in training."""
    if message.role == "tool":
        return _one_paragraph(form_of(message.tool_call_id).result.format(message.content.strip()))
    if message.role != "assistant":
        return _one_paragraph(message.content)
    text = message.content.replace("\r\n", "\n").strip()
    if text.startswith("<think>") and "</think>" in text:
        text = text.partition("</think>")[2].lstrip()
    return "\n".join(filter(None, [text, *map(render_call, message.tool_calls)]))


def _one_paragraph(text: str) -> str:
    return _NEWLINES.sub("\n", text.replace("\r\n", "\n").strip())  # a blank line would end the turn


def _turn(role: str, text: str) -> str:
    return _labelled(role, text) + "\n\n"


def _labelled(role: str, text: str) -> str:
    return f"{_LABELS[role]} {text}" if text else _LABELS[role]

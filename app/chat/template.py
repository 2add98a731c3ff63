"""The conversation format of RWKV-7 World and G1 models.

    System: {text}\\n\\nUser: {text}\\n\\nAssistant: {text}\\n\\nUser: {text}\\n\\nAssistant:

Each message is rendered by itself, from its role label to its blank line. No token reaches across the start of a label,
so messages can be encoded one at a time, and a conversation's ids begin with those of its earlier turns.
"""

import re
from dataclasses import dataclass

from rwkv7.chat.messages import Message
from rwkv7.engine.params import Sampling

# The model author's settings for chat.
CHAT_SAMPLING = Sampling(
    max_tokens=4096,
    temperature=1.0,
    top_p=0.5,
    presence_penalty=2.0,
    frequency_penalty=0.1,
    penalty_decay=0.99,
    stop=("\n\nUser:",),
)

_LABELS = {"system": "System:", "user": "User:", "assistant": "Assistant:"}
_NEWLINES = re.compile(r"\n{2,}")


@dataclass(frozen=True)
class Lead:
    """What a model writes before its reply proper: `literal`, if it writes that, and then any of `blanks`."""

    literal: str = ""
    blanks: str = ""

    def could_hold(self, text: str) -> bool:
        return not text.strip(self.literal + self.blanks)


@dataclass(frozen=True)
class Cue:
    """The end of a prompt, which hands the word to the model."""

    text: str
    lead: Lead


@dataclass(frozen=True)
class Template:
    name: str
    new_reply: Cue

    def render(self, message: Message) -> str:
        """A finished message."""
        return _labelled(message.role, clean(message)) + "\n\n"

    def cue(self, begun: str = "") -> Cue:
        """Ask for a reply, or for the rest of one that has `begun`."""
        begun = begun.replace("\r\n", "\n").lstrip()
        if not begun:
            return self.new_reply
        # A space belongs to the token after it: a prompt that ends in one derails the model. So it is left for the
        # model to write, and kept out of the reply because the caller has it already.
        text = begun.rstrip(" ")
        return Cue(_labelled("assistant", text), Lead(literal=begun[len(text) :]))


TEMPLATES = {
    # An empty thought makes G1 answer at once. Its last `>` is left to the model, as it can merge with what follows.
    "g1": Template("g1", Cue("Assistant: <think></think", Lead(">", " \t\r\n"))),
    "world": Template("world", Cue("Assistant:", Lead("", " \t\r\n"))),
}


def template_for(origin: str) -> Template:
    """The template that a checkpoint's file or repository name calls for."""
    return TEMPLATES["world" if "world" in origin.lower() else "g1"]


def clean(message: Message) -> str:
    """A message's text as the models saw such text in training."""
    text = message.content.replace("\r\n", "\n").strip()
    if message.role != "assistant":
        return _NEWLINES.sub("\n", text)  # a blank line would end the turn
    if text.startswith("<think>") and "</think>" in text:
        return text.partition("</think>")[2].lstrip()
    return text


def _labelled(role: str, text: str) -> str:
    return f"{_LABELS[role]} {text}" if text else _LABELS[role]

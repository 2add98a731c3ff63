"""The conversation format of RWKV-7 World and G1 models.

    System: {text}\\n\\nUser: {text}\\n\\nAssistant: {text}\\n\\nUser: {text}\\n\\nAssistant:

Each turn is rendered by itself, from its role label to its blank line. No token reaches across the start of a label,
so turns can be encoded one at a time, and a conversation's ids begin with those of its earlier turns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from rwkv7.chat.messages import Message
from rwkv7.chat.text_cleaning import clean_answer, clean_prose, without_turn_breaks
from rwkv7.chat.tools import Tool, render_call, render_result, render_tools
from rwkv7.errors import RequestError
from rwkv7.sampling_params import Sampling
from rwkv7.weights.errors import LoadError
from rwkv7.weights.tokenizer import END_OF_TEXT, Tokenizer

END_OF_TURN = "\n\nUser:"

# The model author's settings for chat, and for a reply that begins with a thought.
CHAT_SAMPLING = Sampling(
    max_tokens=4096,
    temperature=1.0,
    top_p=0.5,
    presence_penalty=2.0,
    frequency_penalty=0.1,
    penalty_decay=0.99,
    stop=(END_OF_TURN,),
)
REASONING_SAMPLING = replace(
    CHAT_SAMPLING, temperature=0.96, top_p=0.76, top_k=32, presence_penalty=1.0, penalty_decay=0.988
)

# The last `>` of a tag is left to the model, as it can merge with what follows.
THINK, END_THINK = "<think", "</think"

_LABELS = {"system": "System:", "user": "User:", "assistant": "Assistant:", "tool": "User:"}
_BLANKS = " \t\r\n"


@dataclass(frozen=True)
class Preamble:
    """What a model writes before the text of its reply: `literal`, if it writes that, and then any of `blanks`."""

    literal: str = ""
    blanks: str = ""
    single_blank: bool = False  # further blanks belong to the text

    def could_hold(self, text: str) -> bool:
        """Whether `text` could begin inside the preamble."""
        return text[0] in self.literal + self.blanks

    def skip(self, text: str) -> tuple[str, "Preamble | None"]:
        """Return `text` without the preamble, and what may still come of it: None once the reply's text has begun."""
        literal = self.literal
        while text and literal:
            if text[0] == literal[0]:
                text, literal = text[1:], literal[1:]
            else:
                literal = ""
        if text and self.single_blank:
            rest = text[1:] if text[0] in self.blanks else text
            return rest, None
        text = text.lstrip(self.blanks)
        return text, None if text else replace(self, literal=literal)


NO_PREAMBLE = Preamble()
AFTER_TAG = Preamble(">", _BLANKS)


@dataclass(frozen=True)
class GenerationPrompt:
    """The end of a prompt, which opens the assistant's turn."""

    text: str
    preamble: Preamble = NO_PREAMBLE

    @property
    def stops(self) -> tuple[str, ...]:
        """The stop strings that end the turn. The prompt may already hold a part of the blank line."""
        newlines = min(len(self.text) - len(self.text.rstrip("\n")), 2)
        return tuple(END_OF_TURN[held:] for held in range(newlines + 1))


@dataclass(frozen=True)
class Template:
    name: str
    new_reply: GenerationPrompt
    new_thought: GenerationPrompt | None = None  # None if the model cannot think
    can_fill_in_middle: bool = False

    def head(self, system: str, tools: Sequence[Tool] = ()) -> str:
        """The system turn, or nothing if it would be empty."""
        text = "\n".join(filter(None, [render_tools(tools) if tools else "", clean_prose(system)]))
        return _turn("system", text) if text else ""

    def turns(self, messages: Sequence[Message], suffix: str = "") -> list[str]:
        """Render finished messages. `suffix` ends the last turn, if that is the user's.

        Tool results in a row share a turn. System messages are read before a user's turn that they follow, because
        the models answer only the turn before their own.
        """
        turns: list[tuple[str, str]] = []
        for role, run in groupby(messages, lambda message: message.role):
            texts = list(map(clean, run))
            if role == "tool":
                texts = ["\n".join(texts)]
            position = len(turns) - 1 if role == "system" and _ends_with_user(turns) else len(turns)
            turns[position:position] = [(role, text) for text in texts]
        if suffix and _ends_with_user(turns):
            turns[-1] = ("user", (turns[-1][1] + suffix).lstrip())
        return [_turn(role, text) for role, text in turns]

    def generation_prompt(self, prefix: str = "") -> GenerationPrompt:
        """Ask for a new reply, or for the rest of one that begins with `prefix`."""
        prefix = clean_answer(prefix, finished=False)
        if not prefix:
            return self.new_reply
        # A space belongs to the token after it: a prompt that ends in one derails the model. So it is left for the
        # model to write, and kept out of the reply because the caller has it already.
        text = prefix.rstrip(" ")
        return GenerationPrompt(_labelled("assistant", text), Preamble(literal=prefix[len(text) :]))

    def fill_in_middle(self, prefix: object, suffix: str) -> str:
        """The raw prompt after which the model writes what lies between `prefix` and `suffix`."""
        if not self.can_fill_in_middle:
            raise RequestError(f"suffix: models of the {self.name} template cannot fill in the middle", "suffix")
        if not isinstance(prefix, str):
            raise RequestError("suffix needs a prompt of text, not token ids", "suffix")
        return f"✿prefix✿✿suffix✿{suffix}✿middle✿{prefix}"


TEMPLATES = {
    "g1": Template(
        "g1",
        new_reply=GenerationPrompt(f"Assistant: {THINK}>{END_THINK}", AFTER_TAG),  # an empty thought: answer at once
        new_thought=GenerationPrompt(f"Assistant: {THINK}", AFTER_TAG),
        can_fill_in_middle=True,
    ),
    "world": Template("world", new_reply=GenerationPrompt("Assistant:", Preamble(blanks=_BLANKS))),
}


def named_template(name: str | None) -> Template | None:
    """The template that `--template` names, if it is given."""
    if name is not None and name not in TEMPLATES:
        raise LoadError(f"Unknown template {name!r}: use {' or '.join(TEMPLATES)}.")
    return TEMPLATES[name] if name else None


def template_for(origin: str, *, is_rwkv_x: bool = False) -> Template:
    """The template that a checkpoint's file or repository name calls for. RWKV-X has not learnt G1's thinking."""
    parts = origin.lower().split("/")
    if len(parts) > 2:
        del parts[0]  # the repository's owner
    return TEMPLATES["world" if is_rwkv_x or any("world" in part for part in parts) else "g1"]


def clean(message: Message) -> str:
    """A message's text as the model reads it in a history. Thoughts are left out."""
    if message.role == "tool":
        return without_turn_breaks(render_result(message.tool_call_id, message.content))
    if message.role != "assistant":
        return without_turn_breaks(clean_prose(message.content))
    text = message.content.lstrip()
    if text.startswith(f"{THINK}>") and f"{END_THINK}>" in text:
        text = text.partition(f"{END_THINK}>")[2]
    return without_turn_breaks("\n".join(filter(None, [clean_answer(text), *map(render_call, message.tool_calls)])))


def encode_chat(tokenizer: Tokenizer, text: str, limit: int | None = None) -> list[int]:
    """Encode rendered text so that it never holds token 0, which is NUL in a vocabulary of bytes."""
    if "\0" in text and END_OF_TEXT in tokenizer.encode("\0"):
        text = text.replace("\0", "\ufffd")  # without it, what lay around it could forge a turn
    return tokenizer.encode(text, limit)


def _ends_with_user(turns: Sequence[tuple[str, str]]) -> bool:
    return bool(turns) and turns[-1][0] in ("user", "tool")


def _turn(role: str, text: str) -> str:
    return _labelled(role, text) + "\n\n"


def _labelled(role: str, text: str) -> str:
    return f"{_LABELS[role]} {without_turn_breaks(text)}" if text else _LABELS[role]

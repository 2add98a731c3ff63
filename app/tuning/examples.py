"""Training examples, checked but not yet tokenised."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rwkv7.chat.messages import Message, parse_messages
from rwkv7.chat.template import END_THINK, THINK, clean
from rwkv7.chat.tools import Tool, parse_tools
from rwkv7.errors import RequestError

THOUGHT_NAMES = (
    *("reasoning_content", "reasoning", "reasoning_text", "reasoning_trace", "thinking", "think"),
    *("thought", "thoughts", "chain_of_thought", "cot", "complex_cot", "rationale"),
)
# Whether a message is learnt, in the words of OpenAI, Axolotl and other trainers.
_WEIGHT_NAMES = ("weight", "train", "training", "loss", "loss_mask")
# A field with such a name bears on what is learnt, so it must not be passed over.
_MEANINGFUL = re.compile(r"reasoning|think|thought|weight|mask|^train_|^loss_")


class Example(NamedTuple):
    """A conversation, or else a `text`."""

    place: str
    text: str = ""
    messages: tuple[Message, ...] = ()  # a thought is always in `reasoning`, however it was given
    tools: tuple[Tool, ...] = ()
    taught: frozenset[int] = frozenset()  # the messages whose tokens count in the loss


def parse_conversation(place: str, given: Sequence[Mapping[str, Any]], tools: object = None) -> Example:
    """Check messages and tools in OpenAI's form, and find the replies to learn."""
    messages, taught = parse_messages(given), set()
    for index, (message, fields) in enumerate(zip(messages, given, strict=True)):
        where = f"messages[{index}]"
        refuse_unread(fields.keys() - {*THOUGHT_NAMES, *_WEIGHT_NAMES}, f"{where}.")
        weight, thought = _weight(fields, where), _thought(message, fields, where)
        if message.role != "assistant":
            if weight or thought:
                raise RequestError(f"{where} has a weight or a thought, but only assistant messages are learnt")
        elif weight is not False:
            if not clean(message):
                raise RequestError(f'{where} is an empty reply: fill it in, or give it "weight": 0')
            messages[index] = message._replace(reasoning=thought)
            taught.add(index)
    if not taught:
        raise RequestError("has no assistant message to learn from")
    return Example(place, messages=tuple(messages), tools=parse_tools(tools), taught=frozenset(taught))


def refuse_unread(names: Iterable[str], prefix: str) -> None:
    """Refuse a field that nothing has read, if its name suggests a thought or a weight."""
    for name in sorted(filter(_MEANINGFUL.search, names)):
        raise RequestError(
            f'{prefix}{name:.60} would be ignored. Give a thought as "reasoning", give an assistant message '
            'a "weight" of 0 or 1, or remove the field.'
        )


def _weight(fields: Mapping[str, Any], where: str) -> bool | None:
    """Return whether a message is to be learnt, or None if it does not say."""
    weights = {name: fields[name] for name in _WEIGHT_NAMES if fields.get(name) is not None}
    for name, weight in weights.items():
        if weight not in (0, 1):
            raise RequestError(f"{where}.{name} must be 0 or 1")
    return all(weights.values()) if weights else None


def _thought(message: Message, fields: Mapping[str, Any], where: str) -> str:
    """Return the thought before a reply, from a field, a content part or the tags that open its text."""
    found = [message.reasoning, *(fields[name] for name in THOUGHT_NAMES if fields.get(name) is not None)]
    text = message.content.lstrip()
    if message.role == "assistant" and text.startswith(f"{THINK}>"):
        inline, closed, _ = text.removeprefix(f"{THINK}>").partition(f"{END_THINK}>")
        if not closed:
            raise RequestError(f"{where} has {THINK}> without {END_THINK}>")
        found.append(inline)
    if not all(isinstance(thought, str) for thought in found):
        raise RequestError(f"the thought of {where} must be a string")
    thoughts = {thought.replace("\r\n", "\n").strip() for thought in found} - {""}
    if len(thoughts) > 1:
        raise RequestError(f"{where} has two different thoughts: keep one")
    return thoughts.pop() if thoughts else ""

"""What a state is taught, checked but not yet tokenised."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rwkv7.chat.messages import Message, parse_messages
from rwkv7.chat.template import clean
from rwkv7.chat.tools import Tool, parse_tools
from rwkv7.engine.errors import RequestError


class Example(NamedTuple):
    """A conversation, or else a `text`."""

    place: str
    text: str = ""
    messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()
    taught: frozenset[int] = frozenset()  # the messages whose tokens count in the loss


def parse_example(place: str, fields: Mapping[str, Any]) -> Example:
    # A table written as JSON Lines has null or "" in its empty cells.
    given = {name: value for name, value in fields.items() if value not in (None, "", [])}
    if "messages" in given and "text" in given:
        raise RequestError('has both "messages" and "text": keep one')
    if "system" in given:
        raise RequestError('"system" would be ignored: make it the first of "messages", with the role "system"')
    if "text" in given:
        if not isinstance(given["text"], str):
            raise RequestError("text must be a string")
        return Example(place, text=given["text"])
    if "messages" not in given:
        raise RequestError(f'needs "messages" or "text", but has values only for {list(given)!r:.100}')

    messages = parse_messages(given["messages"])
    replies = [index for index, message in enumerate(messages) if message.role == "assistant" and clean(message)]
    taught = frozenset(index for index in replies if _weight(given["messages"][index], index))
    if not taught:
        raise RequestError("has no assistant message to learn from")
    return Example(place, messages=tuple(messages), tools=parse_tools(given.get("tools")), taught=taught)


def _weight(message: Mapping[str, Any], index: int) -> bool:
    """As in OpenAI's files for fine-tuning."""
    if (weight := message.get("weight")) not in (None, 0, 1):
        raise RequestError(f"messages[{index}].weight must be 0 or 1")
    return bool(weight != 0)

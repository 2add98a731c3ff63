"""Chat messages, checked and reduced to a role and plain text."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Literal, NamedTuple

from rwkv7.engine.errors import RequestError

Role = Literal["system", "user", "assistant"]

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Message(NamedTuple):
    role: Role
    content: str


def parse_messages(messages: object) -> list[Message]:
    """Check messages in OpenAI's form."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a non-empty list", "messages")
    return [_parse_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def split_system(messages: Sequence[Message]) -> tuple[str | None, Sequence[Message]]:
    """Return the text of the leading system messages (None without any) and the messages after them."""
    leading = [message.content for message in takewhile(lambda message: message.role == "system", messages)]
    return "\n".join(leading) if leading else None, messages[len(leading) :]


def _parse_message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be an object with a role and content", where)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}, not {role!r:.40}", f"{where}.role")
    for name in ("tool_calls", "function_call", "audio"):
        if message.get(name):
            raise RequestError(f"{where}.{name} is not supported", f"{where}.{name}")
    content = message.get("content")
    if content is None and role == "assistant":
        content = ""
    return Message(_ROLES[role], _parse_content(content, f"{where}.content"))


def _parse_content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of text parts", where)
    return "\n".join(_parse_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _parse_part(part: object, where: str) -> str:
    if not isinstance(part, Mapping):
        raise RequestError(f"{where} must be an object with a type and text", where)
    if part.get("type") != "text":
        raise RequestError(f"{where} has type {part.get('type')!r:.40}, but only text is supported", f"{where}.type")
    if not isinstance(text := part.get("text"), str):
        raise RequestError(f"{where}.text must be a string", f"{where}.text")
    return text

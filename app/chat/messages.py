"""Chat messages, checked and reduced to a role, plain text and tool calls."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from rwkv7.errors import RequestError

Role = Literal["system", "user", "assistant", "tool"]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_THOUGHT_PARTS = ("thinking", "reasoning", "redacted_thinking")


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON, unless the reply was cut off or a client has edited it

    def to_json(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Message(NamedTuple):
    role: Role
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # the call that a tool message answers
    reasoning: str = ""  # kept for transcripts; the model never reads it again

    def to_json(self) -> dict[str, Any]:
        """The message in OpenAI's form, which `parse_messages` reads back."""
        optional = {
            "reasoning_content": self.reasoning,
            "tool_calls": [call.to_json() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return {"role": self.role, "content": self.content} | {name: item for name, item in optional.items() if item}


def parse_messages(messages: object) -> list[Message]:
    """Check messages in OpenAI's form."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a non-empty list", "messages")
    return [_parse_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def split_system(messages: Sequence[Message]) -> tuple[str | None, Sequence[Message]]:
    """Return the text of the leading system messages (None without any) and the messages after them."""
    leading = [message.content for message in takewhile(lambda message: message.role == "system", messages)]
    return "\n".join(leading) if leading else None, messages[len(leading) :]


def split_prefix(messages: Sequence[Message]) -> tuple[Sequence[Message], str]:
    """Take off a final assistant message, whose text the reply continues. One that calls tools is finished."""
    if messages and messages[-1].role == "assistant" and not messages[-1].tool_calls:
        return messages[:-1], messages[-1].content
    return messages, ""


def _parse_text(content: object, where: str) -> str:
    """The text of a string, or of a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of text parts", where)
    return "\n".join(_parse_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _parse_part(part: object, where: str) -> str:
    part = as_object(part, where)
    if part.get("type") != "text":
        raise RequestError(f"{where} has type {part.get('type')!r:.40}, but only text is supported", f"{where}.type")
    return string_field(part, "text", where)


def as_object(value: object, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise RequestError(f"{where} must be an object", where)
    return value


def as_list(value: object, where: str) -> Sequence[object]:
    if not isinstance(value, list | tuple):
        raise RequestError(f"{where} must be a list", where)
    return value


def string_field(holder: Mapping[str, Any], name: str, where: str, default: str | None = None) -> str:
    value = holder.get(name)
    if value is None:
        value = default
    if not isinstance(value, str):
        raise RequestError(f"{where}.{name} must be a string", f"{where}.{name}")
    return value


def compact_json(value: object, where: str) -> str:
    """JSON on one line, as the models write it."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{where} is not valid JSON: {error}", where) from None


def _parse_message(message: object, where: str) -> Message:
    message = as_object(message, where)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}, not {role!r:.40}", f"{where}.role")
    for name in ("function_call", "audio", "images"):
        if message.get(name):
            raise RequestError(f"{where}.{name} is not supported", f"{where}.{name}")
    if role == "assistant":
        return _parse_assistant(message, where)
    content = message.get("content")
    text = "" if content is None and role == "tool" else _parse_text(content, f"{where}.content")
    if message.get("tool_calls"):
        raise RequestError(f"{where}.tool_calls belongs in an assistant message", f"{where}.tool_calls")
    if role == "tool":
        return Message("tool", text, tool_call_id=string_field(message, "tool_call_id", where, ""))
    return Message(_ROLES[role], text)


def _parse_assistant(message: Mapping[str, Any], where: str) -> Message:
    """Parse an assistant message. A refusal is text, and a thought may be a field or a part of the content."""
    content = message.get("content")
    texts, thoughts = [], []
    if isinstance(content, list | tuple):
        for index, item in enumerate(content):
            inside = f"{where}.content[{index}]"
            part = as_object(item, inside)
            if part.get("type") in _THOUGHT_PARTS:
                thoughts.append(_first_string(part, "thinking", "reasoning", "text"))
            elif part.get("type") == "refusal":
                texts.append(string_field(part, "refusal", inside))
            else:
                texts.append(_parse_part(part, inside))
    elif content is not None:
        texts.append(_parse_text(content, f"{where}.content"))
    text = "\n".join(texts) or string_field(message, "refusal", where, "")
    reasoning = _first_string(message, "reasoning_content", "reasoning") or "\n".join(filter(None, thoughts))
    calls = enumerate(as_list(message.get("tool_calls") or (), f"{where}.tool_calls"))
    parsed = tuple(_parse_call(call, f"{where}.tool_calls[{index}]") for index, call in calls)
    return Message("assistant", text, parsed, reasoning=reasoning)


def _first_string(holder: Mapping[str, Any], *names: str) -> str:
    return next((value for value in map(holder.get, names) if value and isinstance(value, str)), "")


def _parse_call(call: object, where: str) -> ToolCall:
    call, inside = as_object(call, where), f"{where}.function"
    function = as_object(call.get("function"), inside)
    if isinstance(function.get("arguments"), Mapping):  # as in Hugging Face's chat templates
        arguments = compact_json(function["arguments"], f"{inside}.arguments")
    else:
        arguments = string_field(function, "arguments", inside, "")
    return ToolCall(string_field(call, "id", where, ""), string_field(function, "name", inside), arguments)

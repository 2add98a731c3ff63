"""The input of Anthropic's Messages API, put into the form of chat."""

from collections.abc import Mapping
from typing import Any

from rwkv7.chat.messages import Message, Role, ToolCall, as_list, as_object, compact_json, string_field
from rwkv7.errors import RequestError
from rwkv7.server.protocols.content_parts import part_text, system_text, text_of

_ROLES: dict[str, Role] = {"system": "system", "user": "user", "assistant": "assistant"}
# What tools that ran at Anthropic left in a history, and notes on the list of tools. The text around them tells enough.
_UNREAD = ("server_tool_use", "mcp_tool_use", "_tool_result", "mcp_tool_listing", "tool_addition", "fallback")


def chat_messages(system: str | None, messages: object) -> list[Message]:
    result = [] if system is None else [Message("system", system)]
    if not as_list(messages, "messages"):
        raise RequestError("messages must be a non-empty list", "messages")
    for index, message in enumerate(as_list(messages, "messages")):
        result += _split(as_object(message, f"messages[{index}]"), f"messages[{index}]")
    return result


def _split(message: Mapping[str, Any], where: str) -> list[Message]:
    """Return a message's tool results, and then the rest of it."""
    role = _ROLES.get(string_field(message, "role", where))
    if role is None:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}", f"{where}.role")
    content = message.get("content")
    if isinstance(content, str):
        return [Message(role, system_text(content, where) if role == "system" else content)]
    texts, calls, results = [], [], []
    for index, item in enumerate(as_list(content, f"{where}.content")):
        place = f"{where}.content[{index}]"
        block = as_object(item, place)
        match role, block.get("type"):
            case "assistant", "tool_use":
                arguments = compact_json(block.get("input") or {}, f"{place}.input")
                calls.append(ToolCall(string_field(block, "id", place), string_field(block, "name", place), arguments))
            case "user", "tool_result":
                result = text_of(block.get("content") or "", f"{place}.content", from_tool=True)
                result = f"Error: {result}" if block.get("is_error") else result
                results.append(Message("tool", result, tool_call_id=string_field(block, "tool_use_id", place)))
            case _, str(kind) if kind.endswith(_UNREAD):
                pass
            case _:
                texts.append(part_text(block, place))
    text = "\n".join(text for text in texts if text is not None)
    if role == "system":
        text = system_text(text, where)
    return [*results, Message(role, text, tuple(calls))] if texts or not results else results

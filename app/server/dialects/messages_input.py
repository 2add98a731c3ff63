"""The input of Anthropic's Messages API, put into the form of chat."""

from collections.abc import Mapping
from typing import Any

from rwkv7.chat.messages import (
    Message,
    Role,
    ToolCall,
    as_list,
    as_object,
    compact_json,
    parse_part,
    parse_text,
    string_field,
)
from rwkv7.engine.errors import RequestError

_ROLES: dict[str, Role] = {"system": "system", "user": "user", "assistant": "assistant"}


def chat_messages(system: object, messages: object) -> list[Message]:
    result = [] if system is None else [Message("system", parse_text(system, "system"))]
    if not as_list(messages, "messages"):
        raise RequestError("messages must be a non-empty list", "messages")
    for index, message in enumerate(as_list(messages, "messages")):
        result += _split(as_object(message, f"messages[{index}]"), f"messages[{index}]")
    return result


def chat_tool(tool: object) -> object:
    if not isinstance(tool, Mapping) or tool.get("type") not in (None, "custom"):
        return tool  # for chat to refuse
    return {"function": {**tool, "parameters": tool.get("input_schema")}}


def chat_tool_choice(choice: Mapping[str, Any] | None) -> object:
    match choice:
        case None:
            return None
        case {"type": "auto" | "none" as kind}:
            return kind
        case {"type": "any"}:
            return "required"
        case {"type": "tool", "name": name}:
            return {"type": "function", "function": {"name": name}}
    raise RequestError("tool_choice must have type auto, none, any, or tool with a name", "tool_choice")


def _split(message: Mapping[str, Any], where: str) -> list[Message]:
    """A message's tool results, and then the rest of it."""
    if (role := _ROLES.get(string_field(message, "role", where))) is None:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}", f"{where}.role")
    if isinstance(content := message.get("content"), str):
        return [Message(role, content)]
    texts, calls, results = [], [], []
    for index, item in enumerate(as_list(content, f"{where}.content")):
        block = as_object(item, place := f"{where}.content[{index}]")
        match role, block.get("type"):
            case "assistant", "thinking" | "redacted_thinking":
                pass  # the model does not read its earlier thoughts
            case "assistant", "tool_use":
                arguments = compact_json(block.get("input") or {}, f"{place}.input")
                calls.append(ToolCall(string_field(block, "id", place), string_field(block, "name", place), arguments))
            case "user", "tool_result":
                result = parse_text(block.get("content") or "", f"{place}.content")
                result = f"Error: {result}" if block.get("is_error") else result
                results.append(Message("tool", result, tool_call_id=string_field(block, "tool_use_id", place)))
            case _:
                texts.append(parse_part(block, place))
    return [*results, Message(role, "\n".join(texts), tuple(calls))] if texts or not results else results

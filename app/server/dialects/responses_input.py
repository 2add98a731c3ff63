"""The input of the Responses API, put into the form of chat."""

from collections.abc import Mapping
from typing import Any

from rwkv7.chat.messages import Message, Role, ToolCall, as_list, as_object, parse_text, string_field
from rwkv7.engine.errors import RequestError

_TEXT_PARTS = ("input_text", "output_text", "text")
_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def chat_messages(items: object) -> list[Message]:
    if isinstance(items, str):
        return [Message("user", items)]
    messages: list[Message] = []
    for index, item in enumerate(() if items is None else as_list(items, "input")):
        _add_item(messages, as_object(item, f"input[{index}]"), f"input[{index}]")
    return messages


def chat_tool(tool: object) -> object:
    """A tool, or a reference to one. Chat nests a function's fields, and checks them."""
    if isinstance(tool, Mapping) and tool.get("type") == "function" and "function" not in tool:
        return {"type": "function", "function": tool}
    return tool


def chat_tool_choice(choice: object) -> object:
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(chat_tool, tools))}}
    return chat_tool(choice)


def chat_format(text_format: object) -> object:
    if isinstance(text_format, Mapping) and text_format.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": text_format}
    return text_format


def _add_item(messages: list[Message], item: Mapping[str, Any], where: str) -> None:
    match item.get("type") or "message":
        case "message":
            if (role := _ROLES.get(string_field(item, "role", where))) is None:
                raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}", f"{where}.role")
            messages.append(Message(role, parse_text(item.get("content"), f"{where}.content", _TEXT_PARTS)))
        case "function_call":
            call = ToolCall(*(string_field(item, name, where) for name in ("call_id", "name", "arguments")))
            caller = messages.pop() if messages and messages[-1].role == "assistant" else Message("assistant", "")
            messages.append(caller._replace(tool_calls=(*caller.tool_calls, call)))
        case "function_call_output":
            output = parse_text(item.get("output"), f"{where}.output", _TEXT_PARTS)
            messages.append(Message("tool", output, tool_call_id=string_field(item, "call_id", where)))
        case "reasoning":
            pass  # the model does not read its earlier thoughts
        case kind:
            raise RequestError(f"{where} has type {kind!r:.40}, which is not supported", f"{where}.type")

"""The input of the Responses API, put into the form of chat."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rwkv7.chat.messages import Message, Role, ToolCall, as_list, as_object, string_field
from rwkv7.errors import RequestError
from rwkv7.server.protocols.content_parts import system_text, text_of
from rwkv7.server.protocols.responses.writer import locate_item
from rwkv7.server.protocols.toolset import Toolset, custom_arguments
from rwkv7.sessions.responses import UnknownResponse

Item = Mapping[str, Any]
NoteOf = Callable[[str], Mapping[str, Any]]  # reads the note of a stored response, given its id

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TOOL_LISTS = ("additional_tools", "tool_search_output")
# The model reads neither its earlier thoughts nor the records of hosted tools, whose findings are in the next message.
_UNREAD = (
    *_TOOL_LISTS,
    "reasoning",
    "tool_search_call",
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
)


def chat_messages(items: object, toolset: Toolset, note_of: NoteOf) -> list[Message]:
    if isinstance(items, str):
        return [Message("user", items)]
    messages: list[Message] = []
    calls: list[ToolCall] = []  # in a row, which belong to one message
    for index, item in enumerate(() if items is None else as_list(items, "input")):
        where = f"input[{index}]"
        item = as_object(item, where)
        if _is_reference(item):
            item = _stored_item(string_field(item, "id", where), note_of, f"{where}.id")
        if item.get("type") in ("function_call", "custom_tool_call"):
            calls.append(_call(item, toolset, where))
        elif item.get("type") not in _UNREAD:
            _add_calls(messages, calls)
            messages.append(_message(item, where))
    _add_calls(messages, calls)
    return messages


def tool_lists(items: object) -> dict[str, object]:
    """Return the tools that the input declares, keyed by their place in it."""
    if not isinstance(items, list):
        return {}
    return {
        f"input[{index}].tools": item.get("tools")
        for index, item in enumerate(items)
        if isinstance(item, dict) and item.get("type") in _TOOL_LISTS
    }


def _is_reference(item: Item) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def _stored_item(item_id: str, note_of: NoteOf, where: str) -> Item:
    response_id, position = locate_item(item_id) or ("", 0)
    try:
        output: Sequence[Item] = note_of(response_id)["response"]["output"]
    except UnknownResponse:
        output = ()
    if position >= len(output) or output[position]["id"] != item_id:
        raise UnknownResponse(item_id, where)
    return output[position]


def _call(item: Item, toolset: Toolset, where: str) -> ToolCall:
    custom = item["type"] == "custom_tool_call"
    arguments = custom_arguments(item, where) if custom else string_field(item, "arguments", where)
    return ToolCall(string_field(item, "call_id", where), toolset.function_name(item, where), arguments)


def _add_calls(messages: list[Message], calls: list[ToolCall]) -> None:
    """Move `calls` into the assistant's last message, or into a new one."""
    if calls:
        caller = messages.pop() if messages and messages[-1].role == "assistant" else Message("assistant", "")
        messages.append(caller._replace(tool_calls=(*caller.tool_calls, *calls)))
        calls.clear()


def _message(item: Item, where: str) -> Message:
    match item.get("type") or "message":
        case "message":
            role = _ROLES.get(string_field(item, "role", where))
            if role is None:
                raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}", f"{where}.role")
            read = system_text if role == "system" else text_of
            return Message(role, read(item.get("content"), f"{where}.content"))
        case "function_call_output" | "custom_tool_call_output":
            output = text_of(item.get("output"), f"{where}.output", from_tool=True)
            return Message("tool", output, tool_call_id=string_field(item, "call_id", where, ""))
        case kind:
            raise RequestError(f"{where} has type {kind!r:.40}, which is not supported", f"{where}.type")

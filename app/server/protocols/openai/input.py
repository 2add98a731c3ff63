"""The messages of OpenAI's chat, with their parts as text and their custom tools' calls as function calls."""

from collections.abc import Mapping
from typing import Any

from rwkv7.chat.messages import as_object
from rwkv7.errors import RequestError
from rwkv7.server.protocols.content_parts import system_text, text_of
from rwkv7.server.protocols.toolset import custom_arguments


def chat_messages(system: str | None, messages: Any) -> object:
    """Return the messages in their plain form. What is malformed is left for `parse_messages` to refuse."""
    if not isinstance(messages, list) or not messages:
        return messages
    plain = [
        _message(message, index) if isinstance(message, dict) else message for index, message in enumerate(messages)
    ]
    return [{"role": "system", "content": system}, *plain] if system else plain


def _message(message: dict[str, Any], index: int) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    if role in ("user", "assistant") and isinstance(content, str) and len(message) == 2:
        return message
    where = f"messages[{index}]"
    if message.get("raw"):  # RWKV-Runner's
        raise RequestError(f"{where}.raw is not supported: send a raw prompt to /v1/completions", f"{where}.raw")
    role = role.lower() if isinstance(role, str) else role  # Ai00 writes `User`
    message = message | {"role": role}
    if content is not None and role in ("system", "developer"):
        message["content"] = system_text(content, f"{where}.content")
    elif content is not None:
        message["content"] = text_of(content, f"{where}.content", from_tool=role == "tool")
    calls = message.get("tool_calls")
    if isinstance(calls, list):
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(calls)]
    return message


def _call(call: object, where: str) -> object:
    if not isinstance(call, Mapping) or call.get("type") != "custom":
        return call
    custom = as_object(call.get("custom"), f"{where}.custom")
    arguments = custom_arguments(custom, f"{where}.custom")
    return {"id": call.get("id"), "function": {"name": custom.get("name"), "arguments": arguments}}

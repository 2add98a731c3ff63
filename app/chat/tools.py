"""The functions that a model may call, and the two forms in which RWKV models were trained to call them."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rwkv7.chat.messages import ToolCall, as_list, as_object, compact_json, string_field
from rwkv7.engine.errors import RequestError

_NAME = re.compile(r"[\w.:/-]{1,128}")


class Tool(NamedTuple):
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema

    def to_json(self) -> dict[str, Any]:
        return {"type": "function", "function": self._asdict()}


class CallForm(NamedTuple):
    """A call is `opening`, `joint`, one line of JSON and `closing`. A prompt that forces one ends with `opening`."""

    id_prefix: str
    opening: str
    joint: str
    closing: str
    result: str  # a format string

    def new_id(self) -> str:
        return self.id_prefix + secrets.token_hex(12)


TAGGED = CallForm("call_", "<tool_call", ">\n", "\n</tool_call>", "<tool_response>\n{}\n</tool_response>")
FENCED = CallForm("call_json_", "```json", "\n", "\n```", "Function output:\n{}")


def form_of(call_id: str) -> CallForm:
    """Clients hand ids back unchanged, so an id tells in which form the model wrote a call and expects its result."""
    return FENCED if call_id.startswith(FENCED.id_prefix) else TAGGED


def parse_tools(tools: object) -> tuple[Tool, ...]:
    """Check tools in OpenAI's form. None is the same as an empty list."""
    parsed: dict[str, Tool] = {}
    for index, item in enumerate(() if tools is None else as_list(tools, "tools")):
        tool = _parse_tool(item, f"tools[{index}]")
        if parsed.setdefault(tool.name, tool) is not tool:
            raise RequestError(f"tools has two functions named {tool.name!r}", f"tools[{index}]")
    return tuple(parsed.values())


def render_tools(tools: Sequence[Tool]) -> str:
    return "Tools:\n[\n" + ",\n".join(map(_declaration, tools)) + "\n]"


def render_call(call: ToolCall) -> str:
    form = form_of(call.id)
    return f"{form.opening}{form.joint}{call_start(call.name)}{_one_line(call.arguments)}}}{form.closing}"


def call_start(name: str) -> str:
    """A call's JSON up to its arguments."""
    return f'{{"name":{json.dumps(name, ensure_ascii=False)},"arguments":'


def _parse_tool(tool: object, where: str) -> Tool:
    tool = as_object(tool, where)
    if (kind := tool.get("type", "function")) != "function":
        raise RequestError(f"{where} has type {kind!r:.40}, but only functions are supported", f"{where}.type")
    function = as_object(tool.get("function"), f"{where}.function")
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise RequestError(f"{where} needs a name of 1 to 128 letters, digits and _.:/-", where)
    parameters = function.get("parameters")
    if parameters is None or parameters == {}:
        parameters = {"properties": {}}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise RequestError(f"the parameters of {where} must be the JSON schema of an object", where)
    compact_json(parameters, where)
    return Tool(name, string_field(function, "description", where, ""), parameters)


def _declaration(tool: Tool) -> str:
    declared = {"name": tool.name, "description": tool.description, "arguments": tool.parameters.get("properties", {})}
    # The trained form has no place for shared definitions, but a reference says nothing without them.
    shared = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
    return compact_json(declared | shared, "tools")


def _one_line(arguments: str) -> str:
    """Clients reformat arguments. The model reads the same tokens however they do it."""
    try:
        return compact_json(json.loads(arguments or "{}"), "arguments")
    except (ValueError, RecursionError):
        return " ".join(arguments.split())

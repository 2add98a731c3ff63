"""The functions that a model may call, and the two forms in which RWKV models were trained to call them."""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rwkv7.chat.messages import ToolCall, as_list, as_object, compact_json
from rwkv7.errors import RequestError

CALL_START = '{"name":"'

# Beside its properties, these keywords of a schema say nothing that a model needs.
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$id", "$comment"}


class Tool(NamedTuple):
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False  # refuse the tool unless all of its schema can be enforced

    def to_json(self) -> dict[str, Any]:
        """OpenAI's form, as sessions store it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


class CallForm(NamedTuple):
    """A call is `opening`, `separator`, a line of JSON and `closing`. A prompt that forces one ends with `opening`."""

    id_prefix: str
    opening: str
    separator: str
    closing: str

    def new_id(self) -> str:
        return self.id_prefix + secrets.token_hex(12)


TAGGED = CallForm("call_", "<tool_call", ">\n", "\n</tool_call>")
FENCED = CallForm("call_json_", "```json", "\n", "\n```")

# Enough of each form to tell a call from text that has a format.
CALL_OPENINGS = {form.opening + form.separator + CALL_START: form for form in (TAGGED, FENCED)}


def form_of(call_id: str) -> CallForm:
    """The form in which the model wrote a call and expects its result. Clients hand ids back unchanged."""
    return FENCED if call_id.startswith(FENCED.id_prefix) else TAGGED


def parse_tools(tools: object) -> tuple[Tool, ...]:
    """Check tools in OpenAI's form. None is the same as an empty list, and of two with one name the later counts."""
    parsed: dict[str, Tool] = {}
    for index, item in enumerate(() if tools is None else as_list(tools, "tools")):
        tool = _parse_tool(item, f"tools[{index}]")
        earlier = parsed.get(tool.name, tool)
        if earlier.strict and earlier != tool:
            raise RequestError(f"tools has two functions named {tool.name!r:.100}", f"tools[{index}]")
        parsed[tool.name] = tool
    return tuple(parsed.values())


def render_tools(tools: Sequence[Tool]) -> str:
    return "Tools:\n[\n" + ",\n".join(map(_declaration, tools)) + "\n]"


def render_call(call: ToolCall) -> str:
    form = form_of(call.id)
    line = f'{{"name":{compact_json(call.name, "name")},"arguments":{_one_line(call.arguments)}}}'
    return form.opening + form.separator + line + form.closing


def render_result(call_id: str, result: str) -> str:
    """A result as it was sent, but for a tag that would end it early and pass the rest off as the user's words."""
    if form_of(call_id) is FENCED:
        return f"Function output:\n{result}"
    escaped = result.replace("</tool_response", r"<\/tool_response")
    return f"<tool_response>\n{escaped}\n</tool_response>"


def _parse_tool(tool: object, where: str) -> Tool:
    tool = as_object(tool, where)
    kind = tool.get("type") or "function"
    if kind != "function":
        raise RequestError(f"{where} has type {kind!r:.40}, but only functions are supported", f"{where}.type")
    function = as_object(tool.get("function"), f"{where}.function")
    name, description = function.get("name"), function.get("description") or ""
    if not isinstance(name, str) or not name:
        raise RequestError(f"{where} needs a name", where)
    parameters = function.get("parameters") or {"properties": {}}
    strict = function.get("strict") is True
    if not strict:
        return Tool(name, str(description), _as_schema(parameters, where))
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise RequestError(f"the parameters of {where} must be the JSON schema of an object", where)
    compact_json(parameters, where)
    return Tool(name, str(description), parameters, strict)


def _as_schema(parameters: object, where: str) -> Mapping[str, Any]:
    """`parameters` as valid JSON, with null for the infinities that Python writes. What is no schema allows all."""
    if not isinstance(parameters, Mapping):
        return {"type": "object"}
    try:
        return dict(json.loads(json.dumps(dict(parameters)), parse_constant=lambda constant: None))
    except RecursionError:
        return {"type": "object"}
    except (TypeError, ValueError) as error:
        raise RequestError(f"{where} is not valid JSON: {error}", where) from None


def _declaration(tool: Tool) -> str:
    """The trained form lists the properties as `arguments`. What else the schema says stands beside them."""
    schema = tool.parameters
    declared = {"name": tool.name, "description": tool.description, "arguments": schema.get("properties", {})}
    if schema.get("required"):
        declared["required"] = schema["required"]
    if schema.get("type", "object") != "object":
        declared["type"] = schema["type"]
    for key, value in schema.items():
        if key not in _PLAIN_KEYWORDS and (key, value) != ("additionalProperties", False):
            declared.setdefault(key, value)
    return compact_json(declared, "tools")


def _one_line(arguments: str) -> str:
    """Arguments as compact JSON, so that the model reads the same tokens however a client has laid them out."""
    try:
        return compact_json(json.loads(arguments or "{}"), "arguments")
    except (ValueError, RecursionError):
        return " ".join(arguments.split())

"""A request's tools as the plain functions that the model knows, and the model's calls as the client expects them.

A custom tool becomes a function with one string argument. A tool in a namespace keeps its name unless another has it.
A hosted tool, such as a web search, is left out, because nothing here could run it.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic_core import from_json

from rwkv7.chat.messages import as_list, as_object, compact_json, string_field
from rwkv7.errors import RequestError

_PLACE = re.compile(r"tools\[(\d+)\]")


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    custom: bool = False  # it takes free text


class _Declared(NamedTuple):
    tool: ClientTool
    function: Mapping[str, Any]
    where: str


class Toolset:
    """Takes tools in the form of any of the three chat protocols, in lists that are keyed by their place."""

    def __init__(self, lists: Mapping[str, object]) -> None:
        self._declared: list[_Declared] = []
        self._function_names: dict[tuple[str, str], str] = {}
        self._tools: dict[str, ClientTool] = {}
        self.functions: list[object] = []
        for place, tools in lists.items():
            if tools is not None:
                self._declared += _declarations(tools, place)
        if self._declared:
            self._name_functions()

    def _name_functions(self) -> None:
        uses = Counter(name for _, name in {(each.tool.namespace, each.tool.name) for each in self._declared})
        for tool, function, _ in self._declared:
            name = f"{tool.namespace}.{tool.name}" if tool.namespace and uses[tool.name] > 1 else tool.name
            self._function_names[tool.namespace, tool.name] = name
            self._tools[name] = tool
            self.functions.append({"type": "function", "function": {**function, "name": name}})

    def client_tool(self, function_name: str) -> ClientTool:
        return self._tools.get(function_name) or ClientTool(function_name)

    def function_name(self, reference: Mapping[str, Any], where: str) -> str:
        """Return the model's name for the tool in a call or a choice. The history may name one that is gone."""
        name = string_field(reference, "name", where)
        return self._function_names.get((string_field(reference, "namespace", where, ""), name), name)

    def choice(self, choice: object) -> object:
        """Put a `tool_choice` in the form of OpenAI's chat."""
        match choice:
            case None:
                return None
            case "any" | {"type": "any"}:
                return "required"
            case {"type": "auto" | "none" | "required" as mode}:
                return mode
            case {"type": "function" | "custom" | "tool"}:
                return self._references(choice)[0]
            case {"type": "allowed_tools"}:
                allowed = _unwrapped(as_object(choice, "tool_choice"), "allowed_tools")
                listed = as_list(allowed.get("tools"), "tool_choice")
                tools = [reference for tool in listed for reference in self._references(tool)]
                return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.get("mode"), "tools": tools}}
            case {"type": str(kind)}:
                raise RequestError(f"tool_choice asks for {kind!r:.40}, which this server cannot run", "tool_choice")
        return choice

    def located(self, error: RequestError) -> RequestError:
        """Make an error about one of `functions` name the place where the client declared that tool."""
        found = _PLACE.match(error.param or "")
        if not found or int(found[1]) >= len(self._declared):
            return error
        where = self._declared[int(found[1])].where
        return type(error)(str(error).replace(found[0], where, 1), where + found.string[found.end() :])

    def _references(self, tool: object) -> list[object]:
        """List the functions that an entry of `tool_choice` stands for. A hosted tool stands for none."""
        tool = as_object(tool, "tool_choice")
        names = []
        match tool.get("type"):
            case "function" | "custom" | "tool" as kind:
                names = [self.function_name(_unwrapped(tool, kind), "tool_choice")]
            case "namespace":
                namespace = string_field(tool, "name", "tool_choice")
                names = [name for name, each in self._tools.items() if each.namespace == namespace]
        return [{"type": "function", "function": {"name": name}} for name in names]


def custom_arguments(call: Mapping[str, Any], where: str) -> str:
    """Return the arguments with which the model would have made this call of a custom tool."""
    return compact_json({"input": string_field(call, "input", where)}, where)


def custom_input(arguments: str) -> str:
    """Return the text in the model's call of a custom tool, or as much as came before the reply was cut off."""
    try:
        text = from_json(arguments, allow_partial="trailing-strings").get("input", "")
    except ValueError:
        return ""
    return str(text)


def _unwrapped(holder: Mapping[str, Any], kind: str) -> Mapping[str, Any]:
    """Return an object's fields. Chat nests them under its type, and the other protocols do not."""
    nested = holder.get(kind)
    return nested if isinstance(nested, Mapping) else holder


def _declarations(tools: object, place: str, namespace: str = "") -> Iterator[_Declared]:
    for index, item in enumerate(as_list(tools, place)):
        where = f"{place}[{index}]"
        tool = as_object(item, where)
        kind = string_field(tool, "type", where, "function")
        fields = _unwrapped(tool, kind)
        if kind == "namespace":
            yield from _namespace(fields, where)
        elif kind in ("function", "custom"):
            custom = kind == "custom" and "input_schema" not in fields  # Anthropic calls any function custom
            function = _custom_function(fields, where) if custom else _function(fields)
            yield _Declared(ClientTool(string_field(fields, "name", where), namespace, custom), function, where)


def _namespace(fields: Mapping[str, Any], where: str) -> list[_Declared]:
    """List a namespace's tools. The model sees no groups, so its description follows that of its first tool."""
    name = string_field(fields, "name", where)
    members = list(_declarations(fields.get("tools") or [], f"{where}.tools", name))
    about = string_field(fields, "description", where, "")
    if members and about:
        first = members[0]
        description = f"{string_field(first.function, 'description', first.where, '')} ({name}: {about})"
        members[0] = first._replace(function={**first.function, "description": description.lstrip()})
    return members


def _function(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**fields, "parameters": fields["input_schema"]} if "input_schema" in fields else fields


def _custom_function(fields: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    """Make a custom tool's function. A regex is enforced; a grammar cannot reach into a JSON string, so it is shown."""
    text = {"type": "string"}
    text_format = as_object(fields.get("format") or {}, f"{where}.format")
    match _unwrapped(text_format, "grammar"):
        case {"syntax": "regex", "definition": str(pattern)}:
            text["pattern"] = f"^(?:{pattern})$"
        case {"definition": str(grammar)}:
            text["description"] = f"Text that follows this grammar:\n{grammar}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return {"description": fields.get("description"), "parameters": parameters}

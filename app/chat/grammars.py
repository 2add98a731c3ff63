"""Grammars, in llguidance's dialect of Lark, that hold a reply to a JSON schema or to well-formed tool calls."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher

from rwkv7.chat.messages import compact_json
from rwkv7.chat.template import Lead
from rwkv7.chat.tools import FENCED, TAGGED, CallForm, Tool, call_start
from rwkv7.engine.errors import RequestError

# JSON stays on one line. Where any white space is allowed, a small model can write it until its tokens run out.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}
_ADDS_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}
_DEEPEST_REACH = 1600  # llguidance follows references by recursion, and an overflow of its stack ends the process
_COMPLAINT = re.compile(r"(?:.*?JSON schema: )?(.*?)(?:\n +\d+ \|.*)?", re.DOTALL)


def calls_grammar(form: CallForm, tools: Sequence[Tool], parallel: bool) -> str:
    """Calls of `tools`, from the end of the form's opening."""
    return f"start: {_calls(form, parallel)}\n{_call_rules(tools)}"


def json_grammar(lead: Lead, schema: Mapping[str, Any], tools: Sequence[Tool], parallel: bool) -> str:
    """A value that fits `schema`, or else calls of `tools`."""
    start = (f"{_literal(lead.literal)} " if lead.literal else "") + r"/[ \n]{1,2}/?"
    value = f"value: {_json_rule(schema, 'response_format')}"
    if not tools:
        return f"start: {start} value\n{value}"
    calls = " | ".join(f"{_literal(form.opening)} {_calls(form, parallel)}" for form in (TAGGED, FENCED))
    return f"start: {start} (value | {calls})\n{value}\n{_call_rules(tools)}"


def check_schema(schema: Mapping[str, Any], where: str) -> None:
    """Refuse a schema that cannot be enforced. A large one takes a second, so keep this off an event loop."""
    rule = _json_rule(schema, where)
    if complaint := "it has too many different $ref" if _reach(schema) > _DEEPEST_REACH else _complaint(rule):
        raise RequestError(f"the schema in {where} cannot be enforced: {complaint}", where)


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """JSON Schema lets an object have keys that it does not list, which a function has no use for."""
    schema = {**tool.parameters, "type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = isinstance(listed, Mapping) and isinstance(required, list) and all(str(k) in listed for k in required)
    if lists_all and not _ADDS_PROPERTIES & schema.keys():
        schema["additionalProperties"] = False
    return schema


def _calls(form: CallForm, parallel: bool) -> str:
    call = f"{_literal(form.joint)} call {_literal(form.closing)}"
    if form is FENCED or not parallel:
        return call
    # A model that is done writes a blank line. Without that way out, its newline would commit it to another call.
    return rf'{call} ("\n{form.opening}" {call})* /\n\n?/?'


def _call_rules(tools: Sequence[Tool]) -> str:
    choices = (f'{_literal(call_start(tool.name))} arguments{index} "}}"' for index, tool in enumerate(tools))
    rules = (f"arguments{index}: {_json_rule(arguments_schema(tool), 'tools')}" for index, tool in enumerate(tools))
    return "\n".join([f"call: {' | '.join(choices)}", *rules])


def _reach(schema: Mapping[str, Any]) -> int:
    """The most levels that following references can lead down, since each is followed once."""
    depths: dict[str, int] = {}
    level: list[Any] = [schema]
    depth = 0
    while level:
        depth += 1
        depths |= {str(item["$ref"]): depth for item in level if isinstance(item, Mapping) and "$ref" in item}
        items = (item for holder in level for item in (holder.values() if isinstance(holder, Mapping) else holder))
        level = [item for item in items if isinstance(item, Mapping | list)]
    return sum(depths.values())


def _json_rule(schema: Mapping[str, Any], where: str) -> str:
    # Half a surrogate pair is legal in JSON text, but cannot cross into llguidance.
    return "%json " + compact_json({**schema, **_LAYOUT}, where).encode(errors="replace").decode()


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@functools.lru_cache(maxsize=256)  # an agent sends the same tools with every request
def _complaint(rule: str) -> str:
    error = LLMatcher.validate_grammar(f"start: {rule}")
    found = _COMPLAINT.fullmatch(error)
    return " ".join((found[1] if found else error).split())[:300]

"""The grammars that the engine follows: for a reply's text, and for its tool calls."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from rwkv7.chat.grammar.compile_check import compile_error
from rwkv7.chat.grammar.json_rules import SHARED_RULES, json_rules
from rwkv7.chat.grammar.lark import NO_FORCING, cache_by_text, embed, literal, one_of
from rwkv7.chat.grammar.response_format import MAX_SCHEMA_LENGTH, ResponseFormat, strict_rule
from rwkv7.chat.grammar.schema_simplifier import simplify
from rwkv7.chat.messages import compact_json
from rwkv7.chat.tools import CALL_OPENINGS, FENCED, CallForm, Tool
from rwkv7.errors import RequestError

_MAX_TOOLS_COST = 50_000  # of all of a request's tools, in the units of `Simplified.cost`
_TOOL_COST = 10  # beside that of its schema
_MAX_NAMES_LENGTH = 2**18
_ADDS_PROPERTIES = {
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties", "propertyNames"),
    *("$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentRequired", "dependentSchemas"),
}


class CallRules(NamedTuple):
    """Two sets of Lark rules for a tool call. Each defines the rule `call`."""

    rules: str
    fallback: str | None  # leaves open the arguments of tools that are not strict


class _Arguments(NamedTuple):
    symbol: str
    rules: str = ""
    exact: bool = False
    cost: int = 0


_ANY_ARGUMENTS = _Arguments("any_object")


def text_grammar(text_format: ResponseFormat, preamble: str | None, may_call: bool = False) -> str:
    """The grammar of `preamble` and a blank, then formatted text or a call's opening. Raw text has no preamble."""
    start = literal(preamble) if preamble else ""
    if text_format.is_json:
        start += r" /[ \n]{1,2}/?"
    elif preamble is not None:
        start += r" /[ \n]/"
    calls = f" | {one_of(CALL_OPENINGS)}" if may_call else ""
    return embed(text_format.grammar, f"{start} (@text{calls})")


def calls_grammar(form: CallForm, rules: str, parallel: bool) -> str:
    """The grammar of one call or several, from the end of the form's opening."""
    call = f"{literal(form.separator)} call {literal(form.closing)}"
    if parallel and form is not FENCED:
        # A model that is done writes a blank line. Without that way out, its newline would commit it to another call.
        call = rf'{call} ("\n{form.opening}" {call})* /\n\n?/?'
    return f"{NO_FORCING}\nstart: {call}\n{rules}"


def call_rules(tools: Sequence[Tool], allowed: Collection[str]) -> CallRules:
    """Rules for a call of one of the `allowed` tools. Only a strict tool can be refused."""
    strict, relaxed = {}, {}
    cost = 0
    for index, tool in enumerate(tools):
        if tool.strict and tool.name in allowed:
            strict[tool.name] = _strict_arguments(tool, f"tools[{index}]")
            cost += strict[tool.name].cost
            if cost > _MAX_TOOLS_COST:
                raise RequestError("the schemas of the strict tools are too large to enforce together", "tools")
    for tool in tools:
        if not tool.strict and tool.name in allowed:
            relaxed[tool.name] = _relaxed_arguments(tool) if cost <= _MAX_TOOLS_COST else _ANY_ARGUMENTS
            cost += relaxed[tool.name].cost
    rules = _call_rule(strict | relaxed)
    fallback = _call_rule(strict | dict.fromkeys(relaxed, _ANY_ARGUMENTS))
    error = _compile_error(fallback) if strict else ""
    if error:
        raise RequestError(f"the schemas of the strict tools cannot be enforced: {error}", "tools")
    if rules == fallback or _compile_error(rules):
        return CallRules(fallback, None)
    return CallRules(rules, fallback)


def _compile_error(rules: str) -> str:
    return compile_error(calls_grammar(FENCED, rules, parallel=False))


def _call_rule(by_name: Mapping[str, _Arguments]) -> str:
    names_by_arguments: dict[_Arguments, list[str]] = {}
    for name, arguments in by_name.items():
        names_by_arguments.setdefault(arguments, []).append(json.dumps(name, ensure_ascii=False))
    choices, rules = [], [SHARED_RULES]
    for index, (arguments, names) in enumerate(names_by_arguments.items()):
        listed = one_of(names) if sum(map(len, names)) <= _MAX_NAMES_LENGTH else "STRING"
        choices.append(rf'NAME{index} ",\"arguments\":" {arguments.symbol}')
        rules += [f"NAME{index}: {listed}", arguments.rules]
    return "\n".join([rf'call: "{{\"name\":" ({" | ".join(choices)}) "}}"', *rules])


def _strict_arguments(tool: Tool, where: str) -> _Arguments:
    schema = _arguments_schema(tool.parameters) | {"type": "object"}
    ordered = strict_rule(schema, where)
    arguments = _translate(compact_json(schema, where))
    if arguments.exact:
        return arguments
    symbol = f"{arguments.symbol}_ordered"
    return _Arguments(symbol, f"{symbol}: {ordered}", exact=True, cost=arguments.cost)


def _relaxed_arguments(tool: Tool) -> _Arguments:
    text = compact_json(_arguments_schema(tool.parameters), "tools")
    return _translate(text) if len(text) <= MAX_SCHEMA_LENGTH else _ANY_ARGUMENTS


def _arguments_schema(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Forbid keys that the schema does not list. JSON Schema allows them, but a function has no use for them."""
    schema = dict(parameters)
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = isinstance(listed, Mapping) and isinstance(required, list) and all(str(k) in listed for k in required)
    if lists_all and _ADDS_PROPERTIES.isdisjoint(schema):
        schema["additionalProperties"] = False
    return schema


@cache_by_text
def _translate(schema_text: str) -> _Arguments:
    schema, exact, _, cost = simplify(json.loads(schema_text), types=("object",))
    cost += _TOOL_COST
    if not all(branch.get("type") == "object" for branch in schema.get("anyOf") or [schema]):
        return _ANY_ARGUMENTS._replace(cost=cost)  # the arguments of a call are an object on every wire
    symbol = "arguments_" + hashlib.sha256(schema_text.encode(errors="surrogatepass")).hexdigest()[:16]
    return _Arguments(symbol, json_rules(symbol, schema), exact, cost)

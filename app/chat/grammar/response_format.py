"""`response_format`: what a reply's text must be, checked and turned into a grammar."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from rwkv7.chat.grammar.compile_check import compile_error
from rwkv7.chat.grammar.gbnf import gbnf_to_lark, is_gbnf
from rwkv7.chat.grammar.lark import cache_by_text, embed, json_rule, one_of, without_surrogates
from rwkv7.chat.grammar.schema_keywords import without_idle_keywords
from rwkv7.chat.grammar.schema_simplifier import simplify
from rwkv7.chat.messages import compact_json
from rwkv7.errors import RequestError

MAX_SCHEMA_LENGTH = 2**20  # characters, as are the next two
_MAX_GRAMMAR_LENGTH = 2**18
_MAX_REGEX_LENGTH = 2**16
_MAX_CHOICES = 2**14
_ANY_OBJECT = {"type": "object"}


class ResponseFormat(NamedTuple):
    grammar: str  # in Lark
    is_json: bool = False  # so white space before the text means nothing


def parse_format(response_format: object) -> ResponseFormat | None:
    """Check a `response_format`. None means free text. This compiles, so keep it off an event loop."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema" | "json_object", "json_schema": {"schema": schema}}:
            return _json_format(schema)
        case {"type": "json_object", **rest}:  # with a schema as llama.cpp, Cohere or TGI name it
            return _json_format(rest.get("schema") or rest.get("json_schema") or rest.get("value") or _ANY_OBJECT)
        case {"type": "choice", "choice": choices}:
            return ResponseFormat(_checked(_choice_grammar, compact_json(choices, "response_format"), "choice"))
        case {"type": "regex", "regex": str(regex)}:
            return ResponseFormat(_checked(_regex_grammar, regex, "regular expression"))
        case {"type": "grammar", "grammar": str(grammar)}:
            return ResponseFormat(_checked(_lark_grammar, grammar, "grammar"))
    forms = "json_schema with a schema, choice with a list of strings, or regex or grammar with a string"
    raise RequestError(f"response_format must have type text, json_object, {forms}", "response_format")


def strict_rule(schema: Mapping[str, Any], where: str) -> str:
    """llguidance's rule for a schema that has to be enforced in full. Any other is refused."""
    return _checked(_schema_rule, compact_json(schema, where), "schema", where)


def _json_format(schema: object) -> ResponseFormat:
    if not (schema is True or isinstance(schema, Mapping)):
        raise RequestError("the schema in response_format must be an object", "response_format")
    return ResponseFormat(f"start: {strict_rule({} if schema is True else schema, 'response_format')}", is_json=True)


def _checked(translate: Callable[[str], str], text: str, noun: str, where: str = "response_format") -> str:
    try:
        return translate(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the {noun} in {where} cannot be enforced: {error}", where) from None


@cache_by_text
def _schema_rule(text: str) -> str:
    _check_length(text, MAX_SCHEMA_LENGTH)
    schema = json.loads(text)
    if simplify(schema).too_large:
        raise ValueError("it has too many properties, alternatives or patterns")
    rule = json_rule(without_idle_keywords(schema))
    _compile(f"start: {rule}")
    return rule


@cache_by_text
def _choice_grammar(text: str) -> str:
    _check_length(text, _MAX_GRAMMAR_LENGTH)
    choices = json.loads(text)
    if not isinstance(choices, list) or not all(isinstance(choice, str) for choice in choices):
        raise ValueError("it must be a list of strings")
    if not 0 < len(choices) <= _MAX_CHOICES:
        raise ValueError(f"it must have from 1 to {_MAX_CHOICES:,} strings")
    return _compile(f"start: CHOICE\nCHOICE: {one_of(choices)}")


@cache_by_text
def _regex_grammar(regex: str) -> str:
    _check_length(regex, _MAX_REGEX_LENGTH)
    return _compile(f"start: /{regex_to_lark(without_surrogates(regex), 'd')}/" if regex else 'start: ""')


@cache_by_text
def _lark_grammar(grammar: str) -> str:
    _check_length(grammar, _MAX_GRAMMAR_LENGTH)
    grammar = without_surrogates(grammar).removeprefix("\ufeff")
    if is_gbnf(grammar):
        grammar = gbnf_to_lark(grammar)
    return _compile(grammar)


def _compile(grammar: str) -> str:
    if error := compile_error(embed(grammar)):
        raise ValueError(error)
    return grammar


def _check_length(text: str, limit: int) -> None:
    if len(text) > limit:
        raise ValueError(f"it is longer than {limit:,} characters")

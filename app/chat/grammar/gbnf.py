"""Translates GBNF, the grammar notation of llama.cpp and vLLM, to Lark.

llguidance has a converter too, but it mistranslates `.` and `\\u` escapes, and its terminals are greedy: after
`word ::= [a-z]+`, the rule `word "s"` can never end.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#[^\n]*)
      | (?P<head>[\w-]+)\s*::=
      | (?P<name>[\w-]+)
      | "(?P<text>(?:[^"\\]|\\.)*)"
      | \[(?P<set>(?:[^\]\\]|\\.)*)\]
      | (?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
      | (?P<mark>[()|.])""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}
_FIRST_RULE = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]+\s*::=")


class _Token(NamedTuple):
    kind: str  # a group of `_TOKEN`
    text: str


def is_gbnf(grammar: str) -> bool:
    return bool(_FIRST_RULE.match(grammar))


def gbnf_to_lark(grammar: str) -> str:
    """Translate a grammar, or raise ValueError if it is not well formed.

    A grammar without recursion becomes one terminal, which is a regular expression: exact, and quick to follow. In any
    other, the parser has to take one character at a time.
    """
    rules = _rules(grammar)
    if "root" not in rules:
        raise ValueError("it has no rule named root")
    uses = {name: {token.text for token in body if token.kind == "name"} for name, body in rules.items()}
    undefined = set().union(*uses.values()) - rules.keys()
    if undefined:
        raise ValueError(f"the rule {min(undefined)} is not defined")
    regular = "root" in _without_recursion(uses)
    names = {name: f"RULE{index}" if regular else f"rule{index}" for index, name in enumerate(rules)}
    lines = [f"{names[name]}: {' '.join(_translate(body, names, regular))}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(grammar: str) -> dict[str, list[_Token]]:
    rules: dict[str, list[_Token]] = {}
    body: list[_Token] = []
    position = 0
    while position < len(grammar):
        found = _TOKEN.match(grammar, position)
        if not (found and found.lastgroup):
            line = grammar.count("\n", 0, position) + 1
            raise ValueError(f"line {line} is not GBNF from {grammar[position : position + 20]!r} on")
        token = _Token(found.lastgroup, found[found.lastgroup])
        if token.kind == "head":
            body = rules[token.text] = []
        elif token.kind != "blank":
            body.append(token)
        position = found.end()
    return rules


def _without_recursion(uses: dict[str, set[str]]) -> set[str]:
    """The rules that lead to no cycle."""
    sorter = TopologicalSorter(uses)
    with suppress(CycleError):  # it still yields every rule that comes before a cycle
        sorter.prepare()
    found: set[str] = set()
    while ready := sorter.get_ready():
        found.update(ready)
        sorter.done(*ready)
    return found


def _translate(body: list[_Token], names: dict[str, str], regular: bool) -> Iterator[str]:
    empty = True  # the alternative so far
    for kind, text in body:
        if kind == "mark" and text in "|)" and empty:
            yield '""'
        empty = kind == "mark" and text in "|("
        match kind:
            case "name":
                yield names[text]
            case "text":
                yield _text(text, regular)
            case "set":
                yield _character_set(text)
            case "repeat":
                yield "".join(text.split())
            case _:
                yield "/(?s:.)/" if text == "." else text
    if empty:
        yield '""'


def _text(text: str, regular: bool) -> str:
    characters = [_escaped(character) for character in _CHARACTER.findall(text)]
    if not characters:
        return '""'
    return f"/{''.join(characters)}/" if regular else f"(/{'/ /'.join(characters)}/)"


def _character_set(text: str) -> str:
    negation = "^" if text.startswith("^") else ""
    characters = _CHARACTER.findall(text.removeprefix(negation))
    parts = []
    while characters:
        is_range = len(characters) > 2 and characters[1] == "-"
        ends = characters[0:3:2] if is_range else characters[:1]
        parts.append("-".join(map(_escaped, ends)))
        del characters[: 3 if is_range else 1]
    return "/(?s:.)/" if negation and not parts else f"/[{negation}{''.join(parts)}]/"


def _escaped(character: str) -> str:
    """One character of GBNF, perhaps an escape, as a regular expression."""
    if len(character) > 2:
        return rf"\x{{{character[2:]}}}"
    if len(character) == 2:
        character = _ESCAPES.get(character[1], character[1])
    return character if character.isalnum() else rf"\x{{{ord(character):x}}}"

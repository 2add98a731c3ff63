"""Reduces any JSON schema to one that a grammar can enforce, and that allows every value that the original does.

A simplified schema is itself JSON Schema. Each node is one of:

    {}                                                            any value
    {"anyOf": […]}                                                no value, if the list is empty
    {"$ref": "#/$defs/N"}
    {"enum": [scalars]}
    {"type": "object", "properties", "required", "additionalProperties"}
    {"type": "array", "prefixItems", "items", "minItems", "maxItems"?}
    {"type": a scalar type, and keywords that llguidance accepts}
"""

from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from llguidance import LLMatcher, LLParserLimits

from rwkv7.chat.grammar.lark import cache_by_text, json_rule
from rwkv7.chat.grammar.schema_keywords import (
    ENFORCED,
    RELAXED,
    TYPES,
    Schema,
    constraints,
    intersect,
    is_number,
    types_of,
)

ANY: Schema = {}
NOTHING: Schema = {"anyOf": []}
MAX_REQUIRED = 64  # keys that a grammar can keep track of in one object

# A schema's cost stands for the time to compile it. The unit is one node.
MAX_COST = 20_000
_KEYWORD_COST = 5  # of a string or a number, which llguidance turns into a regular expression
_PATTERN_COST = 40
_ENUM_VALUES_PER_UNIT = 4
_MERGED_ENTRIES_PER_UNIT = 10
_PROPERTY_PAIRS_PER_UNIT = 200  # llguidance takes quadratic time over an object's properties

_MAX_DEPTH = 100
_MAX_DEFINITIONS = 300
_LONGEST_PATTERN = 4096
_LARGEST_NUMBER = 2**53  # llguidance holds bounds as floats
_LARGEST_COUNT = 10**6
_SCALAR_LIMITS = LLParserLimits(initial_lexer_fuel=100_000)
_TYPE_NAMES = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean", type(None): "null"}


class Simplified(NamedTuple):
    schema: Schema
    exact: bool  # it allows no further values, given that the branches of each `oneOf` exclude each other
    too_large: bool  # parts of it were left open to stay within MAX_COST
    cost: int


class _Path(NamedTuple):
    """How the simplifier came to a node."""

    depth: int = 0
    references: tuple[str, ...] = ()  # that were replaced by their targets
    nested: bool = False  # in an object or an array, so that a recursive reference is no endless loop

    def deeper(self) -> "_Path":
        return self._replace(depth=self.depth + 1)

    def inside(self) -> "_Path":
        return _Path(self.depth + 1, self.references, nested=True)


def simplify(schema: object, types: tuple[str, ...] = TYPES) -> Simplified:
    """Simplify `schema`, for values of these types. Nothing in it is an error, and the work is bounded."""
    return _Simplifier(schema).run(types)


class _Simplifier:
    def __init__(self, root: object) -> None:
        self._root = root
        self._references: list[str] = []  # a definition's name is its index here
        self._patterns: set[str] = set()
        self._exact = True
        self._too_large = False
        self._cost = 0

    def run(self, types: tuple[str, ...]) -> Simplified:
        typed: Schema = {} if types == TYPES else {"type": list(types)}
        root = self._node(self._intersect(typed, self._root), _Path())
        definitions = {}
        for index, reference in enumerate(self._references):  # the list grows meanwhile
            definitions[str(index)] = self._possible(self._inline(reference, {}, _Path()))
        schema = root | {"$defs": definitions} if definitions else root
        return Simplified(schema, self._exact, self._too_large, self._cost)

    def _node(self, given: object, path: _Path) -> Schema:
        schema = constraints(given)
        if path.depth > _MAX_DEPTH or not self._afford(1):
            return self._relaxed()
        if "$ref" in schema:
            return self._reference(str(schema.pop("$ref")), schema, path)
        if "allOf" in schema:
            return self._all_of(self._list(schema.pop("allOf")), schema, path)
        for key in ("anyOf", "oneOf"):
            if key in schema:
                return self._any_of(schema.pop(key), schema, path)
        if not RELAXED.isdisjoint(schema):
            self._exact = False
        if "const" in schema or isinstance(schema.get("enum"), list):
            return self._enum(schema, path)
        if RELAXED.issuperset(schema):
            return ANY
        types = types_of(schema)
        if "number" in types:
            types.remove("integer")
        return _union([self._typed(kind, schema, path) for kind in types])

    def _reference(self, reference: str, siblings: Schema, path: _Path) -> Schema:
        if reference not in path.references and (siblings or not path.nested):
            return self._inline(reference, siblings, path)
        if siblings:
            self._exact = False
        if not path.nested:
            return self._node(siblings, path.deeper()) if siblings else self._relaxed()
        if reference not in self._references:
            if len(self._references) == _MAX_DEFINITIONS:
                return self._relaxed()
            self._references.append(reference)
        return {"$ref": f"#/$defs/{self._references.index(reference)}"}

    def _inline(self, reference: str, siblings: Schema, path: _Path) -> Schema:
        target = _resolve(self._root, reference)
        if target is None:
            self._exact = False
        path = path.deeper()._replace(references=(*path.references, reference))
        return self._node(self._intersect(siblings, target), path)

    def _all_of(self, parts: list[Any], siblings: Schema, path: _Path) -> Schema:
        for part in parts:
            if not self._afford(1):
                break
            siblings = self._intersect(siblings, part)
        return self._node(siblings, path.deeper())

    def _any_of(self, branches: object, siblings: Schema, path: _Path) -> Schema:
        if not isinstance(branches, list) or not self._afford(len(branches)):
            self._exact = False
            return self._node(siblings, path.deeper())
        nodes = []
        for branch in branches:
            nodes.append(self._node(self._intersect(siblings, branch), path.deeper()))
            if nodes[-1] == ANY:
                break
        return _union(nodes)

    def _enum(self, schema: Schema, path: _Path) -> Schema:
        values = [schema["const"]] if "const" in schema else schema["enum"]
        if len(schema.keys() - {"type"}) > 1:
            self._exact = False
        if not self._afford(len(values) // _ENUM_VALUES_PER_UNIT):
            return self._node({"type": schema.get("type")}, path.deeper())
        types = types_of(schema)
        values = [value for value in values if _type_name(value) in types]
        scalars = [value for value in values if not isinstance(value, dict | list)]
        nodes = [self._node(_schema_of(value), path.deeper()) for value in values if isinstance(value, dict | list)]
        return _union([{"enum": scalars}, *nodes] if scalars else nodes)

    def _typed(self, kind: str, schema: Schema, path: _Path) -> Schema:
        if kind == "object":
            return self._object(schema, path.inside())
        if kind == "array":
            return self._array(schema, path.inside())
        return self._scalar(kind, schema)

    def _object(self, schema: Schema, path: _Path) -> Schema:
        listed = self._mapping(schema.get("properties", {}))
        names = self._list(schema.get("required", []))
        count = max(len(listed), len(names))
        if not self._afford(count // 2 + count**2 // _PROPERTY_PAIRS_PER_UNIT):
            return {"type": "object", "properties": {}, "required": [], "additionalProperties": ANY}
        required = list(dict.fromkeys(name for name in names if isinstance(name, str)))

        # Which key fits which pattern is left open.
        patterns = list(self._mapping(schema.get("patternProperties", {})).values())
        others = schema.get("additionalProperties", True)
        if patterns:
            others = {"anyOf": [others, *patterns]} if self._afford(len(patterns) * _PATTERN_COST) else True
        properties = {name: self._node(value, path) for name, value in listed.items()}
        additional = self._node(others, path)
        for name in required:
            if name not in properties:
                properties[name] = self._node(others, path)
            properties[name] = self._possible(properties[name])
        if len(required) > MAX_REQUIRED:
            self._exact = False
        required = required[:MAX_REQUIRED]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": additional}

    def _array(self, schema: Schema, path: _Path) -> Schema:
        first, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # the spelling of drafts before 2020
            first, rest = rest, schema.get("additionalItems", True)
        first = self._list(first)
        if not self._afford(len(first)):
            first, rest = [], True
        prefix = [self._possible(self._node(item, path)) for item in first]
        items = self._node(rest, path)
        least, most = self._count(schema, "minItems") or 0, self._count(schema, "maxItems")
        if items == NOTHING and (most is None or most > len(prefix)):
            most = len(prefix)
        if most is not None and least > most:
            least, self._exact = 0, False
        node = {"type": "array", "prefixItems": prefix, "items": items, "minItems": least}
        return node if most is None else node | {"maxItems": most}

    def _scalar(self, kind: str, schema: Schema) -> Schema:
        """Keep each keyword that llguidance accepts beside the earlier ones."""
        node: Schema = {"type": kind}
        for key in ENFORCED.get("number" if kind == "integer" else kind, ()):
            if key not in schema:
                continue
            candidate = node | {key: schema[key]}
            cost = self._pattern_cost(schema[key]) if key == "pattern" else _KEYWORD_COST
            if _is_moderate(schema[key]) and self._afford(cost) and _compiles(json_rule(candidate)):
                node = candidate
            else:
                self._exact = False
        return node

    def _pattern_cost(self, pattern: object) -> int:
        if not isinstance(pattern, str) or pattern in self._patterns:
            return _KEYWORD_COST
        self._patterns.add(pattern)
        return _PATTERN_COST + len(pattern) // 2

    def _intersect(self, schema: Schema, given: object) -> Schema:
        other = constraints(given)
        shared = [side[key] for side in (schema, other) for key in schema.keys() & other.keys()]
        entries = sum(len(value) for value in shared if isinstance(value, list | dict))
        if not self._afford(entries // _MERGED_ENTRIES_PER_UNIT):
            return schema
        merged, exact = intersect(schema, other)
        self._exact &= exact
        return merged

    def _possible(self, node: Schema) -> Schema:
        """Relax a node that allows nothing, where the model has to write something."""
        return self._relaxed() if node == NOTHING else node

    def _relaxed(self) -> Schema:
        self._exact = False
        return ANY

    def _afford(self, cost: int) -> bool:
        if self._cost + cost > MAX_COST:
            self._exact, self._too_large = False, True
            return False
        self._cost += cost
        return True

    def _count(self, schema: Schema, key: str) -> int | None:
        if key not in schema:
            return None
        if is_number(schema[key]) and 0 <= schema[key] <= _LARGEST_COUNT:
            return int(schema[key])
        self._exact = False
        return None

    def _list(self, value: object) -> list[Any]:
        self._exact &= isinstance(value, list)
        return value if isinstance(value, list) else []

    def _mapping(self, value: object) -> Mapping[str, Any]:
        self._exact &= isinstance(value, Mapping)
        return value if isinstance(value, Mapping) else {}


def _union(nodes: list[Schema]) -> Schema:
    branches = [branch for node in nodes for branch in node.get("anyOf", [node])]
    if ANY in branches:
        return ANY
    return branches[0] if len(branches) == 1 else {"anyOf": branches}


def _resolve(root: Any, reference: str) -> object:
    """The target of a JSON pointer into the same schema, or None."""
    start, *steps = unquote(reference).split("/")
    if start != "#":
        return None
    try:
        for step in steps:
            root = root[int(step)] if isinstance(root, list) else root[step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return root


def _schema_of(value: dict[str, Any] | list[Any]) -> Schema:
    """The schema that allows only `value`."""
    if isinstance(value, list):
        prefix = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": prefix, "items": False, "minItems": len(value)}
    properties = {name: {"const": item} for name, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def _type_name(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPE_NAMES[type(value)]


def _is_moderate(value: Any) -> bool:
    if is_number(value):
        return bool(abs(value) <= _LARGEST_NUMBER)
    return isinstance(value, str) and len(value) <= _LONGEST_PATTERN


@cache_by_text
def _compiles(rule: str) -> bool:
    """Whether llguidance accepts the rule of a scalar, which is small and flat enough to need no `compile_check`."""
    return not LLMatcher.validate_grammar(f"start: {rule}", limits=_SCALAR_LIMITS)

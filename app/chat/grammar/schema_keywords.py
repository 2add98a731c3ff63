"""JSON Schema's keywords: which of them constrain a value, and how those of two schemas combine."""

from collections.abc import Mapping
from typing import Any

Schema = dict[str, Any]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
ITEMS = ("prefixItems", "items", "additionalItems")

# The keywords of each type that a grammar can enforce.
ENFORCED = {
    "object": ("properties", "required", "additionalProperties"),
    "array": (*ITEMS, "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "format", "pattern"),
    "number": (*BOUNDS, "multipleOf"),
}
# Those that our rules leave out.
_RELAXED = {
    "object": (
        *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
    "array": ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
}
RELAXED = {"not", "if", "then", "else", "$dynamicRef", "$recursiveRef", *_RELAXED["object"], *_RELAXED["array"]}

_TYPE_OF = {key: kind for table in (ENFORCED, _RELAXED) for kind, keys in table.items() for key in keys}
_CONSTRAINTS = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", *RELAXED, *_TYPE_OF}
_STANDARD_FORMATS = (
    *("date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6"),
    *("uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid", "regex"),
    *("json-pointer", "relative-json-pointer"),
)
_HOLDS_SCHEMAS = {*ITEMS, "additionalProperties", "allOf", "anyOf", "oneOf"}
_HOLDS_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_NO_BOUND = 1e308  # generators write the largest float for a number without bounds
_NEVER: Schema = {"not": {}}  # zod's spelling of `false`, which it has in the union of an optional value


def constraints(schema: object) -> Schema:
    """The keywords of `schema` that rule out some value. What is not a schema has none."""
    if schema is False or schema == _NEVER:
        return {"anyOf": []}
    if not isinstance(schema, Mapping):
        return {}
    kept = {key: schema[key] for key in _CONSTRAINTS if key in schema and not _is_idle(key, schema)}
    if schema.get("nullable") is True and "type" in kept:  # OpenAPI's spelling
        kept["type"] = [*types_of(kept), "null"]
    return kept


def without_idle_keywords(schema: Any) -> Any:
    """A copy without the keywords that constrain nothing, at any depth. llguidance refuses many of those."""
    if isinstance(schema, list):
        return [False if item == _NEVER else without_idle_keywords(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = {}
    for key, value in schema.items():
        if _is_idle(key, schema):
            continue
        if key in _HOLDS_NAMED_SCHEMAS and isinstance(value, Mapping):
            copy[key] = {name: without_idle_keywords(item) for name, item in value.items()}
        else:
            copy[key] = without_idle_keywords(value) if key in _HOLDS_SCHEMAS else value
    return copy


def types_of(schema: Mapping[str, Any]) -> list[str]:
    """The types that `schema` allows. An unknown type could mean any."""
    named = schema.get("type")
    names = named if isinstance(named, list) else [named]
    if len(names) > 2 * len(TYPES) or not all(name in TYPES for name in names):
        return list(TYPES)
    return [kind for kind in TYPES if kind in names or (kind == "integer" and "number" in names)]


def intersect(first: Schema, second: Schema) -> tuple[Schema, bool]:
    """A schema that allows every value that both allow, and whether it allows no other."""
    exact = True
    if first.keys() & ITEMS and second.keys() & ITEMS:  # each of these changes the meaning of the others
        second = {key: value for key, value in second.items() if key not in ITEMS}
        exact = False
    for one, other in ((first, second), (second, first)):
        if "additionalProperties" in one and "properties" in other:
            exact = False
    merged = second | first
    for key in first.keys() & second.keys():
        match key, first[key], second[key]:
            case "type", _, _:
                merged[key] = [kind for kind in types_of(first) if kind in types_of(second)]
            case "required" | "allOf", list(ours), list(theirs):
                merged[key] = ours + theirs
            case "properties", dict(ours), dict(theirs):
                shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
                merged[key] = ours | theirs | shared
            case "patternProperties", _, _:
                merged.pop("additionalProperties", None)  # the keys of the dropped patterns must stay allowed
                exact = False
            case _, ours, theirs:
                exact = exact and ours == theirs
    return merged, exact


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_idle(key: str, schema: Mapping[str, Any]) -> bool:
    """Whether this keyword allows every value that the rest of `schema` does."""
    if key in _TYPE_OF:
        types = types_of(schema)
        if ("integer" if _TYPE_OF[key] == "number" else _TYPE_OF[key]) not in types:
            return True
    value = schema[key]
    match key:
        case "format":
            return value not in _STANDARD_FORMATS
        case "uniqueItems":
            return not value or schema.get("maxItems") in (0, 1)
        case "propertyNames":
            return _allows_all(value, but_for={"type": "string"})
        case "unevaluatedProperties" | "unevaluatedItems":
            return _allows_all(value)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, Mapping) and all(item == [] or _allows_all(item) for item in value.values())
        case "minProperties" | "minItems" | "minLength":
            return bool(value == 0)
        case "contains" | "minContains" | "maxContains":
            return "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema)
        case "if" | "then" | "else":
            return "if" not in schema or all(_allows_all(schema.get(branch, True)) for branch in ("then", "else"))
        case "not":
            return value is False
        case "minimum" | "exclusiveMinimum":
            return value is False or (is_number(value) and value <= -_NO_BOUND)
        case "maximum" | "exclusiveMaximum":
            return value is False or (is_number(value) and value >= _NO_BOUND)
    return False


def _allows_all(schema: object, but_for: Schema | None = None) -> bool:
    if not isinstance(schema, Mapping):
        return schema is True
    return {key: schema[key] for key in schema.keys() & _CONSTRAINTS} in ({}, but_for)

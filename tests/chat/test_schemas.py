"""What the grammar of a tool's arguments allows, judged by the `jsonschema` package."""

import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from grammar_walks import allows, random_text
from jsonschema import Draft202012Validator
from pydantic import AnyUrl, BaseModel, Field, SecretStr, TypeAdapter, create_model

from rwkv7 import RequestError, SamplingParams
from rwkv7.chat.grammar.schema_simplifier import simplify
from rwkv7.chat.options import ReplyOptions
from rwkv7.chat.reply_plan import plan_reply, raw_sampling
from rwkv7.chat.template import TEMPLATES
from rwkv7.chat.tools import FENCED, parse_tools

START, END = '\n{"name":"f","arguments":', "}\n```"


def grammar_of(*functions):
    tools = parse_tools([{"function": function} for function in functions])
    return plan_reply(TEMPLATES["g1"], ReplyOptions(), tools, SamplingParams()).calls[FENCED].grammar


def calling(parameters, strict=False):
    return grammar_of({"name": "f", "parameters": parameters, "strict": strict})


def takes(grammar, arguments):
    return allows(grammar, START + (arguments if isinstance(arguments, str) else json.dumps(arguments)) + END)


def holding(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


def random_arguments(grammar, rng, count):
    texts = filter(None, (random_text(grammar, rng) for _ in range(count)))
    return [json.loads(text.removeprefix(START).removesuffix(END)) for text in texts]


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


class Colour(enum.Enum):
    RED = "red"
    TWO = 2


class Tree(BaseModel):
    size: int
    children: list["Tree"] = []


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    name: str
    kind: Literal["dog"]


# Each type with a value of it.
LEAVES = [
    (int, -7),
    (float, 0.25),
    (str, 'é"\n🦜'),
    (bool, True),
    (Any, {"b": [1], "a": None}),
    (bytes, b"ab"),
    (Path, Path("a/b")),
    (SecretStr, SecretStr("a")),
    (AnyUrl, AnyUrl("https://example.com/a?b=1")),
    (re.Pattern, re.compile("a+")),
    (uuid.UUID, uuid.UUID(int=5)),
    (decimal.Decimal, decimal.Decimal("-1.50")),
    (datetime.date, datetime.date(2024, 2, 29)),
    (datetime.datetime, datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)),
    (datetime.timedelta, datetime.timedelta(hours=5)),
    (ipaddress.IPv4Network, ipaddress.IPv4Network("10.0.0.0/8")),
    (Colour, Colour.TWO),
    (Literal["a", 1] | None, None),
    (Tree, Tree(size=1, children=[Tree(size=2)])),
    (Annotated[Cat | Dog, Field(discriminator="kind")], Dog(name="a", kind="dog")),
    (set[int], {1, 2}),
    (dict[Literal["a", "b"], int], {"b": 1}),
    (dict[Annotated[str, Field(pattern="^k")], bool], {"key": True}),
    (Annotated[dict[str, int], Field(min_length=1, max_length=2)], {"a": 1}),
    (Annotated[int, Field(gt=-20, le=100, multiple_of=5)], -15),
    (Annotated[int, Field(ge=-(2**63), lt=2**64)], 2**63),
    (Annotated[float, Field(gt=0, lt=1e300)], 12.5),
    (Annotated[float, Field(ge=-1.5, le=float("inf"))], -1.25),
    (Annotated[str, Field(min_length=2, max_length=4, pattern=r"\d")], "a1b"),
    (Annotated[str, Field(pattern=re.compile(r"^(?!a)(\w)\1\b"))], "bb"),
]


def random_type(rng, depth):
    if not depth or rng.random() < 0.4:
        return rng.choice(LEAVES)
    (kind, value), (other, other_value) = random_type(rng, depth - 1), random_type(rng, depth - 1)
    containers = [
        (list[kind], [value, value]),
        (Annotated[list[kind], Field(min_length=1, max_length=3)], [value]),
        (tuple[kind, other], (value, other_value)),
        (dict[str, kind], {"k": value}),
        (kind | None, value),
        random_model(rng, depth - 1),
    ]
    return rng.choice(containers)


def random_model(rng, depth):
    fields = {f"f{index}": random_type(rng, depth) for index in range(rng.randint(1, 3))}
    declared = {name: (kind, rng.choice([..., None])) for name, (kind, _) in fields.items()}
    model = create_model(f"Model{rng.getrandbits(32)}", **declared)
    return model, model.model_construct(**{name: value for name, (_, value) in fields.items()})


@pytest.mark.parametrize("seed", range(40))
def test_pydantic_schemas_are_taken_and_their_values_allowed(seed):
    rng = random.Random(seed)
    (leaf, leaf_value), (nested, nested_value) = LEAVES[seed % len(LEAVES)], random_model(rng, 2)
    model = create_model("Arguments", leaf=(leaf, ...), nested=(nested, ...))
    schema = model.model_json_schema()
    value = TypeAdapter(model).dump_python(model.model_construct(leaf=leaf_value, nested=nested_value), mode="json")
    Draft202012Validator(schema).validate(value)
    grammar = calling(schema)
    assert takes(grammar, json.dumps(shuffled(value, rng), ensure_ascii=False))

    simplified = simplify(schema)
    for written in random_arguments(grammar, rng, 3):
        Draft202012Validator(schema if simplified.exact else simplified.schema).validate(written)


INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
VALUES = [None, True, 0, 1, -3, 2.5, 10**20, "", "a", "ab", "ba", [], [1], [1, 1], [1, "a"], ["a", 1, 2], [[]], {}]
VALUES += [{"a": 1}, {"a": "a"}, {"b": 1, "a": 1}, {"b": "a"}, {"a": {}}, {"a": {"a": 1}}, {"x": 1}, {"x": {"x": 1}}]
KEYWORDS = {
    "type": ["object", "array", "string", "integer", "number", ["string", "null"]],
    "enum": [["a", 1, None], [{"a": 1, "b": 1}, [1, "a"], 1.0]],
    "const": ["a", {"a": 1}],
    "required": [["a"], ["b", "a"]],
    "minItems": [1, 2],
    "maxItems": [0, 2],
    "minLength": [1, 3],
    "maxLength": [1],
    "pattern": ["^a", "a$", "(?<=a)b"],
    "minimum": [0, 2.5, -1e30],
    "exclusiveMaximum": [1, 1e30],
    "multipleOf": [3],
    "uniqueItems": [True, False],
    "maxProperties": [1],
    "dependentRequired": [{"a": ["b"]}],
}
ONE_SCHEMA = ["items", "additionalProperties", "not", "contains", "propertyNames", "if", "then"]


def random_schema(rng, depth):
    if rng.random() < 0.1:
        return rng.random() < 0.5
    schema = {key: rng.choice(KEYWORDS[key]) for key in rng.sample(list(KEYWORDS), rng.randint(0, 2))}
    for _ in range(rng.randint(0, 2) if depth else 0):
        first, second = random_schema(rng, depth - 1), random_schema(rng, depth - 1)
        schema |= rng.choice(
            [
                {rng.choice(ONE_SCHEMA): first},
                {rng.choice(["anyOf", "allOf", "oneOf", "prefixItems"]): [first, second]},
                {"properties": {"a": first, "b": second}},
                {"properties": {"a": {"$ref": "#/properties/x"}}},
                {"patternProperties": {rng.choice(["^a", "b"]): first}, "additionalProperties": second},
            ]
        )
    return schema


@pytest.mark.parametrize("seed", range(10))
def test_no_mix_of_keywords_forbids_a_valid_value_and_strict_allows_no_other(seed):
    rng = random.Random(seed)
    for _ in range(40):
        schema = holding(random_schema(rng, 2))
        valid = [value for value in VALUES if Draft202012Validator(schema).is_valid({"x": value})]
        relaxed = calling(schema)
        assert [value for value in valid if not takes(relaxed, {"x": value})] == [], schema
        random_arguments(relaxed, rng, 1)
        try:
            strict = calling(schema, strict=True)
        except RequestError:
            continue
        assert [value for value in VALUES if takes(strict, {"x": value}) and value not in valid] == [], schema


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "iri", "maxLength": 2}, "ab", "abc"),
        ({"type": "string", "pattern": "^(?!a)", "minLength": 2}, "bb", "b"),
        ({"type": "string", "pattern": "^b", "maxLength": -1}, "bb", "a"),
        ({"type": "integer", "minimum": 3, "maximum": 1e200}, 10**30, 2),
        ({"type": "integer", "minimum": 3, "exclusiveMinimum": True}, 4, 2),
        ({"type": "array", "items": INTEGER, "uniqueItems": True, "maxItems": 10**12}, [1, 2], ["a"]),
        ({"type": "array", "items": [INTEGER, TEXT], "additionalItems": False}, [1, "a"], [1, "a", 2]),
        ({"type": "object", "propertyNames": {"maxLength": 1}, "additionalProperties": TEXT}, {"a": ""}, {"a": 1}),
        ({"type": "string", "not": {"const": "a"}}, "b", 1),
        ({"type": "string", "nullable": True}, None, 1),
        ({"type": "text", "enum": ["a"]}, "a", "b"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, "a"),
        ({"type": "array", "items": {"$ref": "#/$defs/Missing"}}, [{}], 1),
        ({"type": "array", "items": {"$ref": "https://example.com/a.json"}}, [{}], 1),
        ({"type": "object", "properties": {"a": "string"}, "required": True}, {"a": 1}, 1),
    ],
)
def test_the_rest_is_enforced_beside_a_keyword_that_is_relaxed(schema, good, bad):
    grammar = calling(holding(schema))
    assert takes(grammar, {"x": good}) and not takes(grammar, {"x": bad}) and not takes(grammar, {})


def nested(depth, wrap):
    schema = INTEGER
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def chain(length):
    links = {str(at): {"properties": {"x": {"$ref": f"#/$defs/{at + 1}"}}} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


WIDE = {"type": "object", "properties": {f"p{index}": TEXT for index in range(10_000)}}
TOO_LARGE = {
    "properties": WIDE,
    "references": chain(3000),
    "depth": nested(200, lambda schema: {"properties": {"x": schema}}),
    "patterns": {"properties": {f"p{index}": {"type": "string", "pattern": f"a{index}"} for index in range(500)}},
    "products": {"properties": dict(list(WIDE["properties"].items())[:1000]), "anyOf": [{"required": ["x"]}] * 500},
    "length": {"description": "a" * 2**20},
}
ODD = {
    "missing": None,
    "text": "none",
    "list": [{"name": "x"}],
    "not an object": TEXT,
    "endless": holding({"$ref": "#/properties/x"}),
    "only itself": {"$ref": "#"},
    "impossible": holding({"type": "integer", "minimum": 2, "maximum": 1}),
    "nothing": {"anyOf": []},
    "empty enum": holding({"enum": []}),
    "nonsense": holding({"type": [{}], "allOf": 1, "anyOf": 2, "items": 3, "format": [], "pattern": 4, "enum": 5}),
    "half a pair": {"properties": {"\ud800": {"const": "\udc00"}, "\x7f\0": {"pattern": "\ud800"}}},
    "infinite": holding({"type": "number", "maximum": float("inf"), "default": float("nan")}),
    "options": holding({"x-guidance": 1}),
    "many required": {"required": [f"p{index}" for index in range(70)]},
    "long tuple": holding({"type": "array", "prefixItems": [{}] * 9000}),
    "long enum": holding({"enum": [f"value {index}" for index in range(20_000)]}),
}


@pytest.mark.parametrize("name", [*ODD, *TOO_LARGE])
def test_a_tool_that_is_not_strict_is_never_refused(name):
    grammar = calling((ODD | TOO_LARGE)[name])
    assert all(isinstance(value, dict) for value in random_arguments(grammar, random.Random(0), 2))


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_schema_that_must_be_enforced_is_refused_for_its_size(name):
    with pytest.raises(RequestError, match=r"too many|longer than|too deeply|recursion limit"):
        calling(TOO_LARGE[name], strict=True)
    with pytest.raises(RequestError, match=r"too many|longer than|too deeply|recursion limit"):
        raw_sampling(SamplingParams(), {"type": "json_object", "schema": TOO_LARGE[name]}, None)


def test_hundreds_of_references_and_a_thousand_properties_can_be_enforced():
    assert takes(calling(chain(319), strict=True), {"x": {"x": {}}})
    wide = {"properties": dict(list(WIDE["properties"].items())[:1000])}
    assert allows(raw_sampling(SamplingParams(), {"type": "json_object", "schema": wide}, None).grammar, '{"p9":""}')


def test_thousands_of_tools_can_all_be_called():
    functions = [{"name": f"tool {at}", "parameters": holding({"const": at})} for at in range(3000)]
    grammar = grammar_of({"name": "f", "parameters": holding(INTEGER)}, *functions)
    assert takes(grammar, {"x": 1}) and not takes(grammar, {"x": "a"})
    assert allows(grammar, '\n{"name":"tool 2999","arguments":{"x":2999}' + END)


def test_the_later_of_two_tools_with_one_name_counts():
    grammar = grammar_of(*({"name": "f", "parameters": holding(schema)} for schema in (TEXT, INTEGER)))
    assert takes(grammar, {"x": 1}) and not takes(grammar, {"x": "a"})


@pytest.mark.parametrize("strict", [False, True])
def test_keys_come_in_any_order_once_each_with_those_required(strict):
    point = {"type": "object", "properties": dict.fromkeys("abc", INTEGER), "required": ["b"]}
    grammar = calling({**holding({"type": "array", "items": {"$ref": "#/$defs/P"}}), "$defs": {"P": point}}, strict)
    for keys in itertools.chain.from_iterable(itertools.product("abcz", repeat=count) for count in range(5)):
        members = ",".join(f'"{key}":1' for key in keys)
        expected = "b" in keys and all(keys.count(key) <= 1 for key in "abc")
        assert takes(grammar, f'{{"x":[{{{members}}}]}}') == expected, keys


def test_an_object_with_more_keys_than_can_be_tracked_keeps_those_required():
    grammar = calling({"properties": {f"p{index}": INTEGER for index in range(100)}, "required": ["p99"]})
    assert takes(grammar, {"p98": 1, "p99": 1, "p0": 1}) and not takes(grammar, {"p98": 1})


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "format": "path", "uniqueItems": True},
        {"type": "array", "items": {"uniqueItems": False}, "minContains": 2, "unevaluatedItems": True},
        {"type": "object", "propertyNames": {"type": "string"}, "dependentRequired": {}, "minProperties": 0},
        {"anyOf": [{"if": TEXT}, {"not": False}, {"type": "number", "maximum": 1.7976931348623157e308}]},
        {"properties": {"format": TEXT, "if": {"const": {"not": False}}}, "deprecated": True},
    ],
)
def test_strict_schemas_may_have_keywords_that_constrain_nothing(schema):
    rng, whole = random.Random(0), holding(schema)
    for written in random_arguments(calling(whole, strict=True), rng, 3):
        Draft202012Validator(whole).validate(written)
    grammar = raw_sampling(SamplingParams(), {"type": "json_object", "schema": whole}, None).grammar
    Draft202012Validator(whole).validate(json.loads(random_text(grammar, rng, longest=4000)))


@pytest.mark.parametrize("strict", [False, True])
def test_an_optional_value_as_zod_writes_it_keeps_its_type(strict):
    grammar = calling(holding({"anyOf": [{"anyOf": [{"not": {}}, TEXT]}, {"type": "null"}]}), strict)
    assert takes(grammar, {"x": "a"}) and takes(grammar, {"x": None}) and not takes(grammar, {"x": 1})


@pytest.mark.parametrize(
    "fields",
    [
        *({name: holding(INTEGER)} for name in ("schema", "json_schema", "value")),
        {"json_schema": {"name": "a", "schema": holding(INTEGER)}},
    ],
)
def test_a_schema_inside_json_object_is_enforced(fields):
    grammar = raw_sampling(SamplingParams(), {"type": "json_object", **fields}, None).grammar
    assert allows(grammar, '{"x":1}') and not allows(grammar, '{"x":"a"}')


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"uniqueItems": True}, "uniqueItems"),
        ({"propertyNames": {"maxLength": 1}}, "propertyNames"),
        ({"format": "iri"}, "iri"),
        ({"if": TEXT, "then": {"maxLength": 1}}, "if"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"$ref": "#/missing"}, "missing"),
    ],
)
def test_a_strict_tool_is_refused_for_what_cannot_be_enforced(schema, cause):
    with pytest.raises(RequestError, match=cause):
        calling(holding(schema), strict=True)

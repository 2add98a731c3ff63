"""Declaring an option as a field of a dataclass, and building such a group from the values that a user gave."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from rwkv7.options import values
from rwkv7.options.values import ValueType
from rwkv7.sampling_params import SAMPLING_FIELDS, SamplingParams
from rwkv7.weights.errors import LoadError

Group = TypeVar("Group")

_SAMPLING_TYPES = {
    "logit_bias": values.TOKEN_BIASES,
    "stop": values.repeated(values.text("TEXT")),
    "stop_token_ids": values.repeated(values.INTEGER),
    "ignore_eos": values.SWITCH,
}


class OptionSpec(NamedTuple):
    type: ValueType
    help: str
    default: str | bool | None = None  # as a user would type it
    flag: str | None = None  # without its dashes, if it is not the field's name
    has_variable: bool = True


def option(
    type: ValueType,
    help: str,
    default: str | bool | None = None,
    *,
    flag: str | None = None,
    has_variable: bool = True,
    secret: bool = False,
    none_in_code: bool = False,
) -> Any:
    """Declare a field as an option. With `none_in_code`, only users get `default`, and the field's own is None."""
    value = type.collect(()) if type.collect else None
    if default is not None and not none_in_code:
        value = type.parse(default)
    spec = OptionSpec(type, help, default, flag, has_variable)
    return dataclasses.field(default=value, repr=not secret, metadata={"option": spec})


def options_of(group: type) -> dict[str, OptionSpec]:
    """Return a group's options by field name, with those of the groups inside it."""
    if group is SamplingParams:
        return {name: _sampling_option(name) for name in SAMPLING_FIELDS}
    specs = {field.name: field.metadata["option"] for field in dataclasses.fields(group) if field.metadata}
    for _, inner in _inner_groups(group):
        specs |= options_of(inner)
    return specs


def build(group: type[Group], parsed: Mapping[str, Any]) -> Group:
    """Make a group from parsed values. An option that is None or missing keeps the field's default."""
    given: dict[str, Any] = {name: build(inner, parsed) for name, inner in _inner_groups(group)}
    for name, spec in options_of(group).items():
        value = parsed.get(name)
        if value not in (None, []) and name in group.__dataclass_fields__:  # type: ignore[attr-defined]
            given[name] = spec.type.collect(value) if spec.type.collect else value
    return group(**given)


def from_keywords(group: type[Group], keywords: Mapping[str, Any]) -> Group:
    """Make a group from those of Python's keyword arguments that are its options. A bad value raises `LoadError`."""
    parsed = {}
    for name, spec in options_of(group).items():
        value = keywords.get(name)
        if value is None and name in keywords:
            value = spec.default
        try:
            parsed[name] = None if value is None else (spec.type.parse_keyword or spec.type.parse)(value)
        except ValueError as error:
            raise LoadError(f"{name} {error}.") from None
    return build(group, parsed)


def describe_keywords(owner: type, *groups: type) -> str:
    """Return the docstring of a class that takes options as keywords, with the help of each at its end."""
    specs = {name: spec for group in groups for name, spec in options_of(group).items()}
    lines = [f"\n        {name}: {specs[name].help}" for name in inspect.signature(owner).parameters]
    return (owner.__doc__ or "").rstrip() + "".join(lines)


def _inner_groups(group: type) -> Iterator[tuple[str, type]]:
    for field in dataclasses.fields(group):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            yield field.name, field.type


def _sampling_option(name: str) -> OptionSpec:
    field = SAMPLING_FIELDS[name]
    number = values.INTEGER if field.kind is int else values.NUMBER
    return OptionSpec(number if field.kind else _SAMPLING_TYPES[name], field.description.replace("`", ""))

"""Turning a command's groups of options into flags and variables.

A parameter whose type is a group gets a flag for each of the group's options, and the command receives the group. To
take only some, list their fields in the annotation: `Annotated[EngineOptions, "model", "device"]`.
"""

import dataclasses
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from typer import BadParameter, Option

from rwkv7.chat.template import CHAT_SAMPLING
from rwkv7.cli.config import ConfigFlag
from rwkv7.options import values
from rwkv7.options.declare import OptionSpec, build, options_of
from rwkv7.options.engine import EngineOptions
from rwkv7.sampling_params import SAMPLING_FIELDS

MODEL = ("model", "tokenizer", "device", "dtype", "state_dtype", "quantize", "attention_window")
STORES = ("data_dir", "session_store", "state_store")

EncodingFlag = Annotated[
    str | None,
    Option("--encoding", metavar="NAME", help="The file's encoding, such as cp1252 or gb18030. By default Unicode."),
]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON, for programs.")]
# It has no variable: RWKV7_STATE lists a server's states, which requests only start from if they name one.
StateFlag = Annotated[str | None, Option("--state", metavar="[NAME=]FILE", help="Start from this tuned state.")]


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Return a function for Typer, which has a parameter for each flag and calls `command` with the groups."""
    groups: dict[str, type] = {}
    own, flags = [], []
    for name, parameter in inspect.signature(command).parameters.items():
        annotation = parameter.annotation
        group, *chosen = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
        if isinstance(group, type) and dataclasses.is_dataclass(group):
            groups[name] = group
            specs = options_of(group)
            flags += [_flag(field, specs[field]) for field in specs if field in chosen or not chosen]
        else:
            own.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    def call(**parsed: Any) -> None:
        arguments = {parameter.name: parsed.pop(parameter.name) for parameter in own}
        command(**arguments, **{name: build(group, parsed) for name, group in groups.items()})

    parameters = [*own, *flags, _parameter("config", ConfigFlag, None)]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    call.__doc__ = command.__doc__
    return call


def with_states(engine: EngineOptions, given: Sequence[str]) -> EngineOptions:
    """Add the states of `--state [NAME=]FILE`. One without a name is named after its file."""
    parse = _usage_errors(values.parse_named_state, "--state")
    states = [parse(value) if names_state(value) else (Path(value).stem or "state", value) for value in given]
    return dataclasses.replace(engine, states=tuple(states))


def names_state(value: str) -> bool:
    """Return whether a value of `--state` is NAME=FILE, and not a path such as lr=0.3/state.pth."""
    return "=" in value and not os.path.isfile(os.path.expanduser(value))


def _flag(field: str, spec: OptionSpec) -> inspect.Parameter:
    name = spec.flag or field.replace("_", "-")
    variable = f"RWKV7_{name.upper().replace('-', '_')}" if spec.has_variable else None
    if spec.type is values.SWITCH:
        switch = Option(f"--{name}/--no-{name}", envvar=variable, help=spec.help, show_default=bool(spec.default))
        return _parameter(field, Annotated[bool | None, switch], spec.default)
    about = spec.help + (" Repeatable." if spec.type.collect else "")
    if field in SAMPLING_FIELDS and spec.default is None:
        about += _sampling_defaults(field)
    parser = _usage_errors(spec.type.parse)
    flag = Option(f"--{name}", envvar=variable, metavar=spec.type.metavar, help=about, parser=parser)
    kind = list[object] if spec.type.collect else object
    return _parameter(field, Annotated[kind | None, flag], spec.default)


def _sampling_defaults(field: str) -> str:
    raw, chat = SAMPLING_FIELDS[field].default, getattr(CHAT_SAMPLING, field)
    if not isinstance(raw, int | float):
        return ""
    return f" By default {raw:g}." if raw == chat else f" By default {chat:g} in chat, otherwise {raw:g}."


def _parameter(name: str, annotation: object, default: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _usage_errors(parse: Callable[[str], Any], flag: str | None = None) -> Callable[[str], Any]:
    def parser(value: str) -> Any:
        try:
            return parse(value)
        except ValueError as error:
            raise BadParameter(f"it {error}", param_hint=flag) from None

    return parser

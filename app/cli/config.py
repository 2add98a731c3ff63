"""`--config FILE`: options from a TOML file, which flags and variables override.

A key is a flag's name. At the top of the file it counts for every command that has the flag, and in a table such as
`[serve]` for that command alone. Values are parsed as if they had been typed.
"""

import difflib
import io
import json
import tomllib
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Context, Option

_Command = Any  # Click's class, which Typer takes from another package in each of the versions that we support

# Flags that mean something else than the same name does at the top of the file, so only their own table sets them.
_OWN_MEANINGS = {"eval": {"max-tokens"}}


def _load_config(context: Context, path: Path | None) -> None:
    """Make the file's values the command's defaults."""
    if path is None:
        return
    table = _read_toml(path)
    _check_keys(table, context.find_root().command, str(path))
    flags, defaults = _flags(context.command), {}
    for key, value in _entries(table, context).items():
        if key in flags:
            try:
                defaults[flags[key].name] = typed = _as_typed(value, flags[key])
                flags[key].process_value(context, typed)  # now, so that the message names the file
            except BadParameter as error:
                raise BadParameter(f"{key} in {path}: {error.message}") from None
    context.default_map = defaults


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.expanduser().read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        return tomllib.loads(text, parse_float=str)
    except OSError as error:
        raise BadParameter(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadParameter(f"{path} is not UTF-8: convert it first") from None
    except (ValueError, RecursionError) as error:
        advice = "Write each option once, as in model = '1.5b', with text and paths in straight single quotes."
        raise BadParameter(f"{path} is not valid TOML: {error}. {advice}") from None


def _check_keys(table: dict[str, Any], command: _Command, place: str) -> None:
    """Refuse a key that neither `command` nor one of its subcommands takes, since it would have no effect."""
    subcommands, known, seen = _subcommands(command), _flag_names(command), set()
    for key, value in table.items():
        name = _flag_name(key)
        if key in subcommands and isinstance(value, dict):
            _check_keys(value, subcommands[key], f"[{key}] of {place}")
            continue
        if name not in known:
            is_table = isinstance(value, dict) and subcommands
            close = difflib.get_close_matches(name, subcommands if is_table else known, n=1)
            advice = f"Did you mean {close[0]}?" if close else "A key is a flag's name, and a table a command's."
            raise BadParameter(f"{key!r:.80} in {place} is not {'a command' if is_table else 'an option'}. {advice}")
        if name in seen:
            raise BadParameter(f"{place} sets {name} twice")
        seen.add(name)


def _entries(table: dict[str, Any], context: Context) -> dict[str, Any]:
    """Return the keys that count for the running command. Its own table wins over those around it."""
    names: list[str] = []
    inner: Any = context
    while inner.parent:
        names.insert(0, inner.info_name)
        inner = inner.parent
    command = inner.command
    entries: dict[str, Any] = {}
    for name in [*names, ""]:
        subcommands = _subcommands(command)
        tables = {key: value for key, value in table.items() if key in subcommands and isinstance(value, dict)}
        entries |= {_flag_name(key): value for key, value in table.items() if key not in tables}
        for key in _OWN_MEANINGS.get(name, ()):
            entries.pop(key, None)
        table, command = tables.get(name, {}), subcommands.get(name)
    return entries


def _as_typed(value: Any, flag: Any) -> Any:
    """Return a TOML value as the command line would hold it. A table stands for NAME=VALUE pairs."""
    if flag.is_flag:
        if not isinstance(value, bool):
            raise BadParameter("it must be true or false, without quotes")
        return value
    if isinstance(value, dict) and "=" in (flag.metavar or ""):
        return _as_typed([f"{name}={_as_text(item)}" for name, item in value.items()], flag)
    texts = [_as_text(item) for item in value] if isinstance(value, list) else [_as_text(value)]
    if flag.multiple:
        return texts
    if len(texts) != 1:
        raise BadParameter("this command takes one value")
    return texts[0]


def _as_text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise BadParameter("it must be a number, or text in quotes")
    return str(value)


def _flag_name(key: str) -> str:
    return key.lower().removeprefix("--").replace("_", "-")


def _subcommands(command: _Command) -> dict[str, _Command]:
    return getattr(command, "commands", {})


def _flags(command: _Command) -> dict[str, Any]:
    options = [param for param in command.params if param.param_type_name == "option" and not param.is_eager]
    return {_flag_name(option.opts[0]): option for option in options}


def _flag_names(command: _Command) -> set[str]:
    return set(_flags(command)).union(*map(_flag_names, _subcommands(command).values()))


ConfigFlag = Annotated[
    Path | None,
    Option(
        "--config",
        envvar="RWKV7_CONFIG",
        metavar="FILE",
        is_eager=True,
        callback=_load_config,
        help="Read options from a TOML file. Flags and RWKV7_ variables win over it.",
    ),
]

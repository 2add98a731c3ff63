"""Reading the rows of a data file: JSON Lines, a JSON array, CSV, TSV or plain text."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rwkv7.cli.datafiles.tables import is_header, plain_name, read_table
from rwkv7.cli.datafiles.text import Line, line_error, read_text, split_lines
from rwkv7.errors import RequestError

Json = dict[str, Any]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".arrow", ".docx", ".pdf", ".gz", ".zst", ".zip")
_JSON_START = re.compile(r"""[\[\s]*\{\s*["']""")  # also matches near misses, so that they are reported and not run
_CODE_FENCE = re.compile(r"```\w*")


class DataRow(NamedTuple):
    """One line of a file, one row of a table, or one item of a JSON array."""

    place: str  # such as "data.csv, line 3"
    fields: Json  # as the file has them
    from_table: bool = False  # so every value is text

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise RequestError(f"{self.place}: {error}") from None


def read_rows(path: Path, encoding: str | None, plain_field: str, known: Collection[str]) -> list[DataRow]:
    """Read a whole file. A line of plain text becomes `plain_field`, and `known` names show a table's header."""
    suffix = path.suffix.lower()
    if suffix in _BINARY_SUFFIXES:
        raise RequestError(f"{path} is not a text file. Save or unpack it as CSV or JSON Lines.")
    text = read_text(path, encoding)
    lines = split_lines(text)
    if not lines:
        return []
    if _CODE_FENCE.fullmatch(lines[0].text):
        raise line_error(path, lines[0].number, "a Markdown code fence. Remove it, and the one at the end.")
    if suffix in _JSON_SUFFIXES or _JSON_START.match(text):
        return _json_rows(path, text, lines, plain_field, known)
    if suffix in _TABLE_SUFFIXES or is_header(lines[0].text, known):
        table = read_table(path, text, known)
        return [DataRow(f"{path}, line {number}", cells, from_table=True) for number, cells in table]
    return [DataRow(f"{path}, line {line.number}", {plain_field: line.text}) for line in lines]


def _json_rows(path: Path, text: str, lines: list[Line], plain_field: str, known: Collection[str]) -> list[DataRow]:
    first = lines[0].text
    if first == "{" or (first.startswith("[") and not first.endswith("]")):  # one value on many lines
        values = {lines[0].number: _parse(path, Line(1, text))}
    else:
        values = {line.number: _parse(path, line) for line in lines}
    items = _items(values[lines[0].number], known) if len(values) == 1 else None
    if items is None:
        return [_row(f"{path}, line {number}", value) for number, value in values.items()]
    items = [{plain_field: item} if isinstance(item, str) else item for item in items]
    return [_row(f"{path}, item {number}", item) for number, item in enumerate(items, start=1)]


def _items(value: Any, known: Collection[str]) -> list[Any] | None:
    """Return the items of a file that is one array, or an object around one such as {"data": [...]}."""
    if isinstance(value, list):
        return value
    if isinstance(value, dict) and not any(plain_name(name) in known for name in value):
        arrays = [item for item in value.values() if isinstance(item, list)]
        return arrays[0] if len(arrays) == 1 else None
    return None


def _row(place: str, value: Any) -> DataRow:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return DataRow(place, {"messages": value})
    if not isinstance(value, dict):
        raise RequestError(f"{place}: not a JSON object, in braces.")
    return DataRow(place, value)


def _parse(path: Path, line: Line) -> Any:
    try:
        return json.loads(line.text, parse_constant=_constant)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise line_error(path, line.number + error.lineno - 1, f"not valid JSON ({cause}). {_advice(error)}") from None
    except ValueError as error:
        raise line_error(path, line.number, f"not valid JSON ({error}).") from None
    except RecursionError:
        raise line_error(path, line.number, "the JSON is nested too deeply.") from None


def _advice(error: json.JSONDecodeError) -> str:
    if error.doc.startswith(("//", "/*", "#"), error.pos):
        return "Remove the comment."
    if re.match(r",\s*([]}]|$)", error.doc[error.doc.rfind(",", 0, error.pos + 1) :]):
        return "Remove the comma after the last item."
    return "The file must be one array, or have one whole object on each line."


def _constant(name: str) -> None:
    """Read NaN as null, because pandas writes it for a missing value."""
    if name != "NaN":
        raise ValueError(f"it has no {name}")

"""CSV and TSV files as spreadsheets save them."""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rwkv7.cli.datafiles.text import line_error
from rwkv7.errors import RequestError

log = logging.getLogger(__name__)

_SEPARATORS = "\t,;"
# A table of one column does not show its separator, and a spreadsheet leaves the other two unquoted in its cells.
_NO_SEPARATOR = "\x1f"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?(?=\n)', re.IGNORECASE)  # which tells Excel the separator
_HEADER_ROWS = 20  # the header is looked for among this many
_WORDS = re.compile(r"\w+([,;]\w+)+")


class _TableRow(NamedTuple):
    line: int  # where it starts
    cells: list[str]  # without the empty ones at its end
    is_title: bool  # it has one filled cell, and empty ones after it


def plain_name(name: str) -> str:
    """Return a field's name as it is compared: `System Prompt` is `system_prompt`."""
    return "_".join(name.lower().replace("-", " ").split())


def is_header(line: str, known: Collection[str]) -> bool:
    """Return whether a line names columns. This finds tables whose suffix is .txt, as Excel's "Unicode text"."""
    line = line.replace('"', "")
    names = map(plain_name, re.split(f"[{_SEPARATORS}]", line))
    return ("\t" in line or bool(_WORDS.fullmatch(line))) and any(name in known for name in names)


def read_table(path: Path, text: str, known: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and its filled cells by column. `known` names show which row is the header."""
    csv.field_size_limit(2**31 - 1)
    separators = _SEPARATORS
    if declared := _SEPARATOR_LINE.match(text):
        separators, text = declared[1], text[declared.end() :]
    separator, header = _find_header(path, text, separators, known)
    names = _column_names(path, header)
    for row in _rows(path, text, separator):
        if row.line < header.line:
            _skip_title(path, row, header)
        elif len(row.cells) > len(names):
            problem = f"has {len(row.cells)} cells, but the header names {len(names)} columns."
            raise line_error(path, row.line, f"{problem} Name each column, and quote a cell that holds {separator!r}.")
        elif row.cells != header.cells:  # files that were joined repeat it
            yield row.line, {name: cell for name, cell in zip(names, row.cells, strict=False) if cell}


def _rows(path: Path, text: str, separator: str) -> Iterator[_TableRow]:
    """Yield the rows that are not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for raw in reader:
            cells = [cell.removeprefix("\ufeff").strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _TableRow(line, cells, is_title=len(cells) == 1 < len(raw))
            line = reader.line_num + 1
    except csv.Error:
        problem = 'a quotation mark is out of place. Put the whole cell in quotes, and write each " inside it twice.'
        raise line_error(path, line, problem) from None


def _find_header(path: Path, text: str, separators: str, known: Collection[str]) -> tuple[str, _TableRow]:
    candidates = []
    for separator in (_NO_SEPARATOR, *separators):
        with suppress(RequestError):  # under a wrong separator, quotes are out of place
            for row in islice(_rows(path, text, separator), _HEADER_ROWS):
                candidates.append((separator, row))

    def score(candidate: tuple[str, _TableRow]) -> tuple[int, bool]:
        _, row = candidate
        return sum(plain_name(cell) in known for cell in row.cells), not row.is_title

    best = max(candidates, key=score, default=None)
    if best is None or not score(best)[0]:
        first = text.strip().partition("\n")[0]
        raise RequestError(
            f"{path} has no header with a known column, such as prompt, question or text: it starts {first!r:.100}. "
            "Add a first row of names, or choose a column with --question-column or --text-column."
        )
    return best


def _column_names(path: Path, header: _TableRow) -> list[str]:
    names = [cell or f"column {number}" for number, cell in enumerate(header.cells, start=1)]
    seen = set()
    for name in names:
        if plain_name(name) in seen:
            raise line_error(path, header.line, f"two columns are named {name!r:.60}. Rename one.")
        seen.add(plain_name(name))
    return names


def _skip_title(path: Path, row: _TableRow, header: _TableRow) -> None:
    """Pass over a row above the header, unless it is as full as a row of data."""
    if sum(map(bool, row.cells)) >= max(sum(map(bool, header.cells)), 2):
        problem = f"stands above the header, which seems to be line {header.line}. Start the file with its header."
        raise line_error(path, row.line, problem)
    log.warning("%s, line %d is left out: it stands above the header.", path, row.line)

"""Text files as people save them: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and any line ends."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from rwkv7.engine.errors import RequestError

# Not `str.splitlines`, which also splits at form feeds and Unicode separators, and so inside JSON strings.
_LINE_END = re.compile(r"\r*\n|\r")


class Line(NamedTuple):
    path: Path
    number: int  # from 1, as an editor counts
    text: str

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.number}"

    def error(self, problem: object) -> RequestError:
        return RequestError(f"{self.place}: {problem}")

    def json_object(self) -> dict[str, Any]:
        if self.text == "[" or self.text.startswith("[{"):
            raise self.error("not JSON Lines but a JSON array. `jq -c '.[]'` gives each object a line of its own.")
        try:
            value = json.loads(self.text, parse_constant=_constant)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise self.error(f"not valid JSON ({cause}). Each line must hold one whole object.") from None
        except ValueError as error:
            raise self.error(f"not valid JSON ({error}).") from None
        except RecursionError:
            raise self.error("the JSON is nested too deeply.") from None
        if not isinstance(value, dict):
            raise self.error("not a JSON object. Each line must hold one, in braces.")
        return value


def read_text(path: Path) -> str:
    """The whole file, with every line end as a newline."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        raise _last_line(path, before).error("not UTF-8 or UTF-16. Save the file as UTF-8.") from None
    if "\0" in text:
        raise _last_line(path, text.partition("\0")[0]).error("not UTF-8 or UTF-16 text: it holds a NUL character.")
    return _LINE_END.sub("\n", text)


def read_lines(path: Path) -> list[Line]:
    """The lines that are not blank, without the white space around them."""
    # Files joined by `cat` keep each part's byte-order mark.
    texts = (text.removeprefix("\ufeff").strip() for text in read_text(path).split("\n"))
    return [Line(path, number, text) for number, text in enumerate(texts, start=1) if text]


def _last_line(path: Path, text: str) -> Line:
    texts = _LINE_END.split(text)
    return Line(path, len(texts), texts[-1])


def _constant(name: str) -> None:
    """Python writes a missing number as NaN, so that reads as null."""
    if name != "NaN":
        raise ValueError(f"it has no {name}")

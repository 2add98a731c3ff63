"""Reading a text file, whatever its line ends."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from rwkv7.errors import RequestError

# Not `str.splitlines`, which also splits at form feeds and Unicode separators, and so inside JSON strings.
_LINE_END = re.compile(r"\r*\n|\r")


class Line(NamedTuple):
    number: int  # from 1, as an editor counts
    text: str


def line_error(path: Path, number: int, problem: str) -> RequestError:
    return RequestError(f"{path}, line {number}: {problem}")


def read_text(path: Path, encoding: str | None = None) -> str:
    """Read a whole file, with every line end as a newline. Without `encoding` it is UTF-8, UTF-16 or UTF-32."""
    try:
        data = path.read_bytes()
        text = data.decode(encoding or json.detect_encoding(data))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise RequestError(f"--encoding {encoding} is not known. Use a name such as cp1252 or gb18030.") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding.replace("charmap", "latin-1"), "replace")
        problem = f"not {encoding or 'UTF-8'}. Save the file as UTF-8, or give its --encoding, such as cp1252."
        raise line_error(path, len(_LINE_END.split(before)), problem) from None
    text = _LINE_END.sub("\n", text.removeprefix("\ufeff"))
    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise line_error(path, number, "not UTF-8 text: it holds a NUL character. Remove that, or give --encoding.")
    return text


def split_lines(text: str) -> list[Line]:
    """Return the lines that are not blank, without the white space around them."""
    # Files joined by `cat` keep each part's byte-order mark.
    texts = (line.removeprefix("\ufeff").strip() for line in text.split("\n"))
    return [Line(number, line) for number, line in enumerate(texts, start=1) if line]

"""Reading the text files that come with a checkpoint."""

import json
from pathlib import Path
from typing import Any

from rwkv7.weights.errors import LoadError, brief, cannot_read


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise cannot_read(path, error) from error
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 text; check that it is the right file, and save it as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON ({brief(error)}); repair it, or use the original.") from error
    if not isinstance(content, dict):
        raise LoadError(f"{path} does not hold a JSON object; check that it is the right file.")
    return content

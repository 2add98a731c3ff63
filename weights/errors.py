"""The error raised when a model cannot be loaded, and helpers for its messages."""

from collections.abc import Collection
from pathlib import Path


class LoadError(Exception):
    """A model cannot be loaded. The message is one line with the cause and the remedy."""


def damaged(file: Path, cause: str) -> LoadError:
    target = file.resolve() if file.is_symlink() else "it"  # the hub's cache would restore a deleted link
    return LoadError(f"{file} is cut off or damaged ({cause}); delete {target} and download it again.")


def cannot_read(path: object, error: OSError) -> LoadError:
    return LoadError(f"Cannot read {path} ({brief(error)}); check the path and its permissions.")


def brief(error: BaseException) -> str:
    """What a library's error says, cut down to fit inside a one-line message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(" .") if lines else type(error).__name__


def some(names: Collection[str], limit: int = 3) -> str:
    """A few of the names, and how many more there are."""
    shown = ", ".join(repr(name) for name in sorted(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"

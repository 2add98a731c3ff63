"""Uploaded tuned states in the Python API."""

import builtins
import os
from pathlib import Path
from typing import Any

from rwkv7.errors import RequestError
from rwkv7.service.service import Service
from rwkv7.sessions.records import LOCAL
from rwkv7.weights.errors import brief


class States:
    """`LLM.states`. They are kept in the data folder, and described by the same dictionaries as over HTTP."""

    def __init__(self, service: Service, keep_alive: object) -> None:
        self._states = service.tuned_states
        self._keep_alive = keep_alive

    def put(self, name: str, file: str | os.PathLike[str] | bytes) -> dict[str, Any]:
        """Add or replace a state, from the path or the contents of a .pth or safetensors file."""
        return self._states.put(LOCAL, name, file if isinstance(file, bytes) else self._read(file)).describe()

    def get(self, name: str) -> bytes:
        """Return a state's file."""
        return self._states.file(LOCAL, name)

    def list(self) -> builtins.list[dict[str, Any]]:
        """Describe the states that `put` has added, in the order of their names."""
        return [record.describe() for record in self._states.records(LOCAL)]

    def delete(self, name: str) -> None:
        """Erase a state. Its sessions stay, and go on once it is back or a turn names another."""
        self._states.delete(LOCAL, name)

    def _read(self, path: object) -> bytes:
        if not isinstance(path, str | os.PathLike):
            raise RequestError(f"file must be a path or bytes, not {type(path).__name__}", "file")
        try:
            with Path(path).expanduser().open("rb") as stream:
                return stream.read(self._states.largest_file + 1)
        except OSError as error:
            raise RequestError(f"cannot read {path} ({brief(error)})", "file") from error

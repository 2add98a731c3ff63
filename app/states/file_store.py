"""State files, in a folder for each group. Processes may share them: a file never changes once it is there."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Protocol

from rwkv7.errors import EngineError
from rwkv7.states import file as state_file
from rwkv7.states.file import SUFFIX, StateFileError, StoredState
from rwkv7.states.local import LocalFiles
from rwkv7.states.state_ref import StateRef, TierUsage

log = logging.getLogger(__name__)


class Files(Protocol):
    """A place with folders that each hold one file. Whatever goes wrong is an OSError."""

    def check(self) -> None:
        """Raise if it cannot be written to: ConnectionError if it may only be down for now."""

    def open(self, folder: str) -> None: ...

    def names(self, folder: str) -> Collection[str]: ...

    def read(self, folder: str, name: str) -> bytes: ...

    def replace(self, folder: str, name: str, pieces: Sequence[bytes | memoryview]) -> None:
        """Make this the folder's only file, wholly or not at all. FileNotFoundError if the folder is not open."""

    def erase(self, folder: str) -> None:
        """Remove its files, and close it."""

    def room(self) -> TierUsage: ...

    def close(self) -> None: ...


class StateStore:
    """Reads and writes the states at a `location`: a path, or s3://BUCKET/PREFIX."""

    def __init__(self, location: str | os.PathLike[str], budget: int | None = None) -> None:
        self.url = location if isinstance(location, str) and is_url(location) else None
        self._files: Files = _bucket(self.url) if self.url else LocalFiles(Path(location), budget)

    def check(self) -> None:
        self._files.check()

    def open_group(self, group: str) -> None:
        """Let a group take files. A closed one takes none, so that no late write by any process can undo `erase`."""
        self._files.open(_folder(group))

    def read(self, state_ref: StateRef) -> StoredState | None:
        """Return a state, or None if its file is missing, damaged or out of reach."""
        folder, name = _folder(state_ref.group), _name(state_ref)
        try:
            state, _ = state_file.parse(self._files.read(folder, name))
        except (FileNotFoundError, ConnectionError):  # an outage is logged once, where it is noticed
            return None
        except (OSError, StateFileError) as error:
            log.warning("Ignoring the state file %s/%s, and reading its history again: %s", folder, name, error)
            return None
        return state if state and state.position == state_ref.position else None

    def present(self, state_refs: Iterable[StateRef]) -> list[StateRef]:
        """Return those that have a file within reach, at the cost of one listing a group."""
        state_refs = list(state_refs)
        try:
            names = {group: self._files.names(_folder(group)) for group in {s.group for s in state_refs}}
        except OSError:
            return []
        return [state_ref for state_ref in state_refs if state_ref.name + SUFFIX in names[state_ref.group]]

    def write(self, state_ref: StateRef, state: StoredState) -> None:
        """Replace the group's files with this one, wholly or not at all. FileNotFoundError if the group is not open."""
        self._files.replace(_folder(state_ref.group), _name(state_ref), state_file.pieces(state))

    def erase(self, group: str) -> None:
        self._files.erase(_folder(group))

    def room(self) -> TierUsage:
        return self._files.room()

    def close(self) -> None:
        self._files.close()


def is_url(location: str) -> bool:
    return "://" in location


def _bucket(url: str) -> Files:
    # The message does not repeat the URL, which may hold a secret.
    found = re.fullmatch(r"s3://([\w.-]+(?:/[\w.=-]+)*)/?", url, re.ASCII)
    if not found:
        raise EngineError(
            "--state-store must be a folder, or s3://BUCKET/PREFIX of letters, digits and ._=- only. The endpoint and "
            "the credentials go in AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    try:
        from rwkv7.states.s3 import BucketFiles
    except ModuleNotFoundError as error:
        raise missing_extra("--state-store s3://", error) from None
    return BucketFiles(found[1])


def missing_extra(feature: str, error: ModuleNotFoundError) -> EngineError:
    return EngineError(
        f"{feature} needs the package {error.name}. Install rwkv7 with its `replicas` extra: pip install '.[replicas]'"
    )


def _folder(group: str) -> str:
    return f"{_hex(group)[:2]}/{group}"


def _name(state_ref: StateRef) -> str:
    return _hex(state_ref.name) + SUFFIX


def _hex(name: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{2,128}", name):
        raise ValueError(f"{name!r:.40} cannot name a state")
    return name

"""Machine code on disk, shared between processes. A file appears whole or not at all, and begins with its checksum."""

import hashlib
import logging
import os
import stat
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from numba.misc.appdirs import user_cache_dir

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read(name: str) -> bytes | None:
    """Return the code, or None if it is missing or damaged."""
    for folder in _folders():
        with suppress(OSError):
            stored = (folder / name).read_bytes()
            checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if hashlib.sha256(code).digest() == checksum:
                return code
    return None


def write(name: str, code: bytes) -> None:
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as staging:
                Path(staging, name).write_bytes(hashlib.sha256(code).digest() + code)
                Path(staging, name).replace(folder / name)
            return
    _warn_once()


@cache
def _warn_once() -> None:
    message = "%s is read-only or open to other users, so every start compiles the kernels: set NUMBA_CACHE_DIR."
    log.warning(message, _preferred_folder())


def _preferred_folder() -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_dir("rwkv7", appauthor=False), "cpu-kernels")


@cache
def _folders() -> list[Path]:
    """Return the user's cache folder and, if that cannot take new files, one among the temporary files."""
    preferred = _preferred_folder()
    if sys.platform == "win32":
        return [preferred]
    folders = [preferred] if _claim(preferred) else []
    if folders and os.access(preferred, os.W_OK):
        return folders
    with suppress(OSError):  # there may be no place for temporary files
        temporary = Path(tempfile.gettempdir(), f"rwkv7-cpu-kernels-{os.getuid()}")
        if _claim(temporary):
            folders.append(temporary)
    return folders


def _claim(folder: Path) -> bool:
    """Create the folder if it is missing, and return whether strangers are unable to put code into it.

    Its owner may open it to a group, as Kubernetes does with a volume.
    """
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return False
    return status.st_uid in (0, os.getuid()) and not status.st_mode & stat.S_IWOTH

"""Machine code on disk, shared between processes. A file appears whole or not at all, and begins with its checksum."""

import hashlib
import logging
import os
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
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as staging:
                Path(staging, name).write_bytes(hashlib.sha256(code).digest() + code)
                Path(staging, name).replace(folder / name)
            return
    _warn_once()


@cache
def _warn_once() -> None:
    log.warning("Cannot write to %s, so every start compiles the kernels: set NUMBA_CACHE_DIR.", _folders()[0])


@cache
def _folders() -> list[Path]:
    """Return the user's cache folder and, if that is read-only, a private one among the temporary files."""
    preferred = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_dir("rwkv7", appauthor=False), "cpu-kernels")
    with suppress(OSError):
        preferred.mkdir(parents=True, exist_ok=True)
    if os.access(preferred, os.W_OK) or sys.platform == "win32":
        return [preferred]
    with suppress(OSError):
        temporary = Path(tempfile.gettempdir(), f"rwkv7-cpu-kernels-{os.getuid()}")
        temporary.mkdir(mode=0o700, exist_ok=True)
        status = temporary.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:  # or others could plant code in it
            return [preferred, temporary]
    return [preferred]

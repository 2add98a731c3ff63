"""Compiling kernels to C functions, and keeping their machine code on disk.

Numba's cache notices changes only in a function's own file, and two processes that add to one index can mix up its
entries. So each compiled function gets a folder of its own, named after everything that its code depends on.
"""

import hashlib
import logging
import os
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numba
from numba.misc.appdirs import user_cache_dir

from rwkv7.kernels.cpu.target import CPU_FEATURES, CPU_NAME

log = logging.getLogger(__name__)

# Kernels never allocate or raise, so they need no reference counts and no checks for division by zero.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

# For the functions that kernels call. Each is compiled once for each shape of tile and each constant that it is given.
inline = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


class Function(NamedTuple):
    source: Callable[..., Any]
    signature: Any  # Numba's

    @property
    def name(self) -> str:
        return self.source.__name__.strip("_")


_compiled: dict[Function, Any] = {}
_lock = threading.Lock()


def address(function: Function) -> int:
    """Return where the function's machine code is. Blocks while it is loaded or compiled."""
    with _lock:
        if function not in _compiled:
            _compiled[function] = _load_or_compile(function, _folder(function))
        return int(_compiled[function].address)


def _load_or_compile(function: Function, folder: Path | None) -> Any:
    if not (folder and any(folder.glob("*/*.nbc"))):
        log.info("Compiling kernel %d for this CPU: %s", len(_compiled) + 1, function.name)
    if folder:
        users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            return numba.cfunc(function.signature, cache=True, **_OPTIONS)(function.source)
        except (OSError, EOFError, pickle.UnpicklingError) as error:  # a full disk, or a file that a crash cut short
            log.warning("Cannot use the compiled kernel in %s: %s", folder, error)
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            numba.config.CACHE_DIR = users_folder
    return numba.cfunc(function.signature, **_OPTIONS)(function.source)


def _folder(function: Function) -> Path | None:
    root = _cache_root()
    key = hashlib.sha256(f"{_environment()} {function.source.__module__} {function.signature}".encode())
    return root / f"{function.name}-{key.hexdigest()[:20]}" if root else None


@cache
def _environment() -> str:
    package = Path(__file__).parent
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.glob("*.py"))))
    return f"{package} {sources.hexdigest()} {sys.version} {numba.__version__} {CPU_NAME} {CPU_FEATURES}"


@cache
def _cache_root() -> Path | None:
    """Return the user's cache folder or, where that is read-only, a private one among the temporary files."""
    preferred = Path(numba.config.CACHE_DIR or user_cache_dir("rwkv7", appauthor=False), "cpu-kernels")
    with suppress(OSError):
        return _writable(preferred)
    if sys.platform != "win32":
        with suppress(OSError):
            temporary = _writable(Path(tempfile.gettempdir(), f"rwkv7-cpu-kernels-{os.getuid()}"))
            status = temporary.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o077:  # or others could plant code in it
                return temporary
    log.warning("Cannot write to %s, so every start compiles the kernels: set NUMBA_CACHE_DIR.", preferred)
    return None


def _writable(folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return folder

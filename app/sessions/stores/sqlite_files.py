"""A SQLite database as files on a disk: creating them privately, and noticing when they have been replaced."""

import contextlib
import errno
import os
from pathlib import Path

from rwkv7.options.sessions import STATES_FOLDER
from rwkv7.private_files import make_private, make_private_folder

# The device and inode of the database and of its write-ahead log, or None for one that is missing.
Identity = tuple[tuple[int, int] | None, tuple[int, int] | None]


def create_private(path: Path) -> None:
    """Create the file if it is missing, and make it private with its companions.

    An existing file is never opened here, because closing it would drop this process's SQLite locks on it.
    """
    make_private_folder(path.parent)
    with contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    for suffix in ("", "-wal", "-shm"):  # new companions get the mode of the database
        make_private(f"{path}{suffix}")
    with contextlib.suppress(PermissionError):
        # A folder with other things in it may be a home or a project, whose mode is not ours to change.
        if all(name.startswith(path.name) or name == STATES_FOLDER for name in os.listdir(path.parent)):
            make_private(path.parent)


def identity(path: Path) -> Identity:
    """Which files have these names. SQLite goes on writing to files that have been removed, and reports success."""
    return inode(path), inode(f"{path}-wal")


def inode(path: Path | str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def check_writable(path: Path) -> None:
    """Raise OSError if the file could not be written or created. This creates nothing."""
    nearest = next(each for each in (path, *path.parents) if each.exists())
    if nearest != path and not nearest.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    if not os.access(nearest, os.W_OK):
        raise PermissionError(errno.EACCES, "it is not writable")

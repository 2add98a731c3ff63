"""Files and folders that only their owner can read, for anything that holds a conversation.

Windows has no such modes. There a file gets the access list of its folder.
"""

import contextlib
import os
import stat
from pathlib import Path


def private_opener(path: str | os.PathLike[str], flags: int) -> int:
    """An `opener` for the built-in `open`. It creates a private file, and makes an existing one private."""
    descriptor = os.open(path, flags, 0o600)
    if stat.S_ISREG(os.fstat(descriptor).st_mode):  # a terminal or /dev/null keeps its mode
        make_private(path)
    return descriptor


def make_private_folder(path: Path) -> None:
    """Create a private folder, and its parents. One that exists keeps its mode, since it may be /tmp or a home."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def make_private(path: str | os.PathLike[str]) -> None:
    """Take away the rights of group and others, if the path exists and its mode is ours to change."""
    with contextlib.suppress(OSError):  # another user's file, or a file system without modes
        mode = stat.S_IMODE(os.stat(path).st_mode)
        if mode & 0o077:
            os.chmod(path, mode & ~0o077)

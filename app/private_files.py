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
    make_descriptor_private(descriptor)
    return descriptor


def make_descriptor_private(descriptor: int) -> None:
    """Make an open file private. A terminal, a pipe or /dev/null keeps its mode."""
    if os.chmod in os.supports_fd and stat.S_ISREG(os.fstat(descriptor).st_mode):
        make_private(descriptor)


def make_private_folder(path: Path) -> None:
    """Create a private folder, and its missing parents. One that exists keeps its mode, since it may be a home."""
    if not path.parent.exists():
        make_private_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def make_private(path: str | os.PathLike[str] | int) -> None:
    """Take away the rights of group and others, if the path exists and its mode is ours to change."""
    with contextlib.suppress(OSError):  # another user's file, or a file system without modes
        mode = stat.S_IMODE(os.stat(path).st_mode)
        if mode & 0o077:
            os.chmod(path, mode & ~0o077)

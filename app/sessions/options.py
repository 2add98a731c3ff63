"""Where sessions are kept, and for how long."""

from dataclasses import dataclass
from pathlib import Path

import platformdirs


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    data_dir: Path | None = None  # None keeps sessions in memory, and writes nothing
    session_store: str | None = None  # a URL, in place of the data folder's log
    state_store: str | None = None  # a folder or URL, in place of the data folder's states
    max_sessions: int | None = None  # of one owner
    prefix_cache: bool = True  # resume requests that name no session
    ttl: float | None = None  # seconds after its last change at which a session is erased

    @property
    def log_file(self) -> Path | None:
        return self.data_dir and self.data_dir / "sessions.sqlite3"

    @property
    def state_folder(self) -> Path | None:
        return self.data_dir and self.data_dir / "states"


def data_folder(given: str | None) -> Path:
    """Absolute, because a program may change its working folder while it has sessions open."""
    return (Path(given).expanduser() if given else platformdirs.user_data_path("rwkv7", appauthor=False)).absolute()

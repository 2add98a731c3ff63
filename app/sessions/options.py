"""Where sessions are kept, and for how long."""

from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from rwkv7.states.store import is_url

STATES_FOLDER = "states"  # in the data folder


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    data_dir: Path | None = None  # None keeps sessions in memory, and writes nothing
    session_store: str | None = field(default=None, repr=False)  # a URL, perhaps with a password, in place of the log
    allow_lossy_store: bool = False  # use that store even if its settings can lose acknowledged turns
    state_store: str | None = None  # a folder or URL, in place of the data folder's states
    max_sessions: int | None = None  # of one owner
    prefix_cache: bool = True  # resume requests that name no session
    ttl: float | None = None  # seconds after its last change at which a session is erased

    @property
    def log_file(self) -> Path | None:
        return self.data_dir and self.data_dir / "sessions.sqlite3"

    @property
    def state_folder(self) -> str | None:
        if self.state_store:
            return self.state_store if is_url(self.state_store) else str(data_folder(self.state_store))
        return str(self.data_dir / STATES_FOLDER) if self.data_dir else None


def data_folder(given: str | None) -> Path:
    """Absolute, because a program may change its working folder while it has sessions open."""
    return (Path(given).expanduser() if given else platformdirs.user_data_path("rwkv7", appauthor=False)).absolute()

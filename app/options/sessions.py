"""Where sessions are kept, and for how long."""

# ruff: noqa: RUF009  (`option` returns a `dataclasses.field`)

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from rwkv7.options.declare import option
from rwkv7.options.values import COUNT, DURATION, SWITCH, ValueType, text

STATES_FOLDER = "states"  # in the data folder


def _parse_folder(given: str | os.PathLike[str]) -> Path:
    """Return an absolute path, because a program may change its working folder while it has sessions open."""
    return (Path(given).expanduser() if given else platformdirs.user_data_path("rwkv7", appauthor=False)).absolute()


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    """Without a data folder or a store, sessions stay in memory and nothing is written."""

    data_dir: Path | None = option(
        ValueType("FOLDER", _parse_folder),
        "Where sessions are kept. By default the platform's folder for user data.",
        "",
        none_in_code=True,
    )
    session_store: str | None = option(
        text("URL"),
        "Keep the turn logs in Valkey or Redis, as redis://HOST:PORT. By default in the data folder.",
        secret=True,
    )
    allow_lossy_store: bool = option(
        SWITCH, "Use a --session-store whose settings can lose acknowledged turns, or are hidden.", False
    )
    state_store: str | None = option(
        text("URL"), "Keep the state files in a shared folder, or in s3://BUCKET/PREFIX. By default in the data folder."
    )
    max_sessions: int | None = option(COUNT, "The most sessions of one owner.", "10000000", none_in_code=True)
    max_states: int | None = option(COUNT, "The most tuned states that one owner may upload.", "16", none_in_code=True)
    prefix_cache: bool = option(SWITCH, "Resume requests without a session from states that others left.", True)
    ttl: float | None = option(
        DURATION, "Erase any session that has not changed for this long, such as 30d.", flag="session-ttl"
    )

    @property
    def log_file(self) -> Path | None:
        return self.data_dir and self.data_dir / "sessions.sqlite3"

    @property
    def state_folder(self) -> str | None:
        if self.state_store:
            return self.state_store if "://" in self.state_store else str(_parse_folder(self.state_store))
        return str(self.data_dir / STATES_FOLDER) if self.data_dir else None

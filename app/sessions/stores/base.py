"""What the rest of the package needs of a place that keeps turn logs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from rwkv7.sessions.records import Key, Receipt, Session, SessionLog, Turn


class Commit(NamedTuple):
    """The next version of a session, with `turns` as its last ones."""

    session: Session
    turns: Sequence[Turn] = ()
    shortens: bool = False  # stored turns are dropped or replaced


CommitResult = bool | Exception  # whether it was written, or why that could not be tried or is not known


class Store(Protocol):
    """Each call is atomic, also between processes. It raises `StoreError` if it cannot be done.

    A call that may block says so to `offload`.

    A record that cannot be decoded makes `load`, `read` and `receipt` raise `DamagedRecord`. The lists give a
    `DamagedSession` in its place, which `delete` accepts.
    """

    @property
    def failure(self) -> str | None:
        """Why this machine's log cannot be written, if it cannot. It never blocks, and is about a second old."""

    def check(self) -> None:
        """Raise if it cannot be used, or written, or if it may lose what it has acknowledged."""

    def load(self, key: Key) -> Session | None: ...

    def read(self, key: Key, start: int = 0, stop: int | None = None) -> SessionLog | None:
        """A session with a slice of its turns."""

    def receipt(self, session: Session, idempotency_key: str) -> Receipt | None:
        """That of the turn which was committed with this key."""

    def has_at_least(self, owner: str, count: int) -> bool:
        """Whether the owner has that many sessions."""

    def page(self, owner: str, after: str, limit: int) -> list[Session]:
        """The owner's sessions whose ids follow `after`, in the order of their ids."""

    def recent(self, owner: str, after: Session | None, limit: int) -> list[Session]:
        """The owner's sessions, the most recently updated first."""

    def idle(self, since: float, limit: int) -> list[Session]:
        """Sessions of any owner that have not been updated since that time."""

    def commit(self, commits: Sequence[Commit]) -> Sequence[CommitResult]:
        """Write each session whose version is the next of its group, sharing a sync of the disk between them.

        Version 1 needs a free key.
        """

    def drop_receipt(self, session: Session) -> None:
        """Clear `session.receipt`, unless the session has changed. This is not a new version."""

    def delete(self, session: Session) -> bool:
        """Remove a session, unless it has changed."""

    def scrub(self) -> bool:
        """Leave no copy of what has been deleted, as far as the store can. False if that has to be finished later."""

    def close(self) -> None: ...

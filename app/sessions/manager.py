"""Everything that is done to sessions besides answering in them. All of it blocks, and none of it needs a model."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Self

from rwkv7.errors import RequestError
from rwkv7.options.sessions import SessionOptions
from rwkv7.sessions import export
from rwkv7.sessions.alternatives import select_branch
from rwkv7.sessions.errors import (
    DamagedRecord,
    SessionConflict,
    SessionExists,
    StoreError,
    TooManySessions,
    UnknownSession,
)
from rwkv7.sessions.records import Key, Session, SessionLog, SessionSetup, Turn, check_name, check_turn, title_of
from rwkv7.sessions.states import OfflineStates
from rwkv7.sessions.stores import open_store
from rwkv7.sessions.stores.base import Commit, CommitResult, Store
from rwkv7.sessions.stores.group_commit import CommitWriter
from rwkv7.states.names import prefix_group

logger = logging.getLogger(__name__)

PAGE, LARGEST_PAGE = 100, 1000


class SessionManager:
    """The sessions of one store, with their cached states."""

    def __init__(self, store: Store, states: OfflineStates, max_sessions: int | None = None) -> None:
        self.store = store
        self._states = states
        self._max_sessions = max_sessions
        self._writer = CommitWriter(store)
        self._claims: dict[Key, object] = {}

    @classmethod
    def without_model(cls, options: SessionOptions) -> Self:
        return cls(open_store(options), OfflineStates(options.state_folder), options.max_sessions)

    def close(self) -> None:
        self._writer.close()
        self.store.close()
        self._states.close()

    def check_room(self, owner: str, kind: str = "sessions", remedy: str = "delete some") -> None:
        """Raise if the owner may make no further session. Requests under way together may each take the last place."""
        if self._max_sessions and self.store.has_at_least(owner, self._max_sessions):
            raise TooManySessions(f"the limit of {self._max_sessions} {kind} (--max-sessions) is reached: {remedy}")

    def page(
        self, owner: str, after: Key | None = None, limit: int = PAGE, order: str = "id"
    ) -> tuple[list[Session], bool]:
        """Sessions, and whether there are more."""
        check_limit(limit)
        if order == "id":
            sessions = self.store.page(owner, after.id if after else "", limit + 1)
        elif order == "recent":
            sessions = self.store.recent(owner, self.entry(after) if after else None, limit + 1)
        else:
            raise RequestError("order must be id or recent", "order")
        return sessions[:limit], len(sessions) > limit

    def every(self, owner: str, after: Key | None = None) -> Iterator[Session]:
        """All of an owner's sessions. They come by id, since turns would change any other order between pages."""
        more = True
        while more:
            page, more = self.page(owner, after)
            yield from page
            after = page[-1].key if page else None

    def salvage(self, key: Key, start: int = 0, stop: int | None = None) -> SessionLog | None:
        """Like `Store.read`, but with stand-ins for damaged records. It is for listing and erasing."""
        try:
            return self.store.read(key, start, stop)
        except DamagedRecord as error:
            return error.log

    def find(self, key: Key) -> Session | None:
        """The session as a list shows it, damaged or not."""
        log = self.salvage(key, 0, 0)
        return log.session if log else None

    def entry(self, key: Key) -> Session:
        """Like `find`, for a session that has to exist."""
        session = self.find(key)
        if session is None:
            raise UnknownSession(key.id)
        return session

    def load(self, key: Key) -> Session:
        session = self.store.load(key)
        if session is None:
            raise UnknownSession(key.id)
        return session

    def read(self, key: Key, start: int = 0, stop: int | None = None) -> SessionLog:
        log = self.store.read(key, start, stop)
        if log is None:
            raise UnknownSession(key.id)
        return log

    def turns(self, session: Session, start: int, stop: int) -> Sequence[Turn]:
        """Turns of exactly this version."""
        log = self.store.read(session.key, start, stop)
        if not log or log.session.group != session.group:
            raise SessionConflict(session.key.id, deleted=True)
        if log.session.version != session.version:
            raise SessionConflict(session.key.id)
        return log.turns

    def create(self, key: Key, title: str = "", system: str = "", state: str = "") -> Session:
        """Make a chat session that has no turns yet."""
        log = _new_log(Session(key, SessionSetup("chat", system=system, state=state), name=check_name(title)), ())
        self.check_room(key.owner)
        self._create(log)
        return log.session

    def update(self, key: Key, title: str | None, system: str | None, state: str | None) -> Session:
        """Change a session's title, system text or starting state. None keeps one, and "" removes it."""
        with self._claimed(key) as session:
            if system and session.setup.kind == "raw":
                raise RequestError("a raw session has no system text", "system")
            setup = session.setup
            if system is not None:
                setup = dataclasses.replace(setup, system=system)
            if state is not None:
                setup = dataclasses.replace(setup, state=state)
            session = session.next(name=session.name if title is None else check_name(title), setup=setup)
            self.commit(session)
        return session

    def fork(self, key: Key, new: Key, turn: object = None) -> Session:
        """A new session with the first `turn` turns of another, or all."""
        source, turns = self.read(key)
        kept = turns if turn is None else turns[: check_turn(source.turns, turn)]
        self.check_room(new.owner)
        copies = [dataclasses.replace(each, receipt=None) for each in kept]
        log = _new_log(Session(new, source.setup, name=source.name), copies)
        self._create(log)
        self._states.copy(source, log.session)
        return log.session

    def rewind(self, key: Key, turn: object) -> Session:
        """Keep only the first `turn` turns."""
        with self._claimed(key) as session:
            kept = check_turn(session.turns, turn)
            if kept == session.turns:
                return session
            mark = self.turns(session, kept - 1, kept)[0].mark if kept else None
            session = session.next(turns=kept, mark=mark, title=session.title if kept else "")
            self.commit(session, shortens=True)
        self._states.copy(session, session)  # so that it is the one in the session's file again
        return session

    def select(self, key: Key, turn: object, alternative: object) -> Session:
        """After the first `turn` turns, go on with another of the alternatives. The present one is kept among them."""
        with self._claimed(key) as session:
            if not session.turns:
                raise RequestError("the session has no turns", "turn")
            kept = check_turn(session.turns - 1, turn)
            branch = select_branch(self.turns(session, kept, session.turns), alternative)
            title = session.title if kept else title_of(branch[0])
            session = session.next(turns=kept + len(branch), mark=branch[-1].mark, title=title)
            self.commit(session, branch, shortens=True)
        self._states.copy(session, session)
        return session

    def export(self, key: Key) -> bytes:
        log, state = self._states.take(self.read(key))
        self.erase_orphaned_states(log.session)
        return export.dump(log, state)

    def restore(self, key: Key, data: bytes, max_tokens: int | None = None) -> Session:
        """Import what `export` gave."""
        exported, state = export.parse(data)
        if self.store.load(key):
            raise SessionExists(key.id)
        self.check_room(key.owner)
        log = _new_log(Session(key, exported.setup, created=exported.created, name=exported.name), exported.turns)
        if max_tokens:
            self._states.check_length(log, max_tokens)
        self._states.open(log.session.group)
        try:
            log = self._states.adopt(log, state)
        except BaseException:
            self.erase_orphaned_states(log.session)
            raise
        self._create(log)
        return log.session

    def delete(self, key: Key) -> bool:
        """Erase a session. Returns whether its text has left the disk, as `scrub` does."""
        while not self.erase(self.entry(key)):
            pass  # a turn has just been committed
        return self.scrub(key.owner)

    def erase(self, session: Session) -> bool:
        """Remove a session with its states, unless it has changed."""
        self.erase_states(session)  # first, since after a crash nothing would lead to them
        deleted = self.store.delete(session)
        if deleted:
            self.erase_states(session)
        return deleted

    def erase_states(self, session: Session) -> None:
        if session.group:  # a damaged session may have lost it
            self._states.erase(session.group)

    def scrub(self, owner: str) -> bool:
        """Remove the copies that may be left of what the owner has erased.

        False means that the log's files still hold some, which are overwritten in the background as soon as possible.
        """
        # The owner may have sent the same conversation without a session, and those states have no other name.
        self._states.erase(prefix_group(owner))
        scrubbed = self.store.scrub()
        if not scrubbed:
            logger.warning(
                "Deleted text is still in the log's files, most likely because another program is reading them. "
                "When that ends, a running rwkv7 overwrites it, or else the next to use the data folder."
            )
        return scrubbed

    def expire(self, before: float) -> int:
        """Erase up to a page of the sessions that were last changed before that time, and return how many."""
        idle = self.store.idle(before, LARGEST_PAGE)
        count = sum(self.erase(session) for session in idle if session.key not in self._claims)
        if count:
            self.store.scrub()
        return count

    def claim(self, key: Key, claimant: object) -> None:
        """Refuse a second turn before it generates anything. One in another process is refused by its commit."""
        if self._claims.setdefault(key, claimant) is not claimant:
            raise SessionConflict(key.id)

    def is_busy(self, key: Key) -> bool:
        """Whether a request to this process is writing the session."""
        return key in self._claims

    @contextlib.contextmanager
    def _claimed(self, key: Key) -> Iterator[Session]:
        claimant = object()
        self.claim(key, claimant)
        try:
            yield self.load(key)
        finally:
            self.release(key, claimant)

    def release(self, key: Key, claimant: object) -> None:
        """Give up a claim, if `claimant` holds it."""
        # No lock: the garbage collector calls this for an abandoned stream, at any point of any thread.
        if self._claims.get(key) is claimant:
            del self._claims[key]

    def commit(self, session: Session, turns: Sequence[Turn] = (), *, shortens: bool = False) -> None:
        """Write the next version of a session, and wait until it is on the disk."""
        self.submit(Commit(session, turns, shortens)).result()

    def submit(self, commit: Commit, after: Callable[[bool], None] = lambda written: None) -> Future[None]:
        """Queue a commit. Its future is done once it is on the disk, or holds `SessionConflict` or a `StoreError`.

        Just before that, `after` is told on the writer's thread whether it was written.
        """
        self._states.open(commit.session.group)
        future: Future[None] = Future()

        def finish(result: CommitResult) -> None:
            try:
                after(result is True)
                if result is not True:
                    raise self._refusal(commit.session, result)
            except Exception as error:  # noqa: BLE001  (raised again by whoever waits for it)
                future.set_exception(error)
            else:
                future.set_result(None)

        self._writer.submit(commit, finish)
        return future

    def _refusal(self, session: Session, result: CommitResult) -> Exception:
        erased = self.erase_orphaned_states(session)
        if isinstance(result, Exception):
            return result
        return SessionConflict(session.key.id, deleted=erased and session.version > 1)  # a first turn lost a race

    def erase_orphaned_states(self, session: Session) -> bool:
        """Erase the states that were made for a session, if it does not exist. Returns whether that was so."""
        with contextlib.suppress(StoreError):
            current = self.store.load(session.key)
            if not current or current.group != session.group:
                self._states.erase(session.group, wait=False)  # other sessions' commits may be queued behind this
                return True
        return False

    def _create(self, log: SessionLog) -> None:
        try:
            self.commit(*log)
        except SessionConflict:
            raise SessionExists(log.session.key.id) from None


def check_limit(limit: object) -> None:
    if isinstance(limit, bool) or not isinstance(limit, int) or not 1 <= limit <= LARGEST_PAGE:
        raise RequestError(f"limit must be a whole number from 1 to {LARGEST_PAGE}", "limit")


def _new_log(session: Session, turns: Sequence[Turn]) -> SessionLog:
    if not turns:
        return SessionLog(session.next(), turns)
    return SessionLog(session.next(turns=len(turns), mark=turns[-1].mark, title=title_of(turns[0])), turns)

"""Stored responses, each of which may continue any earlier one.

A chain of responses is a session that no list shows, and a response is a turn of it with a note. The first to continue
a chain's last response extends the chain, at a cost that does not depend on its length. Any other starts a new chain
with a copy of the turns before it, less their notes. A response's id names its chain, and is sent before it is stored.
So one that finds its place taken by another process starts a chain that is named by a hash of that id.

These are stored formats: the owner of a chain, its two kinds of name, the form of an id, and the `id` in a note.
"""

import contextlib
import re
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from rwkv7.chat.reply import Reply
from rwkv7.errors import RequestError
from rwkv7.service.prompt import Draft, first_setup
from rwkv7.service.request import Context
from rwkv7.service.turn import Desk, Writer
from rwkv7.sessions.errors import DamagedRecord, SessionConflict
from rwkv7.sessions.manager import SessionManager
from rwkv7.sessions.records import DamagedSession, DamagedTurn, Json, Key, Log, Session, Turn
from rwkv7.states.names import digest

# The chain; a random part, as a turn's number is used again after a delete or a disconnect; and that number.
_ID = re.compile(r"resp_([0-9a-f]{24})[0-9a-f]{8}([0-9a-f]{1,8})")


class UnknownResponse(RequestError):
    def __init__(self, response_id: str, param: str = "id") -> None:
        super().__init__(f"there is no stored response {response_id!r:.100}", param)


class _Claim:
    """The right to extend a chain. It lapses with the request that holds it, however that ends."""


@dataclass(frozen=True)
class Place:
    """Where a response that is yet to be made belongs."""

    id: str
    chain: Key
    source: Session | None  # the chain that it continues
    turns: int  # how many of those come before it
    previous: Json  # the note of the last of them
    claim: _Claim
    note: Callable[[Reply], Json] | None = None  # what to store with it; without one, nothing is stored


class Responses:
    """Its methods use the store, and so block, except for `place` without a previous response."""

    def __init__(self, desk: Desk) -> None:
        self._sessions = desk.sessions
        self._lock = threading.Lock()
        self._claims: WeakValueDictionary[tuple[str, str], _Claim] = WeakValueDictionary()

    def place(self, owner: str, previous_id: str | None, *, stored: bool) -> Place:
        claim, chain = _Claim(), chain_key(owner, secrets.token_hex(12))
        if previous_id is None:
            return Place(_new_id(chain, 0), chain, None, 0, {}, claim)
        with self._lock:  # before the chain is read, so that it does not grow in between
            first = stored and self._claims.setdefault((owner, previous_id), claim) is claim
        number, (source, turns) = _find(self._sessions, owner, previous_id, "previous_response_id")
        if first and source.turns == number + 1:
            chain = source.key
        return Place(_new_id(chain, number + 1), chain, source, number + 1, turns[0].note or {}, claim)

    def note(self, owner: str, response_id: str) -> Json:
        return read_note(self._sessions, owner, response_id)

    def delete(self, owner: str, response_id: str) -> bool:
        return delete_response(self._sessions, owner, response_id)


class ResponseWriter(Writer):
    """It needs no claim on the session, since its place has settled who extends the chain."""

    def __init__(self, desk: Desk, place: Place, draft: Draft, context: Context) -> None:
        self._place = place
        self._owner = context.owner
        source = place.source or Session(place.chain, first_setup(draft, context))
        super().__init__(desk, source, draft, replace(context, session_turn=place.turns))

    @property
    def can_share_commit(self) -> bool:
        return False  # it may have to copy a chain

    def claim(self) -> None:
        pass

    def begin_commit(self, reply: Reply) -> Callable[[], None]:
        return super().begin_commit(reply) if self._place.note else lambda: None

    def _begin_storing(self, turn: Turn, reply: Reply) -> Callable[[], Session]:
        return lambda: self._store(turn, reply)

    def _store(self, turn: Turn, reply: Reply) -> Session:
        place = self._place
        assert place.note
        turn = replace(turn, note={**place.note(reply), "id": place.id})
        if not place.source or place.chain != place.source.key:
            return self._start(place.chain, turn)
        try:
            return self._extend(place.source, [turn])
        except SessionConflict:
            return self._start(_spare_chain(self._owner, place.id), turn)

    def _start(self, chain: Key, turn: Turn) -> Session:
        # No sooner, since a first response is prepared in the server's event loop, which must not wait for a store.
        self._desk.sessions.check_room(chain.owner, "chains of stored responses", "delete some, or set store to false")
        if not self._place.source:
            return self._extend(self._session, [turn])
        earlier = [replace(each, note=None) for each in self._turns(0)]
        return self._extend(Session(chain, self._setup), [*earlier, turn])

    def _extend(self, session: Session, turns: Sequence[Turn]) -> Session:
        session = session.next(setup=self._setup, turns=self._place.turns + 1, mark=turns[-1].mark)
        self._desk.sessions.commit(session, turns)
        return session

    def _turns(self, start: int) -> Sequence[Turn]:
        """The chain may have grown meanwhile, which leaves these as they were."""
        place = self._place
        if not place.turns:
            return ()
        return _find(self._desk.sessions, self._owner, place.previous["id"], "previous_response_id", start)[1].turns


def read_note(manager: SessionManager, owner: str, response_id: str) -> Json:
    return _find(manager, owner, response_id)[1].turns[0].note or {}


def delete_response(manager: SessionManager, owner: str, response_id: str) -> bool:
    """Erase a response, and return what `scrub` does. Its text stays while a later one has it as history."""
    while True:
        number, (session, _) = locate(manager, owner, response_id)
        with contextlib.suppress(SessionConflict):  # the chain has just changed
            _drop(manager, session, number)
            break
    return manager.scrub(owner)


def _drop(manager: SessionManager, session: Session, number: int) -> None:
    log = manager.salvage(session.key)
    if not log or (log.session.group, log.session.version) != (session.group, session.version):
        raise SessionConflict(session.key.id)
    turns = [replace(turn, note=None) if at == number else turn for at, turn in enumerate(log.turns)]
    while turns and turns[-1].note is None:
        turns.pop()
    if not turns:
        if not manager.erase(session):
            raise SessionConflict(session.key.id)
        return
    shorter = len(turns) < session.turns
    if shorter:
        manager.erase_states(session)  # first too, so that the response is still there to delete if this fails
    manager.commit(session.next(turns=len(turns), mark=turns[-1].mark), turns[number:], shortens=True)
    if shorter:
        manager.erase_states(session)


def chain_owner(owner: str) -> str:
    return f"responses of {owner}"  # an owner's own name has no spaces


def chain_key(owner: str, name: str) -> Key:
    return Key(chain_owner(owner), name)


def _spare_chain(owner: str, response_id: str) -> Key:
    return chain_key(owner, digest(response_id)[:24])


def _new_id(chain: Key, number: int) -> str:
    return id_at(chain, number, secrets.token_hex(4))


def id_at(chain: Key, number: int, random_part: str = "0" * 8) -> str:
    return f"resp_{chain.id}{random_part}{number:x}"


def parse_id(response_id: str) -> tuple[str, int] | None:
    """The name of the chain and the number of the turn."""
    found = _ID.fullmatch(response_id)
    return (found[1], int(found[2], 16)) if found else None


def locate(
    manager: SessionManager, owner: str, response_id: str, param: str = "id", start: int | None = None
) -> tuple[int, Log]:
    """The number of a response's turn, and its chain with that turn, or with those from `start` to it.

    A damaged record has lost its id, so it is taken for the response if no whole one has that id.
    """
    position = parse_id(response_id)
    if not position:
        raise UnknownResponse(response_id, param)
    name, number = position
    first, damaged = number if start is None else start, None
    for chain in (chain_key(owner, name), _spare_chain(owner, response_id)):
        log = manager.salvage(chain, first, number + 1)
        if not log:
            continue
        turn = log.turns[-1] if first + len(log.turns) > number else Turn()
        if turn.note and turn.note.get("id") == response_id:
            return number, log
        if isinstance(log.session, DamagedSession) or (isinstance(turn, DamagedTurn) and turn.note is not None):
            damaged = log
    if not damaged:
        raise UnknownResponse(response_id, param)
    return number, damaged


def _find(
    manager: SessionManager, owner: str, response_id: str, param: str = "id", start: int | None = None
) -> tuple[int, Log]:
    """Like `locate`, for a response that has to be readable."""
    number, log = locate(manager, owner, response_id, param, start)
    if log.is_damaged:
        raise DamagedRecord(log, f"Response {response_id!r}")
    return number, log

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
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

from rwkv7 import thread_offload
from rwkv7.chat.reply import Reply
from rwkv7.errors import RequestError
from rwkv7.sessions.errors import DamagedRecord, SessionConflict
from rwkv7.sessions.manager import SessionManager
from rwkv7.sessions.records import DamagedSession, DamagedTurn, Json, Key, Session, SessionLog, Turn
from rwkv7.states.names import digest

# The chain; a random part, as a turn's number is used again after a delete or a disconnect; and that number.
_ID = re.compile(r"resp_([0-9a-f]{24})[0-9a-f]{8}([0-9a-f]{1,8})")


class UnknownResponse(RequestError):
    code = "response_not_found"

    def __init__(self, response_id: str, param: str = "id") -> None:
        super().__init__(f"there is no stored response {response_id!r:.100}", param)


class _Claim:
    """The right to extend a chain. It lapses with the request that holds it, however that ends."""


@dataclass(frozen=True)
class NewResponse:
    """Where a response that is yet to be made belongs."""

    id: str
    owner: str
    chain: Key
    claim: _Claim
    number: int = 0  # of its turn
    previous: Session | None = None  # the chain that it continues
    previous_note: Json = field(default_factory=dict)  # of the response that it follows
    note: Callable[[Reply], Json] | None = None  # makes what to store with it; without one, nothing is stored


class Responses:
    """Settles which of the requests that continue one response may extend its chain."""

    def __init__(self, manager: SessionManager) -> None:
        self._manager = manager
        self._lock = threading.Lock()
        self._claims: WeakValueDictionary[tuple[str, str], _Claim] = WeakValueDictionary()

    def new(self, owner: str, previous_id: str | None, *, stored: bool) -> NewResponse:
        claim, chain = _Claim(), chain_key(owner, secrets.token_hex(12))
        if previous_id is None:
            return NewResponse(_new_id(chain, 0), owner, chain, claim)
        thread_offload.leave_event_loop()
        with self._lock:  # before the chain is read, so that it does not grow in between
            is_first = stored and self._claims.setdefault((owner, previous_id), claim) is claim
        number, (previous, turns) = _find(self._manager, owner, previous_id, "previous_response_id")
        if is_first and previous.turns == number + 1:
            chain = previous.key
        return NewResponse(_new_id(chain, number + 1), owner, chain, claim, number + 1, previous, turns[0].note or {})


def history_of(manager: SessionManager, response: NewResponse, start: int = 0) -> Sequence[Turn]:
    """Return the turns before a response, from `start` on. Their chain may have grown meanwhile."""
    if not response.number:
        return ()
    return _find(manager, response.owner, response.previous_note["id"], "previous_response_id", start)[1].turns


def store_response(manager: SessionManager, response: NewResponse, session: Session, turn: Turn) -> Session:
    """Commit a response's turn, and return its chain. `session` is what it continues, with the new setup."""
    key = response.chain
    if response.previous and key == response.previous.key:
        with contextlib.suppress(SessionConflict):
            return _extend(manager, session, response.number, [turn])
        key = _spare_chain(response.owner, response.id)
    # No sooner, since a first response is prepared in the server's event loop, which must not wait for a store.
    manager.check_room(key.owner, "chains of stored responses", "delete some, or set store to false")
    earlier = [replace(each, note=None) for each in history_of(manager, response)]
    chain = Session(key, session.setup) if response.previous else session
    return _extend(manager, chain, response.number, [*earlier, turn])


def _extend(manager: SessionManager, chain: Session, number: int, turns: Sequence[Turn]) -> Session:
    chain = chain.next(turns=number + 1, mark=turns[-1].mark)
    manager.commit(chain, turns)
    return chain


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
) -> tuple[int, SessionLog]:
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
) -> tuple[int, SessionLog]:
    """Like `locate`, for a response that has to be readable."""
    number, log = locate(manager, owner, response_id, param, start)
    if log.is_damaged:
        raise DamagedRecord(log, f"Response {response_id!r}")
    return number, log

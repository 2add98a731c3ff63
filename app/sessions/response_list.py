"""Listing an owner's stored responses, and erasing them all. Both block, and neither needs a model."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from rwkv7.errors import RequestError
from rwkv7.sessions.manager import PAGE, SessionManager, check_limit
from rwkv7.sessions.records import DamagedSession, DamagedTurn, Json, Key, Session, Turn, title_of
from rwkv7.sessions.responses import chain_key, chain_owner, id_at, parse_id


class ListedResponse(NamedTuple):
    summary: Json
    cursor: str  # the `after` that continues from here: its id, unless it is the first response of a spare chain


def list_responses(manager: SessionManager, owner: str, after: str | None = None) -> Iterator[ListedResponse]:
    """Chain by chain, and the oldest first within each. The response `after` need not exist any more."""
    chain = None
    if after:
        position = parse_id(after)
        if not position:
            raise RequestError("after must be the last_id of a page of responses", "after")
        name, number = position
        chain = chain_key(owner, name)
        yield from _in_chain(manager, chain, number + 1)
    for session in manager.every(chain_owner(owner), chain):
        yield from _in_chain(manager, session.key)


def page_responses(
    manager: SessionManager, owner: str, after: str | None, limit: int
) -> tuple[list[ListedResponse], bool]:
    """Responses, and whether there are more."""
    check_limit(limit)
    found = list(islice(list_responses(manager, owner, after), limit + 1))
    return found[:limit], len(found) > limit


def delete_all_responses(manager: SessionManager, owner: str) -> tuple[int, bool]:
    """Returns how many there were, and whether their text has left the disk, as `SessionManager.scrub` does."""
    count = 0
    for chain in manager.every(chain_owner(owner)):
        count += sum(1 for _ in _in_chain(manager, chain.key))
        session: Session | None = chain
        while session and not manager.erase(session):  # it has just been continued
            session = manager.find(chain.key)
    return count, manager.scrub(owner)


def _in_chain(manager: SessionManager, chain: Key, start: int = 0) -> Iterator[ListedResponse]:
    while log := manager.salvage(chain, start, start + PAGE):
        if isinstance(log.session, DamagedSession):  # one entry stands for the whole chain
            if start == 0:
                yield _listed(log.session, 0, DamagedTurn())
            return
        for number, turn in enumerate(log.turns, start):
            if turn.note is not None:
                yield _listed(log.session, number, turn)
        start += PAGE
        if start >= log.session.turns:
            return


def _listed(chain: Session, number: int, turn: Turn) -> ListedResponse:
    note, stand_in = turn.note or {}, id_at(chain.key, number)
    response_id, response = note.get("id", stand_in), note.get("response", {})
    summary = {
        "id": response_id,
        "object": "response",
        "created_at": response.get("created_at", int(chain.updated)),
        "model": response.get("model"),
        "previous_response_id": response.get("previous_response_id"),
        "title": title_of(turn),
    }
    if isinstance(turn, DamagedTurn):
        summary["damaged"] = True
    return ListedResponse(summary, response_id if parse_id(response_id) == (chain.key.id, number) else stand_in)

"""The log as JSON, the way that stores and exports hold it. Fields at their defaults are left out.

These are stored formats: a field's name and meaning never change, and a new one needs a default.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rwkv7.sessions.alternatives import is_well_formed
from rwkv7.sessions.errors import DamagedRecord
from rwkv7.sessions.records import (
    Bookmark,
    DamagedSession,
    DamagedTurn,
    Json,
    Key,
    Receipt,
    Session,
    SessionLog,
    SessionSetup,
    Turn,
)

# What a damaged turn becomes when the turns around it are written again. Neither decodes, so it stays damaged.
_DAMAGED, _DAMAGED_WITHOUT_NOTE = '"damaged"', "null"
_DECODING_ERRORS = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)
_JSON_TYPES: dict[str, Any] = {
    **dict.fromkeys(("title", "text", "system", "state", "reading", "name", "request", "cut_off"), str),
    **dict.fromkeys(("turns", "position", "place"), int),
    **dict.fromkeys(("created", "updated"), int | float),
    **dict.fromkeys(("messages", "token_ids", "tools", "unread", "alternatives"), list),
    **dict.fromkeys(("note", "reply"), dict),
}


class SessionRow(NamedTuple):
    """A session as a store holds it: what its index says, and the record."""

    owner: str
    id: str
    group: str
    version: object
    updated: float
    record: str | None


def encode(record: object) -> str:
    if isinstance(record, DamagedTurn):
        return _DAMAGED_WITHOUT_NOTE if record.note is None else _DAMAGED
    # Escaped to ASCII, so that half a surrogate pair is stored like any other text.
    return json.dumps(record, separators=(",", ":"), default=_fields)


def decode_session(row: SessionRow) -> Session:
    """The session, or a `DamagedSession` if its record cannot be decoded or contradicts the index."""
    key = Key(row.owner, row.id)
    try:
        fields = _parse(row.record)
        session = Session(Key(*fields.pop("key")), SessionSetup(**_checked(fields.pop("setup"))), **fields)
        session.describe()  # which a list has to be able to do
        if (session.key, session.group, str(session.version)) == (key, row.group, str(row.version)):
            return session
    except _DECODING_ERRORS:
        pass
    group = row.group if re.fullmatch("[0-9a-f]{32}", row.group) else ""
    return DamagedSession(key, SessionSetup("chat"), group, created=row.updated, updated=row.updated)


def decode_turn(record: str | None) -> Turn:
    """The turn, or a `DamagedTurn` if its record is missing or cannot be decoded."""
    try:
        return _turn(_parse(record))
    except _DECODING_ERRORS:
        return DamagedTurn(note=None if record == _DAMAGED_WITHOUT_NOTE else {})


def decode_log(row: SessionRow, turns: Mapping[int, str | None], start: int, stop: int) -> SessionLog:
    """A session with its turns from `start` to `stop`, given their records by number. Raises `DamagedRecord`."""
    session = decode_session(row)
    numbers = range(start, min(stop, session.turns))
    log = SessionLog(session, [decode_turn(turns.get(number)) for number in numbers])
    if log.is_damaged:
        raise DamagedRecord(log)
    return log


def decode_receipt(session: Session, record: str) -> Receipt | None:
    """The receipt in the record of a turn. Raises `DamagedRecord`, as None would let the turn happen twice."""
    turn = decode_turn(record)
    if isinstance(turn, DamagedTurn):
        raise DamagedRecord(SessionLog(session, [turn]))
    return turn.receipt


def _fields(record: Any) -> Json:
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != field.default and value != []}


def _parse(record: str | None) -> Json:
    if not (record and record.isascii()):
        raise ValueError("a record is ASCII")
    return _with_parts(json.loads(record))


def _turn(fields: Json) -> Turn:
    if "alternatives" in fields:
        fields["alternatives"] = [[_turn(_with_parts(each)) for each in branch] for branch in fields["alternatives"]]
    turn = Turn(**fields)
    has_messages = all(isinstance(message["role"], str) and "content" in message for message in turn.messages)
    if not (has_messages and is_well_formed(turn)):
        raise ValueError("not a turn")
    return turn


def _with_parts(fields: Json) -> Json:
    _checked(fields)
    parts = {"mark": Bookmark, "receipt": Receipt}
    return fields | {name: kind(**_checked(fields[name])) for name, kind in parts.items() if name in fields}


def _checked(fields: Json) -> Json:
    for name, value in fields.items():
        if not isinstance(value, _JSON_TYPES.get(name, object)):
            raise TypeError(name)
    return fields

"""The log as JSON, the way that stores and exports hold it. Fields at their defaults are left out.

These are stored formats: a field's name and meaning never change, and a new one needs a default.
"""

import dataclasses
import json
from typing import Any

from rwkv7.sessions.log import Json, Key, Mark, Receipt, Session, Setup, Turn


def encode(record: object) -> str:
    # Escaped to ASCII, so that half a surrogate pair is stored like any other text.
    return json.dumps(record, separators=(",", ":"), default=_fields)


def decode_session(text: str) -> Session:
    fields = _with_parts(json.loads(text))
    return Session(Key(*fields.pop("key")), Setup(**fields.pop("setup")), **fields)


def decode_turn(text: str) -> Turn:
    return Turn(**_with_parts(json.loads(text)))


def _fields(record: Any) -> Json:
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != field.default and value != []}


def _with_parts(fields: Json) -> Json:
    parts = {"mark": Mark, "receipt": Receipt}
    return fields | {name: kind(**fields[name]) for name, kind in parts.items() if name in fields}

"""A session as one safetensors file: its log as JSON, and its state if one is at hand."""

import codecs
import dataclasses
import json
import re
from collections.abc import Sequence
from typing import NoReturn

from pydantic import TypeAdapter, ValidationError

from rwkv7.chat.messages import parse_messages
from rwkv7.chat.tools import parse_tools
from rwkv7.errors import RequestError
from rwkv7.sessions.alternatives import check_size, is_well_formed, map_alternatives
from rwkv7.sessions.encoding import encode
from rwkv7.sessions.records import Bookmark, SessionLog, SessionSetup, Turn, check_name
from rwkv7.states import file as state_file
from rwkv7.states.file import StateFileError, StoredState

FORMAT = 1

_NAME = re.compile(r"[0-9a-f]{32}")
_YEAR_9999 = 253_370_764_800


@dataclasses.dataclass(frozen=True)
class SessionExport:
    """The log in a file. It says nothing of the session's id or owner."""

    format: int
    created: float
    setup: SessionSetup
    turns: Sequence[Turn] = ()
    name: str = ""


def dump(log: SessionLog, state: StoredState | None) -> bytes:
    turns = [dataclasses.replace(turn, receipt=None, note=None) for turn in log.turns]
    exported = SessionExport(FORMAT, log.session.created, log.session.setup, turns, log.session.name)
    return state_file.dump(state, encode(exported).encode())


def parse(data: bytes) -> tuple[SessionExport, StoredState | None]:
    """Check all that can be checked without a model."""
    try:
        state, text = state_file.parse(data)
    except StateFileError as error:
        if data.startswith((b"{", codecs.BOM_UTF16_LE)):
            _refuse(
                "is text and not an export: perhaps a transcript, an error, or bytes that PowerShell's > re-encoded"
            )
        _refuse(str(error))
    if text is None:
        _refuse("holds a state but no log, so it is not an exported session")
    exported = _parse_log(text)
    if state:
        mark = exported.turns[-1].mark if exported.turns else None
        if not (mark and 0 < mark.position == state.position):
            _refuse("has a state that is not that of its last turn")
        if not state.is_finite():
            _refuse("has a state with values that are not finite")
    return exported, state


def _parse_log(text: bytes) -> SessionExport:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        _refuse("has a log that is not JSON")
    found = fields.get("format") if isinstance(fields, dict) else None
    if isinstance(found, int) and found > FORMAT:
        _refuse(f"has a log of format {found}, which needs a newer rwkv7")
    try:
        exported = TypeAdapter(SessionExport).validate_python(fields)
        if exported.format != FORMAT or not 0 <= exported.created < _YEAR_9999:
            raise RequestError("its format or its date is out of range")
        parse_tools(list(exported.setup.tools))
        if exported.setup.kind == "raw" and (exported.setup.system or exported.setup.tools):
            raise RequestError("a raw session has system text or tools")
        turns = [_checked_with_alternatives(turn, exported.setup) for turn in exported.turns]
        return dataclasses.replace(exported, turns=turns, name=check_name(exported.name))
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        _refuse(f"has an invalid log: {'.'.join(map(str, problem['loc'])):.100}: {problem['msg']}")
    except RequestError as error:
        _refuse(f"has an invalid log: {error}")


def _checked_with_alternatives(turn: Turn, setup: SessionSetup) -> Turn:
    check_size(turn.alternatives)
    # Only the selected turns get their marks worked out again, and a mark from a file is not to be trusted.
    return map_alternatives(_checked(turn, setup), lambda other: _checked(other, setup).with_outdated_mark())


def _checked(turn: Turn, setup: SessionSetup) -> Turn:
    if not is_well_formed(turn):
        raise RequestError("a turn's alternatives are out of range")
    if (turn.text or turn.token_ids) if setup.kind == "chat" else turn.messages:
        raise RequestError(f"a turn does not belong in a {setup.kind} session")
    if turn.mark and not _is_plausible(turn.mark):
        raise RequestError("a turn's mark is out of range")
    messages = [message.to_json() for message in parse_messages(turn.messages)] if turn.messages else ()
    return dataclasses.replace(turn, messages=messages, receipt=None, note=None)


def _is_plausible(mark: Bookmark) -> bool:
    # The name becomes that of a file, unless the state has read nothing.
    return mark.position == 0 or (bool(_NAME.fullmatch(mark.name)) and 0 < mark.position < 2**31)


def _refuse(reason: str) -> NoReturn:
    raise RequestError(f"The file {reason}.") from None

"""`rwkv7 sessions`. None of these loads a model."""

import json
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option, Typer

from rwkv7.cli.flags import STORES, JsonFlag, with_flags
from rwkv7.cli.terminal import notice, print_table, printable
from rwkv7.cli.transcript import count, transcript
from rwkv7.errors import RequestError
from rwkv7.options.sessions import SessionOptions
from rwkv7.private_files import make_descriptor_private, private_opener
from rwkv7.server.keys import OWNER_NAME
from rwkv7.sessions.records import LOCAL, DamagedSession, Session, make_key

if TYPE_CHECKING:
    from rwkv7.sessions.manager import SessionManager

sessions = Typer(
    help="List, show, export, import and delete saved sessions and stored responses.", no_args_is_help=True
)

_STREAM = Path("-")
_DAMAGED = "(damaged: it can only be deleted)"


def _parse_owner(name: str) -> str:
    if not OWNER_NAME.fullmatch(name):
        raise BadParameter("it must be 1 to 128 letters, digits and ._:@-")
    return name


_OwnerFlag = Annotated[
    str,
    Option(
        "--owner",
        metavar="NAME",
        parser=_parse_owner,
        help="Whose sessions: a name from the server's --api-keys file, or the key-… that its log shows for a key.",
    ),
]
_IdArgument = Annotated[str, Argument(metavar="ID", help="The session's id.")]
_Stores = Annotated[SessionOptions, *STORES]


@sessions.command("list")
@with_flags
def list_(as_json: JsonFlag = False, *, owner: _OwnerFlag = LOCAL, stores: _Stores) -> None:
    """List the sessions, the latest first."""
    with _open(stores) as manager:
        found = sorted(manager.every(owner), key=lambda session: session.updated, reverse=True)
    if as_json:
        print(json.dumps([session.describe() for session in found], indent=2))
    elif not found and owner != LOCAL:
        notice(f"{owner} has no sessions.")
    elif not found:
        notice("There are no sessions. `rwkv7 chat --session NAME` starts one.")
    else:
        print_table([("ID", "KIND", "TURNS", "TOKENS", "UPDATED", "TITLE"), *map(_row, found)])


@sessions.command("show")
@with_flags
def show(session_id: _IdArgument, as_json: JsonFlag = False, *, owner: _OwnerFlag = LOCAL, stores: _Stores) -> None:
    """Print a session's transcript."""
    with _open(stores) as manager:
        described = manager.read(make_key(owner, session_id, "the id")).describe()
    _keep_output_private()
    if as_json:
        print(json.dumps(described, indent=2))
    else:
        print(transcript(described["messages"]) if described["kind"] == "chat" else printable(described["text"]))


@sessions.command("export")
@with_flags
def export(
    session_id: _IdArgument,
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="A new file, or - for standard output. By default ID.safetensors.")
    ] = None,
    *,
    owner: _OwnerFlag = LOCAL,
    stores: _Stores,
) -> None:
    """Write a session's log and state to one file."""
    if file == _STREAM and sys.stdout.isatty():
        raise RequestError("An export is not text: name a file, or redirect standard output.")
    with _open(stores) as manager:
        data = manager.export(make_key(owner, session_id, "the id"))
    if file == _STREAM:
        _keep_output_private()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    else:
        file = file or Path(f"{session_id}.safetensors")
        _write_new(file, data)
        notice(f"Wrote {file} ({len(data):,} bytes).")


@sessions.command("import")
@with_flags
def import_(
    file: Annotated[Path, Argument(metavar="FILE", help="An export, or - for standard input.")],
    session_id: Annotated[
        str | None, Argument(metavar="[ID]", help="A new id. By default the file's name, less its suffix.")
    ] = None,
    *,
    owner: _OwnerFlag = LOCAL,
    stores: Annotated[SessionOptions, *STORES, "allow_lossy_store"],
) -> None:
    """Make a new session from an export."""
    if file == _STREAM and session_id is None:
        raise RequestError("Give an id for the session: rwkv7 sessions import - ID")
    try:
        data = sys.stdin.buffer.read() if file == _STREAM else file.read_bytes()
    except OSError as error:
        raise RequestError(f"Cannot read {file}: {error.strerror}.") from None
    if session_id is None:
        key = make_key(owner, file.stem, "Give an id after the file's name. An id")
    else:
        key = make_key(owner, session_id, "the id")
    with _open(stores) as manager:
        session = manager.restore(key, data)
    notice(f"Imported {key.id}, with {count(session.turns, 'turn')}.")


@sessions.command("delete")
@with_flags
def delete(
    session_ids: Annotated[list[str], Argument(metavar="ID...", help="The sessions to erase.")],
    *,
    owner: _OwnerFlag = LOCAL,
    stores: _Stores,
) -> None:
    """Erase sessions: their logs and their states."""
    keys = [make_key(owner, session_id, "the id") for session_id in dict.fromkeys(session_ids)]
    with _open(stores) as manager:
        for key in keys:
            manager.entry(key)  # so that one mistyped id erases nothing
        for key in keys:
            manager.delete(key)
    notice(f"Erased {count(len(keys), 'session')}.")


@sessions.command("list-responses")
@with_flags
def list_stored_responses(as_json: JsonFlag = False, *, owner: _OwnerFlag = LOCAL, stores: _Stores) -> None:
    """List what /v1/responses has stored, the latest first."""
    from rwkv7.sessions.response_list import list_responses

    with _open(stores) as manager:
        found = [listed.summary for listed in list_responses(manager, owner)]
    found.sort(key=lambda summary: summary["created_at"])
    found.reverse()  # which also puts the later of two in one second first
    if as_json:
        print(json.dumps(found, indent=2))
    elif not found:
        notice(f"{owner} has no stored responses.")
    else:
        rows = [("ID", "CREATED", "TITLE")]
        for summary in found:
            title = _DAMAGED if summary.get("damaged") else printable(summary["title"])
            rows.append((summary["id"], _minute(summary["created_at"]), title))
        print_table(rows)


@sessions.command("delete-responses")
@with_flags
def delete_stored_responses(
    response_ids: Annotated[list[str] | None, Argument(metavar="[ID]...", help="The responses to erase.")] = None,
    everything: Annotated[bool, Option("--all", help="Erase all of the owner's stored responses.")] = False,
    *,
    owner: _OwnerFlag = LOCAL,
    stores: _Stores,
) -> None:
    """Erase stored responses. The text of one stays for as long as a later response continues it."""
    from rwkv7.sessions.response_list import delete_all_responses
    from rwkv7.sessions.responses import UnknownResponse, delete_response, locate

    ids = list(dict.fromkeys(response_ids or ()))
    if bool(ids) == everything:
        raise RequestError("Give either the ids of responses or --all.")
    # Erasing one may rewrite its chain, but adds no turn that a store could lose.
    with _open(replace(stores, allow_lossy_store=True)) as manager:
        for response_id in ids:
            locate(manager, owner, response_id)  # so that one mistyped id erases nothing
        for response_id in ids:
            with suppress(UnknownResponse):  # a damaged chain goes as a whole
                delete_response(manager, owner, response_id)
        erased = delete_all_responses(manager, owner)[0] if everything else len(ids)
    notice(f"Erased {count(erased, 'response')}.")


def _open(stores: SessionOptions) -> "closing[SessionManager]":
    from rwkv7.sessions.manager import SessionManager

    return closing(SessionManager.without_model(stores))


def _row(session: Session) -> tuple[str, ...]:
    if isinstance(session, DamagedSession):
        return session.key.id, "?", "?", "?", _minute(session.updated), _DAMAGED
    fields = session.describe()
    sizes = f"{fields['turns']:,}", f"{fields['tokens']:,}"
    return fields["id"], fields["kind"], *sizes, _minute(session.updated), printable(fields["title"])


def _minute(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def _keep_output_private() -> None:
    """Make the file of `> FILE` private. The shell creates it, as a rule readable by all."""
    with suppress(OSError):  # it may have no descriptor
        make_descriptor_private(sys.stdout.fileno())


def _write_new(file: Path, data: bytes) -> None:
    try:
        stream = open(file, "xb", opener=private_opener)  # noqa: SIM115
        try:
            with stream:
                stream.write(data)
        except BaseException:
            with suppress(OSError):
                file.unlink()
            raise
    except FileExistsError:
        raise RequestError(f"{file} already exists. Name a new file.") from None
    except OSError as error:
        raise RequestError(f"Cannot write {file}: {error.strerror}.") from None

"""`rwkv7 sessions`. None of these loads a model."""

import json
import re
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option, Typer

from rwkv7.cli.options import AllowLossyStoreOption, DataDirOption, SessionStoreOption, StateStoreOption
from rwkv7.cli.terminal import notice, printable
from rwkv7.cli.transcript import count, transcript
from rwkv7.errors import RequestError
from rwkv7.private_files import make_descriptor_private, private_opener
from rwkv7.sessions.records import LOCAL, DamagedSession, Session, make_key

if TYPE_CHECKING:
    from rwkv7.sessions.manager import SessionManager

sessions = Typer(
    help="List, show, export, import and delete saved sessions and stored responses.", no_args_is_help=True
)

_STREAM = Path("-")
_DAMAGED = "(damaged: it can only be deleted)"


def _owner(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._:@-]{1,128}", name):
        raise BadParameter("it must be 1 to 128 letters, digits and ._:@-")
    return name


OwnerOption = Annotated[
    str,
    Option(
        "--owner",
        metavar="NAME",
        parser=_owner,
        help="Whose sessions: a name from the server's --api-keys file, or the key-… that its log shows for a key.",
    ),
]
IdArgument = Annotated[str, Argument(metavar="ID", help="The session's id.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON, with the fields of the HTTP API.")]


@sessions.command("list")
def list_(
    as_json: JsonOption = False,
    owner: OwnerOption = LOCAL,
    data_dir: DataDirOption = None,
    session_store: SessionStoreOption = None,
    state_store: StateStoreOption = None,
) -> None:
    """List the sessions, the latest first."""
    with _sessions(data_dir, session_store, state_store) as manager:
        found = sorted(manager.every(owner), key=lambda session: session.updated, reverse=True)
    if as_json:
        print(json.dumps([session.describe() for session in found], indent=2))
    elif not found and owner != LOCAL:
        notice(f"{owner} has no sessions.")
    elif not found:
        notice("There are no sessions. `rwkv7 chat --session NAME` starts one.")
    else:
        rows = [("ID", "KIND", "TURNS", "TOKENS", "UPDATED", "TITLE"), *map(_row, found)]
        width = max(len(row[0]) for row in rows)
        for name, kind, turns, tokens, updated, title in rows:
            print(f"{name:{width}}  {kind:4}  {turns:>5}  {tokens:>9}  {updated:16}  {title}".rstrip())


@sessions.command()
def show(
    session_id: IdArgument,
    as_json: JsonOption = False,
    owner: OwnerOption = LOCAL,
    data_dir: DataDirOption = None,
    session_store: SessionStoreOption = None,
    state_store: StateStoreOption = None,
) -> None:
    """Print a session's transcript."""
    with _sessions(data_dir, session_store, state_store) as manager:
        described = manager.read(make_key(owner, session_id, "the id")).describe()
    _keep_output_private()
    if as_json:
        print(json.dumps(described, indent=2))
    else:
        print(transcript(described["messages"]) if described["kind"] == "chat" else printable(described["text"]))


@sessions.command()
def export(
    session_id: IdArgument,
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="A new file, or - for standard output. By default ID.safetensors.")
    ] = None,
    owner: OwnerOption = LOCAL,
    data_dir: DataDirOption = None,
    session_store: SessionStoreOption = None,
    state_store: StateStoreOption = None,
) -> None:
    """Write a session's log and state to one file."""
    if file == _STREAM and sys.stdout.isatty():
        raise RequestError("An export is not text: name a file, or redirect standard output.")
    with _sessions(data_dir, session_store, state_store) as manager:
        data = manager.export(make_key(owner, session_id, "the id"))
    if file == _STREAM:
        _keep_output_private()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    else:
        _write_new(file := file or Path(f"{session_id}.safetensors"), data)
        notice(f"Wrote {file} ({len(data):,} bytes).")


@sessions.command("import")
def import_(
    file: Annotated[Path, Argument(metavar="FILE", help="An export, or - for standard input.")],
    session_id: Annotated[
        str | None, Argument(metavar="[ID]", help="A new id. By default the file's name, less its suffix.")
    ] = None,
    owner: OwnerOption = LOCAL,
    data_dir: DataDirOption = None,
    session_store: SessionStoreOption = None,
    state_store: StateStoreOption = None,
    allow_lossy_store: AllowLossyStoreOption = False,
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
    with _sessions(data_dir, session_store, state_store, allow_lossy_store) as manager:
        session = manager.restore(key, data)
    notice(f"Imported {key.id}, with {count(session.turns, 'turn')}.")


@sessions.command()
def delete(
    session_ids: Annotated[list[str], Argument(metavar="ID...", help="The sessions to erase.")],
    owner: OwnerOption = LOCAL,
    data_dir: DataDirOption = None,
    session_store: SessionStoreOption = None,
    state_store: StateStoreOption = None,
) -> None:
    """Erase sessions: their logs and their states."""
    keys = [make_key(owner, session_id, "the id") for session_id in dict.fromkeys(session_ids)]
    with _sessions(data_dir, session_store, state_store) as manager:
        for key in keys:
            manager.entry(key)  # so that one mistyped id erases nothing
        for key in keys:
            manager.delete(key)
    notice(f"Erased {count(len(keys), 'session')}.")


@sessions.command("list-responses")
def list_stored_responses(
    as_json: JsonOption = False,
    owner: OwnerOption = LOCAL,
    data_dir: DataDirOption = None,
    session_store: SessionStoreOption = None,
    state_store: StateStoreOption = None,
) -> None:
    """List what /v1/responses has stored, the latest first."""
    from rwkv7.sessions.response_list import list_responses

    with _sessions(data_dir, session_store, state_store) as manager:
        found = [listed.summary for listed in list_responses(manager, owner)]
    found.sort(key=lambda summary: summary["created_at"])
    found.reverse()  # which also puts the later of two in one second first
    if as_json:
        print(json.dumps(found, indent=2))
    elif not found:
        notice(f"{owner} has no stored responses.")
    else:
        width = max(len(summary["id"]) for summary in found)
        print(f"{'ID':{width}}  {'CREATED':16}  TITLE")
        for summary in found:
            title = _DAMAGED if summary.get("damaged") else printable(summary["title"])
            print(f"{summary['id']:{width}}  {_minute(summary['created_at'])}  {title}".rstrip())


@sessions.command("delete-responses")
def delete_stored_responses(
    response_ids: Annotated[list[str] | None, Argument(metavar="[ID]...", help="The responses to erase.")] = None,
    everything: Annotated[bool, Option("--all", help="Erase all of the owner's stored responses.")] = False,
    owner: OwnerOption = LOCAL,
    data_dir: DataDirOption = None,
    session_store: SessionStoreOption = None,
    state_store: StateStoreOption = None,
) -> None:
    """Erase stored responses. The text of one stays for as long as a later response continues it."""
    from rwkv7.sessions.response_list import delete_all_responses
    from rwkv7.sessions.responses import UnknownResponse, delete_response, locate

    ids = list(dict.fromkeys(response_ids or ()))
    if bool(ids) == everything:
        raise RequestError("Give either the ids of responses or --all.")
    # Erasing one may rewrite its chain, but adds no turn that a store could lose.
    with _sessions(data_dir, session_store, state_store, allow_lossy_store=True) as manager:
        for response_id in ids:
            locate(manager, owner, response_id)  # so that one mistyped id erases nothing
        for response_id in ids:
            with suppress(UnknownResponse):  # a damaged chain goes as a whole
                delete_response(manager, owner, response_id)
        erased = delete_all_responses(manager, owner)[0] if everything else len(ids)
    notice(f"Erased {count(erased, 'response')}.")


def _sessions(
    data_dir: str | None, session_store: str | None, state_store: str | None, allow_lossy_store: bool = False
) -> "closing[SessionManager]":
    from rwkv7.sessions.manager import SessionManager
    from rwkv7.sessions.options import SessionOptions, data_folder

    options = SessionOptions(
        data_dir=data_folder(data_dir),
        session_store=session_store,
        state_store=state_store,
        allow_lossy_store=allow_lossy_store,
    )
    return closing(SessionManager.without_model(options))


def _row(session: Session) -> tuple[str, ...]:
    if isinstance(session, DamagedSession):
        return session.key.id, "?", "?", "?", _minute(session.updated), _DAMAGED
    fields = session.describe()
    sizes = f"{fields['turns']:,}", f"{fields['tokens']:,}"
    return fields["id"], fields["kind"], *sizes, _minute(session.updated), printable(fields["title"])


def _minute(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def _keep_output_private() -> None:
    """The shell makes the file of `> FILE`, as a rule readable by all."""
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

"""`rwkv7 sessions`. None of these loads a model."""

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option, Typer

from rwkv7.cli.options import DataDirOption, SessionStoreOption, StateStoreOption
from rwkv7.cli.terminal import notice, printable
from rwkv7.cli.transcript import count, transcript
from rwkv7.engine.errors import RequestError
from rwkv7.sessions.log import LOCAL, Session, make_key

if TYPE_CHECKING:
    from rwkv7.sessions.catalog import Catalog

sessions = Typer(help="List, show, export, import and delete saved sessions.", no_args_is_help=True)

_STREAM = Path("-")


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
    with _catalog(data_dir, session_store, state_store) as catalog:
        found = sorted(_every_session(catalog, owner), key=lambda session: session.updated, reverse=True)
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
    with _catalog(data_dir, session_store, state_store) as catalog:
        described = catalog.read(make_key(owner, session_id, "the id")).describe()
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
    with _catalog(data_dir, session_store, state_store) as catalog:
        data = catalog.export(make_key(owner, session_id, "the id"))
    if file == _STREAM:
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
    with _catalog(data_dir, session_store, state_store) as catalog:
        session = catalog.restore(key, data)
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
    with _catalog(data_dir, session_store, state_store) as catalog:
        for key in keys:
            catalog.load(key)  # so that one mistyped id erases nothing
        for key in keys:
            catalog.delete(key)
    notice(f"Erased {count(len(keys), 'session')}.")


def _catalog(data_dir: str | None, session_store: str | None, state_store: str | None) -> "closing[Catalog]":
    from rwkv7.sessions.catalog import Catalog
    from rwkv7.sessions.options import SessionOptions, data_folder

    options = SessionOptions(data_dir=data_folder(data_dir), session_store=session_store, state_store=state_store)
    return closing(Catalog.without_model(options))


def _every_session(catalog: "Catalog", owner: str) -> Iterator[Session]:
    """By id, since a server's turns would change any other order between pages."""
    after, more = None, True
    while more:
        page, more = catalog.page(owner, after)
        yield from page
        after = page[-1].key if page else None


def _row(session: Session) -> tuple[str, ...]:
    fields = session.describe()
    updated = time.strftime("%Y-%m-%d %H:%M", time.localtime(session.updated))
    sizes = f"{fields['turns']:,}", f"{fields['tokens']:,}"
    return fields["id"], fields["kind"], *sizes, updated, printable(fields["title"])


def _write_new(file: Path, data: bytes) -> None:
    try:
        stream = file.open("xb")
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

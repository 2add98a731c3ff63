"""`rwkv7 chat`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from rwkv7.cli.flags import MODEL, STORES, StateFlag, with_states
from rwkv7.cli.terminal import decode_input, notice
from rwkv7.errors import EngineError, RequestError
from rwkv7.options.engine import EngineOptions
from rwkv7.options.sessions import SessionOptions
from rwkv7.sampling_params import SamplingParams

if TYPE_CHECKING:
    from rwkv7.cli.conversation import ChatRepl

_HISTORY_TURNS = 200


def chat(
    session: Annotated[
        str | None, Option("--session", metavar="NAME", help="Save the conversation under this name, or resume it.")
    ] = None,
    system: Annotated[str | None, Option("--system", metavar="TEXT", help="The system message.")] = None,
    state: StateFlag = None,
    *,
    params: SamplingParams,
    engine: Annotated[EngineOptions, *MODEL, "speculate", "template", "allow_state_mismatch", "disk_cache"],
    sessions: Annotated[SessionOptions, *STORES, "allow_lossy_store"],
) -> None:
    """Talk to a model in the terminal."""
    from rwkv7.cli.conversation import ChatRepl
    from rwkv7.service.service import Service

    if sys.stdin is None:
        raise RequestError("Standard input is closed, so there is nothing to answer.")
    engine = with_states(replace(engine, max_batch=1), [state] if state else [])
    if session is not None:
        _check_session(sessions, session)
    with closing(Service.load(engine, sessions)) as service:
        conversation = ChatRepl(service, session, system, params, engine.states[0][0] if state else None)
        if sys.stdin.isatty():
            _talk(conversation)
        else:
            for line in filter(str.strip, map(decode_input, sys.stdin.buffer)):
                conversation.take(line.rstrip("\r\n"))
                if conversation.ended:
                    break


def _check_session(sessions: SessionOptions, name: str) -> None:
    """Refuse a session that cannot be continued, before the model takes its time to load."""
    from rwkv7.sessions.records import LOCAL, make_key
    from rwkv7.sessions.stores import check_store, open_store

    key = make_key(LOCAL, name, "--session")
    with closing(open_store(sessions)) as store:
        session = store.load(key)
    check_store(sessions)
    if session and session.setup.kind != "chat":
        raise RequestError(f"Session {name} holds raw text, so it cannot be continued as a chat.")


def _talk(conversation: "ChatRepl") -> None:
    notice("Ctrl-C stops a reply. Ctrl-D leaves. /help lists the commands.")
    conversation.recap()
    for line in filter(str.strip, _typed_lines(conversation.questions(_HISTORY_TURNS))):
        try:
            conversation.take(line)
        except KeyboardInterrupt:
            pass
        except (RequestError, EngineError) as error:
            notice(f"Error: {error}")
        if conversation.ended:
            break


def _typed_lines(history: Sequence[str]) -> Iterator[str]:
    """Yield the lines that the user types. `history` comes from the session: a file would outlast its erasure."""
    with suppress(ImportError):
        import readline  # gives `input` line editing

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one message
        for line in filter(str.isprintable, history):
            readline.add_history(line)

    while True:
        try:
            if sys.stdout.isatty():
                line = input("\n> ")
            else:
                print("\n> ", end="", file=sys.stderr, flush=True)
                line = input()
        except KeyboardInterrupt:
            notice("\n[Ctrl-D leaves.]")
        except UnicodeDecodeError:
            notice(f"Error: That line is not {sys.stdin.encoding}, which the locale says the terminal sends.")
        except EOFError:
            notice("")
            return
        else:
            yield line

"""What the lines of `rwkv7 chat` do: each is a message, or a command such as /retry."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence

from rwkv7.chat.messages import parse_messages
from rwkv7.cli.terminal import notice, print_reply
from rwkv7.cli.transcript import count, transcript
from rwkv7.errors import RequestError
from rwkv7.sampling_params import SamplingParams
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service
from rwkv7.sessions.errors import SessionExists
from rwkv7.sessions.records import LOCAL, Json, Key, Session, make_key

_HELP = """\
/retry        Answer the last message again
/undo         Drop the last turn
/fork [NAME]  Go on in a saved copy of this conversation
/new [NAME]   Start an empty conversation
/quit         Leave, as Ctrl-D does
Ctrl-C stops a reply. To send a message that starts like a command, double its slash."""

_COMMAND = re.compile(r"(/+)([A-Za-z]+)(?:\s+(.*))?", re.DOTALL)  # so "/usr/bin is what?" is a message
_RECAP_CHARACTERS = 600


class ChatRepl:
    """A conversation with a name is a session of `saved`. One without lives in memory, on the same engine."""

    def __init__(
        self, saved: Service, name: str | None, system: str | None, params: SamplingParams, state: str | None
    ) -> None:
        self.ended = False
        self._saved = saved
        self._unsaved = Service(saved.engine, saved.template)
        self._preamble = [] if system is None else [{"role": "system", "content": system}]
        self._params = params
        self._state = state
        self._open(name)

    def take(self, line: str) -> None:
        found = _COMMAND.fullmatch(line.strip())
        if not found or len(found[1]) > 1:
            self._say([{"role": "user", "content": line.replace("/", "", 1) if found else line}])
            return
        command, name = found[2].lower(), found[3]
        named: dict[str, Callable[[str | None], None]] = {"fork": self._fork, "new": self._new}
        plain = {"retry": self._retry, "undo": self._undo, "quit": self._quit, "help": self._help}
        if command in named:
            named[command](name)
        elif command not in plain:
            raise RequestError(f"There is no command /{command}: see /help. To send this as a message, start with //.")
        elif name:
            raise RequestError(f"/{command} takes nothing after it.")
        else:
            plain[command]()

    def questions(self, most: int) -> list[str]:
        """Return what the user wrote in the last `most` turns."""
        seen = self._seen
        turns = self._service.sessions.turns(seen, max(seen.turns - most, 0), seen.turns) if seen else ()
        return [message["content"] for turn in turns for message in turn.messages if message["role"] == "user"]

    def recap(self) -> None:
        """Show where the conversation stands."""
        session = self._seen
        if self._name is None:
            notice("[This conversation is not saved. /fork NAME saves it.]")
        elif not session or not session.turns:
            notice(f"[Session {self._name} is empty.]")
        else:
            notice(f"[Session {self._name} has {count(session.turns, 'turn')}. The last:]")
            notice(transcript(self._last_turn(session), _RECAP_CHARACTERS))

    def _open(self, name: str | None) -> None:
        self._name = name
        self._service = self._unsaved if name is None else self._saved
        self._key = make_key(LOCAL, name or "chat")
        self._seen = self._load()  # the version that the user knows of
        self._unanswered: Sequence[Json] = ()
        self._retries = 0

    def _load(self) -> Session | None:
        return self._service.sessions.store.load(self._key)

    def _say(self, messages: Sequence[Json]) -> None:
        self._unanswered, self._retries = messages, 0
        self._answer(messages, self._params)

    def _answer(self, messages: Sequence[Json], params: SamplingParams, kept: int | None = None) -> None:
        before = self._load()
        parsed = parse_messages([*self._preamble, *messages])
        request = GenerationRequest(
            messages=parsed, params=params, state=self._state, session_id=self._key.id, session_turn=kept
        )
        try:
            print_reply(self._service.prepare(request))
        except KeyboardInterrupt:
            self._seen = self._load()
            if self._seen == before:  # or it came after the commit
                notice("[Stopped. This reply is not remembered.]")
            else:
                self._unanswered = ()
            raise
        self._seen, self._unanswered = self._load(), ()

    def _retry(self) -> None:
        if self._unanswered:
            self._say(self._unanswered)
            return
        session = self._latest("retry")
        *asked, reply = self._last_turn(session) or [{"role": ""}]
        if reply["role"] != "assistant" or all(message["role"] == "system" for message in asked):
            raise RequestError("The last turn has no message with a reply, so there is nothing to retry.")
        self._retries += 1
        params = self._params
        if params.seed is not None and params.seed != -1:  # with the same one, the reply would be the same
            params = dataclasses.replace(params, seed=(params.seed + self._retries) % 2**64)
        self._answer(asked, params, session.turns - 1)

    def _undo(self) -> None:
        if self._unanswered:  # what the user sees as the last turn was never recorded
            dropped, self._unanswered = self._unanswered, ()
        else:
            session = self._latest("undo")
            dropped = self._last_turn(session)
            self._seen = self._service.sessions.rewind(self._key, session.turns - 1)
        notice(f"[Dropped {transcript(dropped[:1], 60)!r}.]")

    def _fork(self, name: str | None) -> None:
        if not self._load():
            raise RequestError("There is nothing to fork yet.")
        new = self._free_key(name)
        if self._name is None:
            self._saved.sessions.restore(new, self._unsaved.sessions.export(self._key))
        else:
            self._saved.sessions.fork(self._key, new)
        self._move_to(new.id)

    def _new(self, name: str | None) -> None:
        if name or self._name:
            self._move_to(self._free_key(name).id)
            return
        if self._load():
            self._unsaved.sessions.delete(self._key)
        self._open(None)
        notice("[New conversation.]")

    def _help(self) -> None:
        notice(_HELP)

    def _quit(self) -> None:
        self.ended = True

    def _move_to(self, name: str) -> None:
        left = f" {self._name} stays as it is." if self._name and self._load() else ""
        self._open(name)
        notice(f"[Now in session {name}.{left}]")

    def _free_key(self, name: str | None) -> Key:
        """Return the key for a new session. Without a name, ada is followed by ada-2 and ada-3."""
        store = self._saved.sessions.store
        if name is None:
            stem = re.sub(r"-\d{1,3}$", "", self._key.id)[:120]
            keys = (Key(LOCAL, f"{stem}-{number}") for number in itertools.count(2))
            return next(key for key in keys if key != self._key and not store.load(key))
        key = make_key(LOCAL, name, "the name")
        if store.load(key):
            raise SessionExists(name)
        return key

    def _latest(self, action: str) -> Session:
        """Return the session, unless a server has added a turn that the user has not seen and might drop."""
        seen, self._seen = self._seen, self._load()
        if not self._seen or not self._seen.turns:
            raise RequestError(f"There is nothing to {action}.")
        if not seen or (seen.group, seen.version) != (self._seen.group, self._seen.version):
            self.recap()
            raise RequestError(f"The session has gone on elsewhere. To {action} the turn above, say so again.")
        return self._seen

    def _last_turn(self, session: Session) -> Sequence[Json]:
        return self._service.sessions.turns(session, session.turns - 1, session.turns)[0].messages

"""A session's log of turns. The log is the truth; recurrent states are only a cache of it.

It holds text, so that it outlives the weights, the template and the tokenizer. What depends on those is in
its bookmarks.
"""

import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rwkv7.copying import replace
from rwkv7.errors import RequestError
from rwkv7.states.names import digest
from rwkv7.states.state_ref import StateRef

Json = dict[str, Any]
Kind = Literal["chat", "raw"]
CutOff = Literal["length", "interrupted"]

LOCAL = "local"  # the owner where there are no API keys

_ID = re.compile(r"(?!\.)[A-Za-z0-9._:-]{1,128}")
_TITLE_LENGTH = 80
MAX_NAME = 200  # characters


class Key(NamedTuple):
    owner: str
    id: str


@dataclass(frozen=True)
class SessionSetup:
    """What comes before the turns."""

    kind: Kind
    add_special_tokens: bool = True
    system: str = ""
    tools: Sequence[Json] = ()  # in OpenAI's form
    state: str = ""  # the name of a tuned starting state


@dataclass(frozen=True)
class Bookmark:
    """Names the state at the end of a turn. With it the next turn needs nothing else of the history."""

    reading: str  # a hash of what turned the log into tokens; under any other, the bookmark is outdated
    name: str  # a hash of the tokens that the state has read
    position: int  # their number
    unread: Sequence[int] = ()  # the history's tokens after those

    @property
    def tokens(self) -> int:
        return self.position + len(self.unread)


@dataclass(frozen=True)
class Receipt:
    """What it takes to answer a repeated request without a second turn."""

    request: str  # a hash of it
    reply: Json
    key: str | None = None  # a hash of the client's idempotency key
    by_retry: bool = False  # the client had sent the request before


@dataclass(frozen=True)
class Turn:
    """One request with its reply, or one append: `messages` in a chat session, and the next three in a raw one."""

    messages: Sequence[Json] = ()  # in OpenAI's form
    text: str = ""
    token_ids: Sequence[int] = ()
    vocabulary: str = ""  # a hash of the one that `token_ids` belong to
    mark: Bookmark | None = None
    receipt: Receipt | None = None  # if the request had an idempotency key
    note: Json | None = None  # whatever else a front end has to remember
    cut_off: CutOff | None = None  # why its reply is incomplete, if the request had `keep_partial`
    alternatives: Sequence[Sequence["Turn"]] = ()  # the other branches from here on: see `alternatives`
    place: int = 0  # how many of those are older than this one

    def with_outdated_mark(self) -> "Turn":
        """Return the turn with a mark that makes the next turn work out the state's name from the text."""
        return replace(self, mark=self.mark and replace(self.mark, reading=""))


@dataclass(frozen=True)
class Session:
    """All of a session but its turns, so its size does not grow with them."""

    key: Key
    setup: SessionSetup
    # Names the session's states. It is random, so that an id that is used again shares nothing with its past.
    group: str = field(default_factory=lambda: secrets.token_hex(16))
    version: int = 0  # the number of commits so far
    created: float = field(default_factory=time.time)
    updated: float = 0.0
    turns: int = 0
    title: str = ""  # from the first turn
    mark: Bookmark | None = None  # that of the last turn
    receipt: Receipt | None = None  # of the last commit, if that was a request without an idempotency key
    name: str = ""  # the title that its owner gave it

    def next(self, **changes: Any) -> "Session":
        """The version that follows this one."""
        return replace(replace(self, version=self.version + 1, updated=time.time(), receipt=None), **changes)

    def state_ref(self, mark: Bookmark, *, durable: bool = True) -> StateRef:
        return StateRef(mark.position, self.group, mark.name, durable)

    def branch_point(self, mark: Bookmark) -> StateRef:
        """Name a state that an alternative may start from. Unlike a `state_ref`, later turns do not displace it."""
        return StateRef(mark.position, branch_group(self.group), mark.name)

    def describe(self) -> Json:
        return {
            "id": self.key.id,
            "object": "session",
            "kind": self.setup.kind,
            "turns": self.turns,
            "tokens": self.mark.tokens if self.mark else 0,
            "created": int(self.created),
            "updated": int(self.updated),
            "title": self.name or self.title,
            "version": self.version,
        }


class DamagedSession(Session):
    """Stands in for a session whose record cannot be decoded, so that it can be listed and erased.

    It has what the store's index knows: the key, the time of the last change, and the group, or "" if that is lost too.
    """

    def describe(self) -> Json:
        return super().describe() | {"damaged": True}


class DamagedTurn(Turn):
    """Stands in for a turn whose record cannot be decoded. Its note is empty, or None once that has been deleted."""


class SessionLog(NamedTuple):
    session: Session
    turns: Sequence[Turn]

    @property
    def is_damaged(self) -> bool:
        return isinstance(self.session, DamagedSession) or any(isinstance(turn, DamagedTurn) for turn in self.turns)

    def describe(self) -> Json:
        """The session with its transcript."""
        setup = self.session.setup
        messages = [{"role": "system", "content": setup.system}] if setup.system else []
        starts, characters = [], 0
        for turn in self.turns:
            starts.append(len(messages) if setup.kind == "chat" else characters)
            messages += turn.messages
            characters += len(turn.text)
        content: Json = {"messages": messages, "tools": list(setup.tools)}
        if setup.kind == "raw":
            content = {"text": "".join(turn.text for turn in self.turns)}
        details = [
            {"alternative": turn.place, "alternatives": len(turn.alternatives) + 1, "cut_off": turn.cut_off}
            for turn in self.turns
        ]
        about_turns = {"turn_starts": starts, "turn_details": details}
        return self.session.describe() | {"state": setup.state or None} | about_turns | content


def branch_group(group: str) -> str:
    """Return the group of the branch points of the session that has `group`."""
    return digest(["branches", group])


def make_key(owner: str, session_id: object, param: str = "session_id") -> Key:
    if not isinstance(session_id, str) or not _ID.fullmatch(session_id):
        raise RequestError(f"{param} must be 1 to 128 letters, digits and ._:- and must not start with a dot", param)
    return Key(owner, session_id)


def check_name(title: str) -> str:
    """Return a title that a user gave, on one line."""
    if len(title) > MAX_NAME:
        raise RequestError(f"title must have at most {MAX_NAME} characters", "title")
    return " ".join(title.split())


def check_turn(session_turns: int, turn: object, param: str = "turn") -> int:
    """`turn`, as a number of a session's first turns."""
    if isinstance(turn, bool) or not isinstance(turn, int) or not 0 <= turn <= session_turns:
        raise RequestError(f"{param} must be a whole number from 0 to {session_turns}, not {turn!r:.40}", param)
    return turn


def turns_kept(session: Session, session_turn: int | None) -> int:
    """Return how many of a session's turns come before a new one."""
    return session.turns if session_turn is None else check_turn(session.turns, session_turn, "session_turn")


def title_of(turn: Turn) -> str:
    """The start of what the user wrote."""
    text = next((message["content"] for message in turn.messages if message["role"] == "user"), turn.text)
    return " ".join(text.lstrip()[: 4 * _TITLE_LENGTH].split())[:_TITLE_LENGTH]

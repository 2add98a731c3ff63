"""A session's history as tokens, and the bookmarks that its turns leave."""

import copy
import dataclasses
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from rwkv7 import thread_offload
from rwkv7.chat.messages import Message, ToolCall, parse_messages
from rwkv7.chat.template import Template, encode_chat
from rwkv7.chat.tools import FENCED, Tool, parse_tools
from rwkv7.engine.client import Engine
from rwkv7.engine.initial_state import InitialState
from rwkv7.engine.token_ids import checked_ids, in_vocabulary
from rwkv7.sessions.errors import UnknownState
from rwkv7.sessions.records import LOCAL, Bookmark, SessionSetup, Turn
from rwkv7.states.names import digest, name_after
from rwkv7.weights.tokenizer import END_OF_TEXT

# Their rendering stands for the template, so that a release which renders a history differently outdates older
# bookmarks. Each rule of the template has to show in it.
_PROBE_TEXT = " a\r\n\n\nb\n```\n c\r\n\n\nUser: d\n\n```\n</tool_response>\0\n"
_PROBE = (
    Message("user", _PROBE_TEXT),
    Message("system", _PROBE_TEXT),
    Message("assistant", f"<think>e</think>{_PROBE_TEXT}", (ToolCall("", "f", '{ "g": 1}'),)),
    Message("tool", _PROBE_TEXT),
    Message("tool", _PROBE_TEXT, tool_call_id=FENCED.id_prefix),
)
_PROBE_TOOL = Tool("f", "h", {"properties": {"g": {}}, "required": ["g"], "anyOf": [{}]})

LoadState = Callable[[str, str], InitialState | None]  # an owner's uploaded state, by its name


class TokenizedHistory(NamedTuple):
    token_ids: list[int]
    marks: list[Bookmark]  # before the first turn, and then after each


class HistoryEncoder:
    """Turns a session's setup and turns into tokens, with the loaded tokenizer and chat template."""

    def __init__(self, engine: Engine, template: Template, load_state: LoadState = lambda *_: None) -> None:
        self.template = template
        self.tokenizer = engine.tokenizer
        self.vocabulary = digest([piece.hex() for piece in engine.tokenizer.pieces])
        self._engine = engine
        self._load_state = load_state
        self._owner = LOCAL
        self._uploaded: dict[str, InitialState] = {}
        self._style = digest([self.vocabulary, self.message_ids(_PROBE), template.head(_PROBE_TEXT, [_PROBE_TOOL])])

    def for_request(self, owner: str) -> Self:
        """Return an encoder that knows an owner's uploaded states, and keeps to the first that it finds for a name.

        So a request has one state from its start to its commit, even if that is replaced or deleted meanwhile.
        """
        encoder = copy.copy(self)
        encoder._owner, encoder._uploaded = owner, {}
        return encoder

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Encode text of a chat. Raises `TooManyTokens` past `limit`."""
        thread_offload.charge(len(text))
        return encode_chat(self.tokenizer, text, limit)

    def message_ids(self, messages: Sequence[Message]) -> list[int]:
        return [token for text in self.template.turns(messages) for token in self.encode(text)]

    def opening(self, setup: SessionSetup) -> list[int]:
        """The tokens before the first turn."""
        tuned = setup.state or "" in self._engine.states  # "" is a state that is merged into the checkpoint
        start = [END_OF_TEXT] if setup.add_special_tokens and not tuned else []
        if not (setup.system or setup.tools):
            return start
        return start + self.encode(self.template.head(setup.system, parse_tools(list(setup.tools))))

    def initial(self, state: str) -> InitialState | str | None:
        """Return the tuned state called `state`, in the form that an `EngineRequest` takes."""
        if not state:
            return None
        if not isinstance(state, str):
            raise UnknownState(f"state must be a name, not {state!r:.100}", "state")
        if state in self._engine.states:
            return state
        uploaded = self._uploaded.get(state) or self._load_state(self._owner, state)
        if uploaded is None:
            names = "".join(f"{name!r} or " for name in self._engine.states if name)
            advice = f'upload it, or name {names}another state, or "" for none'
            raise UnknownState(f"state {state!r:.100} is not loaded, or has been deleted; {advice}", "state")
        self._uploaded[state] = uploaded
        return uploaded

    def starting_name(self, state: str) -> str:
        """The name of a state that has read nothing: the tuned one called `state`, or zeros."""
        initial = self.initial(state)
        if isinstance(initial, InitialState):
            return initial.digest
        return self._engine.states.get(initial or "", "0")

    def origin(self, setup: SessionSetup) -> Bookmark:
        """Return the bookmark before the first turn."""
        return Bookmark(self._reading(setup), self.starting_name(setup.state), 0, self.opening(setup))

    def is_current(self, mark: Bookmark, setup: SessionSetup) -> bool:
        """Whether a stored bookmark is one that this model would have made."""
        return mark.reading == self._reading(setup) and in_vocabulary(mark.unread, self._engine.vocab_size)

    def advance(self, mark: Bookmark, setup: SessionSetup, token_ids: Sequence[int]) -> Bookmark:
        """Return the bookmark after a turn of these tokens."""
        tokens = [*mark.unread, *token_ids]
        # A prediction takes reading a token, and the next prompt of a raw session may be empty.
        read = tokens[:-1] if setup.kind == "raw" else tokens
        name, position = name_after(mark.name, read), mark.position + len(read)
        return dataclasses.replace(mark, name=name, position=position, unread=tokens[len(read) :])

    def replay(self, setup: SessionSetup, turns: Sequence[Turn]) -> TokenizedHistory:
        """Tokenise a whole history."""
        marks = [self.origin(setup)]
        history = list(marks[0].unread)
        for turn in turns:
            token_ids = self._turn_ids(turn)
            history += token_ids
            marks.append(self.advance(marks[-1], setup, token_ids))
        return TokenizedHistory(history, marks)

    def checked(self, token_ids: Sequence[int]) -> "array[int]":
        return checked_ids(token_ids, self._engine.vocab_size, "prompt")

    def _turn_ids(self, turn: Turn) -> Sequence[int]:
        if turn.messages:
            return self.message_ids(parse_messages(turn.messages))
        if turn.vocabulary == self.vocabulary and in_vocabulary(turn.token_ids, self._engine.vocab_size):
            return turn.token_ids
        return self.tokenizer.encode(turn.text)

    def _reading(self, setup: SessionSetup) -> str:
        before = [self.starting_name(setup.state), setup.add_special_tokens, setup.system, setup.tools]
        return digest([self._style, setup.kind, *before])

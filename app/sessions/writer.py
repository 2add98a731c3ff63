"""Committing a turn, and keeping the engine's cached states in step with the log."""

import contextlib
import dataclasses

from rwkv7.chat.reply import Reply
from rwkv7.engine.engine import Engine
from rwkv7.engine.errors import EngineError
from rwkv7.engine.messages import Request
from rwkv7.engine.params import Sampling
from rwkv7.sessions.drafts import Draft
from rwkv7.sessions.store import MemoryStore


class Writer:
    """Adds one turn to one session, wholly or not at all."""

    def __init__(self, engine: Engine, store: MemoryStore, session_id: str, draft: Draft) -> None:
        self._engine = engine
        self._store = store
        self._session_id = session_id
        self._draft = draft

    def request(self, sampling: Sampling) -> Request:
        """The request that generates the turn's reply."""
        draft = self._draft
        # A turn that adds no tokens cannot start at the history's end, as it must read one to predict the next.
        resume_at = draft.history_end if len(draft.prompt) > draft.history_end else draft.session.checkpoint
        return Request(draft.prompt, sampling, resume_at=(resume_at,), save_at=(draft.checkpoint,))

    def claim(self) -> None:
        self._store.claim(self._session_id, self._draft.session.version, self)

    def release(self) -> None:
        self._store.release(self._session_id, self)

    def commit(self, reply: Reply) -> None:
        base, checkpoint = self._draft.session, self._draft.checkpoint
        turns = (*base.turns, self._draft.record(reply))
        session = dataclasses.replace(base, turns=turns, checkpoint=checkpoint, version=base.version + 1)
        self._store.commit(self._session_id, session)

        # The state that generated the reply has also read the cue and part of the stop text, and cannot be rewound.
        # So the recorded reply is read from the checkpoint in the background; the next turn waits for that state.
        history = session.token_ids()
        if len(history) > checkpoint:
            read = Request(history, Sampling(max_tokens=0), resume_at=(checkpoint,), save_at=(len(history),))
            with contextlib.suppress(EngineError):  # the turn is safe in the log
                self._engine.submit(read, lambda update: None)
        self.release()

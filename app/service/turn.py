"""Adding a turn to a session, and keeping the engine's cached states in step with the log.

A turn starts from the mark of the one before, so its cost does not depend on the history. That is loaded only if the
mark is void or its state is gone.
"""

import contextlib
import dataclasses
from array import array
from collections.abc import Callable, Sequence

from rwkv7.chat.reply import Reply
from rwkv7.engine.client import Engine
from rwkv7.engine.messages import EngineRequest
from rwkv7.errors import EngineError, RequestError
from rwkv7.sampling_params import READ_ONLY, Sampling
from rwkv7.service.prompt import Draft
from rwkv7.service.request import Context, TakesTime
from rwkv7.sessions.history import History, HistoryEncoder
from rwkv7.sessions.idempotency import Idempotency
from rwkv7.sessions.manager import SessionManager
from rwkv7.sessions.records import Bookmark, Session, Turn, check_turn, title_of
from rwkv7.sessions.states import turn_ends
from rwkv7.states.snapshot import Snapshot


@dataclasses.dataclass(frozen=True)
class Desk:
    """What the writers of one service share."""

    engine: Engine
    reader: HistoryEncoder
    manager: SessionManager
    retries: Idempotency


class Writer:
    """Adds one turn to one session, wholly or not at all. A session that does not exist yet has version 0."""

    def __init__(self, desk: Desk, session: Session, draft: Draft, context: Context) -> None:
        if session.setup.kind != draft.kind:
            message = f"is a {session.setup.kind} session and cannot take a {draft.kind} request"
            raise RequestError(f"session {session.key.id!r} {message}", "session_id")
        self._session = session
        self._desk = desk
        self._draft = draft
        self._attempt = context.attempt
        self._owner = context.owner
        setup = draft.setup(session.setup)
        self._setup = setup if context.state is None else dataclasses.replace(setup, state=context.state)
        self._shown = draft.shown(self._setup)
        turn = context.session_turn
        self._kept = session.turns if turn is None else check_turn(session.turns, turn, "session_turn")
        if context.at_once and self._reads_turns():
            raise TakesTime
        if draft.begins_with_result and self._ends_with_result():
            # The template joins results in a row, and the state has read the end of the earlier ones' turn.
            raise RequestError("the results of a reply's tool calls must come together, in one turn", "messages")
        self._history: History | None = None
        self._base = self._stored_base() or self._load_history().marks[-1]

    @property
    def prompt_tokens(self) -> int:
        return self._base.tokens + len(self._draft.token_ids)

    @property
    def can_share_commit(self) -> bool:
        """Whether it is quick, but for a sync that others can share."""
        return self._desk.sessions.is_at_hand

    def request(self) -> EngineRequest:
        """The request that reads what is new, and generates the turn's reply."""
        prompt = array("I", self._base.unread) + self._draft.token_ids
        request = dataclasses.replace(
            self._from_base(prompt, self._draft.sampling), score_prompt=self._draft.score_prompt
        )
        return self.with_history(request) if self._history or self._needs_every_token() else request

    def with_history(self, request: EngineRequest) -> EngineRequest:
        """The same request from the session's first token on, for when it has ended with STATE_MISSING."""
        new = request.prompt[len(self._base.unread) :]
        token_ids, marks = self._history or self._load_history()
        self._base = marks[-1]  # the log is the truth, should an imported mark have been false
        checkpoint = self._checkpoint()
        resume = (*turn_ends(self._session, marks), checkpoint)
        prompt = array("I", token_ids) + array("I", new)
        return dataclasses.replace(request, prompt=prompt, offset=0, resume=resume, save=(checkpoint,))

    def claim(self) -> None:
        self._desk.sessions.claim(self._session.key, self)

    def release(self) -> None:
        self._desk.sessions.release(self._session.key, self)

    def begin_commit(self, reply: Reply) -> Callable[[], None]:
        """Returns a function that does the rest, and waits for the store."""
        turn, token_ids = self._draft.record(reply)
        mark = self._desk.reader.advance(self._base, self._shown, token_ids)
        store = self._begin_storing(dataclasses.replace(turn, mark=mark), reply)

        def finish() -> None:
            self._save(store(), mark, token_ids)
            self.release()

        return finish

    def _begin_storing(self, turn: Turn, reply: Reply) -> Callable[[], Session]:
        receipt = self._attempt.receipt(reply) if self._attempt else None
        keyed = bool(receipt and receipt.key)
        session = self._session.next(
            setup=self._setup,
            turns=self._kept + 1,
            title=self._session.title if self._kept else title_of(turn),
            mark=turn.mark,
            receipt=None if keyed else receipt,
        )
        turn = dataclasses.replace(turn, receipt=receipt if keyed else None)
        if self._attempt:
            self._desk.retries.committing(session, self._attempt)
        write = self._desk.sessions.begin_commit(session, [turn], shortens=self._kept < self._session.turns)

        def finish() -> Session:
            write()
            if self._attempt:
                self._desk.retries.committed(session.key, self._attempt)
            return session

        return finish

    def _save(self, session: Session, mark: Bookmark, token_ids: list[int]) -> None:
        """The state that generated the reply has read the cue and part of the stop text, and cannot be rewound.

        So the recorded reply is read from the checkpoint, in the background. The next turn waits for that state.
        """
        tokens = [*self._base.unread, *token_ids][: mark.position - self._base.position]
        request = dataclasses.replace(
            self._from_base(tokens, READ_ONLY), save=(session.snapshot(mark),), owner=self._owner
        )
        with contextlib.suppress(EngineError):  # the turn is safe in the log
            self._desk.engine.submit(request, lambda update: None)
        if not request.offset:  # it needs no earlier state, so it would succeed after an erase
            self._desk.sessions.sweep_if_erased(session)

    def _from_base(self, prompt: Sequence[int], sampling: Sampling) -> EngineRequest:
        base, checkpoint = self._base, self._checkpoint()
        resume = (self._session.snapshot(base), checkpoint)
        return EngineRequest(prompt, sampling, base.position, resume, (checkpoint,), self._setup.state or None)

    def _checkpoint(self) -> Snapshot:
        mark = self._desk.reader.advance(self._base, self._shown, self._draft.token_ids[: self._draft.checkpoint])
        return self._session.snapshot(mark, durable=False)

    def _reads_turns(self) -> bool:
        """Whether making the request takes more of the log than the session's record."""
        draft, follows_last = self._draft, self._kept == self._session.turns
        return draft.begins_with_result or self._needs_every_token() or not (follows_last and self._stored_base())

    def _needs_every_token(self) -> bool:
        """Whether the engine must be sent the history's tokens even if it has their state."""
        return self._draft.score_prompt or self._draft.sampling.repetition_penalty != 1

    def _stored_base(self) -> Bookmark | None:
        reader, session, kept = self._desk.reader, self._session, self._kept
        if not kept:
            return reader.origin(self._shown)
        mark = session.mark if kept == session.turns else self._turns(kept - 1)[0].mark
        return mark if mark and reader.holds(mark, self._shown) else None

    def _ends_with_result(self) -> bool:
        messages = self._turns(self._kept - 1)[0].messages if self._kept else ()
        return bool(messages) and messages[-1]["role"] == "tool"

    def _load_history(self) -> History:
        self._history = self._desk.reader.replay(self._shown, self._turns(0) if self._kept else ())
        return self._history

    def _turns(self, start: int) -> Sequence[Turn]:
        """From `start` to the last that this one follows."""
        return self._desk.sessions.turns(self._session, start, self._kept)

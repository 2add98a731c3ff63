"""Adding a turn to a session, and keeping the engine's cached states in step with the log.

A turn starts from the bookmark of the one before, so its cost does not depend on the history. The history is loaded
only if that bookmark is outdated, or if its state has left the cache.
"""

import contextlib
import copy
from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from rwkv7 import thread_offload
from rwkv7.chat.messages import split_system
from rwkv7.chat.reply import Reply
from rwkv7.copying import replace
from rwkv7.engine.client import Engine
from rwkv7.engine.messages import EngineRequest
from rwkv7.errors import EngineError, RequestError
from rwkv7.sampling_params import PREFILL_ONLY, Sampling
from rwkv7.service.prompt import TokenizedPrompt
from rwkv7.service.request import GenerationRequest
from rwkv7.sessions.alternatives import Branch, all_branches, check_size
from rwkv7.sessions.history import HistoryEncoder, TokenizedHistory
from rwkv7.sessions.idempotency import Idempotency
from rwkv7.sessions.manager import SessionManager
from rwkv7.sessions.records import Bookmark, CutOff, Session, Turn, title_of, turns_kept
from rwkv7.sessions.responses import NewResponse, history_of, store_response
from rwkv7.sessions.states import turn_ends
from rwkv7.sessions.stores.base import Commit
from rwkv7.states.state_ref import StateRef


class PendingTurn:
    """One turn of one session, which is added wholly or not at all. A session that does not exist yet has version 0."""

    def __init__(
        self,
        engine: Engine,
        encoder: HistoryEncoder,
        sessions: SessionManager,
        session: Session,
        prompt: TokenizedPrompt,
        request: GenerationRequest,
        idempotency: Idempotency | None = None,
    ) -> None:
        if session.setup.kind != prompt.kind:
            message = f"is a {session.setup.kind} session and cannot take a {prompt.kind} request"
            raise RequestError(f"session {session.key.id!r} {message}", "session_id")
        self._engine, self._encoder, self._sessions, self._idempotency = engine, encoder, sessions, idempotency
        self._session, self._prompt, self._request = session, prompt, request
        self._setup = prompt.updated(session.setup)
        if request.state is not None:
            self._setup = replace(self._setup, state=request.state)
        self._visible_setup = prompt.visible(self._setup)
        self._kept = turns_kept(session, request.session_turn)  # how many turns come before this one
        if prompt.begins_with_tool_result and self._follows_tool_result():
            # The template joins results in a row, and the state has read the end of the earlier ones' turn.
            raise RequestError("the results of a reply's tool calls must come together, in one turn", "messages")
        self._alternatives, self._place = self._kept_alternatives()
        self._history: TokenizedHistory | None = None
        self._base = self._stored_bookmark() or self._load_history().marks[-1]

    @property
    def prompt_tokens(self) -> int:
        return self._base.tokens + len(self._prompt.token_ids)

    def engine_request(self) -> EngineRequest:
        """Make the request that reads what is new, and generates the turn's reply."""
        sampling, score_prompt = self._prompt.sampling, self._request.score_prompt
        request = self._from_base(array("I", self._base.unread) + self._prompt.token_ids, sampling)
        if self._history or score_prompt or sampling.repetition_penalty != 1:  # those two need every token
            return replace(self.with_history(request), score_prompt=score_prompt)
        return request

    def with_history(self, request: EngineRequest) -> EngineRequest:
        """Return the same request from the session's first token on."""
        new = request.prompt[len(self._base.unread) :]
        token_ids, marks = self._history or self._load_history()
        self._base = marks[-1]  # the log is the truth, should an imported bookmark have been false
        checkpoints = self._checkpoints()
        resume = (*turn_ends(self._session, marks), *checkpoints)
        prompt = array("I", token_ids) + array("I", new)
        return replace(request, prompt=prompt, offset=0, resume=resume, save=checkpoints)

    def claim(self) -> None:
        """Keep other turns out of the session, or raise `SessionConflict`."""
        self._sessions.claim(self._session.key, self)

    def release(self) -> None:
        self._sessions.release(self._session.key, self)

    def commit(self, reply: Reply) -> Future[None] | None:
        """Queue the turn for the log. The session is released before the future is done."""
        cut_off = _cut_off(reply) if self._request.keep_partial else None
        if not reply.finish_reason:  # a repeated request is told that the reply ran out
            reply = copy.copy(reply)
            reply.finish_reason = "length"
        turn, token_ids = self._record(reply)
        if cut_off or self._alternatives:
            turn = replace(turn, cut_off=cut_off, alternatives=self._alternatives, place=self._place)
        attempt = self._request.attempt
        receipt = attempt.receipt(reply) if attempt else None
        has_key = bool(receipt and receipt.key)  # then the turn keeps the receipt, and otherwise the session does
        session = self._session.next(
            setup=self._setup,
            turns=self._kept + 1,
            title=self._session.title if self._kept else title_of(turn),
            mark=turn.mark,
            receipt=None if has_key else receipt,
        )
        if has_key:
            turn = replace(turn, receipt=receipt)
        if attempt and self._idempotency:
            self._idempotency.committing(session, attempt)
        commit = Commit(session, [turn], shortens=self._kept < self._session.turns)
        return self._sessions.submit(commit, partial(self._after_commit, session, token_ids))

    def _after_commit(self, session: Session, token_ids: list[int], written: bool) -> None:
        if written:
            if self._request.attempt and self._idempotency:
                self._idempotency.committed(session.key, self._request.attempt)
            self._save_state(session, token_ids)
        self.release()

    def _record(self, reply: Reply) -> tuple[Turn, list[int]]:
        """Return the turn for the log, and the tokens that a later reading of it gives."""
        thread_offload.charge(len(self._prompt.token_ids) + len(reply.token_ids))
        turn, token_ids = self._prompt.record(reply)
        return replace(turn, mark=self._encoder.advance(self._base, self._visible_setup, token_ids)), token_ids

    def _save_state(self, session: Session, token_ids: list[int]) -> None:
        """Read the recorded reply from the checkpoint, in the background. The next turn waits for that state.

        The state that generated the reply will not do: it has read the thought and part of the stop text, and a
        recurrent state cannot be rewound.
        """
        assert session.mark
        unread = [*self._base.unread, *token_ids][: session.mark.position - self._base.position]
        request = self._from_base(unread, PREFILL_ONLY)
        save = [session.state_ref(session.mark)]
        if self._request.keep_alternatives:
            save.append(session.branch_point(session.mark))
        request = replace(request, save=tuple(save), owner=self._request.owner)
        with contextlib.suppress(EngineError):  # the turn is safe in the log
            self._engine.submit(request, lambda update: None)
        if not request.offset:  # it needs no earlier state, so it would succeed after an erase
            self._sessions.erase_orphaned_states(session)

    def _from_base(self, token_ids: Sequence[int], sampling: Sampling) -> EngineRequest:
        checkpoints = self._checkpoints()
        resume = (self._session.state_ref(self._base), *checkpoints)
        if self._request.keep_alternatives:
            resume += (self._session.branch_point(self._base),)
        initial = self._encoder.initial(self._setup.state)
        return EngineRequest(token_ids, sampling, self._base.position, resume, checkpoints, initial)

    def _checkpoints(self) -> tuple[StateRef, ...]:
        """Name the state after the new messages, before the reply.

        Where alternatives are kept, a regenerated reply will resume from that, and an edit of the last message from
        the state before that message.
        """
        end = self._prompt.checkpoint
        if not self._request.keep_alternatives:
            return (self._session.state_ref(self._mark_after(end), durable=False),)
        last_message = [start for start in self._prompt.boundaries[-2:-1] if 0 < start < end]
        return tuple(self._session.branch_point(self._mark_after(tokens)) for tokens in (*last_message, end))

    def _mark_after(self, new_tokens: int) -> Bookmark:
        return self._encoder.advance(self._base, self._visible_setup, self._prompt.token_ids[:new_tokens])

    def _kept_alternatives(self) -> tuple[Sequence[Branch], int]:
        """Return the alternatives that the new turn will hold, and its place among them."""
        if not self._request.keep_alternatives or self._kept == self._session.turns:
            return (), 0
        replaced = self._sessions.turns(self._session, self._kept, self._session.turns)
        if len(replaced) == 1 and self._continues(replaced[0]):
            return replaced[0].alternatives, replaced[0].place
        branches = all_branches(replaced)
        check_size(branches, "keep_alternatives")
        return branches, len(branches)

    def _continues(self, turn: Turn) -> bool:
        """Whether the request repeats a turn, reply included. The new turn then has all of it, and only adds text."""
        _, messages = split_system(self._request.messages or ())
        return bool(messages) and [message.to_json() for message in messages] == list(turn.messages)

    def _stored_bookmark(self) -> Bookmark | None:
        """Return where the kept turns end, unless another template, setup or vocabulary made that bookmark."""
        if not self._kept:
            return self._encoder.origin(self._visible_setup)
        follows_last = self._kept == self._session.turns
        mark = self._session.mark if follows_last else self._kept_turns(self._kept - 1)[0].mark
        return mark if mark and self._encoder.is_current(mark, self._visible_setup) else None

    def _follows_tool_result(self) -> bool:
        messages = self._kept_turns(self._kept - 1)[0].messages if self._kept else ()
        return bool(messages) and messages[-1]["role"] == "tool"

    def _load_history(self) -> TokenizedHistory:
        self._history = self._encoder.replay(self._visible_setup, self._kept_turns(0) if self._kept else ())
        return self._history

    def _kept_turns(self, start: int) -> Sequence[Turn]:
        return self._sessions.turns(self._session, start, self._kept)


def _cut_off(reply: Reply) -> CutOff | None:
    if reply.finish_reason is None:
        return "interrupted"
    return "length" if reply.finish_reason == "length" else None


class PendingResponse(PendingTurn):
    """A turn of a chain of stored responses."""

    def __init__(
        self,
        engine: Engine,
        encoder: HistoryEncoder,
        sessions: SessionManager,
        chain: Session,
        prompt: TokenizedPrompt,
        request: GenerationRequest,
        response: NewResponse,
    ) -> None:
        self._response = response
        super().__init__(engine, encoder, sessions, chain, prompt, replace(request, session_turn=response.number))

    def claim(self) -> None:
        """Do nothing: `NewResponse` has settled who extends the chain."""

    def commit(self, reply: Reply) -> None:
        """Store the response, if it is to be stored. This blocks, since it may have to copy a chain."""
        if self._response.note:
            thread_offload.leave_event_loop()
            turn, token_ids = self._record(reply)
            turn = replace(turn, note={**self._response.note(reply), "id": self._response.id})
            chain = store_response(self._sessions, self._response, replace(self._session, setup=self._setup), turn)
            self._save_state(chain, token_ids)

    def _kept_turns(self, start: int) -> Sequence[Turn]:
        return history_of(self._sessions, self._response, start)

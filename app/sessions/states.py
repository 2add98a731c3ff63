"""The states of sessions, as far as managing sessions goes: in their files, and in an engine if one is loaded."""

import contextlib
import dataclasses
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

from rwkv7 import thread_offload
from rwkv7.chat.messages import parse_messages
from rwkv7.chat.tools import parse_tools
from rwkv7.engine.client import Engine
from rwkv7.engine.messages import EngineRequest
from rwkv7.errors import EngineError, PromptTooLong
from rwkv7.sampling_params import PREFILL_ONLY
from rwkv7.sessions.errors import StoreError, UnknownState
from rwkv7.sessions.history import HistoryEncoder
from rwkv7.sessions.records import Bookmark, Session, SessionLog, branch_group
from rwkv7.states.file import StoredState
from rwkv7.states.file_store import StateStore
from rwkv7.states.state_ref import StateRef
from rwkv7.weights.tokenizer import TooManyTokens

logger = logging.getLogger(__name__)

_LOOKBACK = 32  # turns whose states may still be cached
_COPY_SECONDS = 1  # to wait for a copy, which needs a free slot; after that it goes on in the background


def turn_ends(session: Session, marks: Sequence[Bookmark]) -> tuple[StateRef, ...]:
    """Where a reading of the whole history might resume."""
    latest = [mark for mark in marks[-_LOOKBACK:] if mark.position]
    return (*map(session.state_ref, latest), *map(session.branch_point, latest))


class OfflineStates:
    """What can be done without a model."""

    def __init__(self, location: str | None) -> None:
        # Only an engine knows the budget, and trims.
        self._folder = StateStore(location, sys.maxsize) if location else None
        self._failing = False

    def close(self) -> None:
        if self._folder:
            self._folder.close()

    def open(self, group: str) -> None:
        """Allow files to be written for a group."""
        if self._folder:
            if self._folder.url:
                thread_offload.leave_event_loop()
            with self._optional():
                self._folder.open_group(group)

    def erase(self, group: str, *, wait: bool = True) -> None:
        """`wait` is for an engine, whose step may take a CPU many seconds."""
        if self._folder:
            with _explained():
                self._folder.erase(group)

    def copy(self, source: Session, target: Session) -> None:
        """Give `target` the state at its mark, if `source` has that cached."""

    def take(self, log: SessionLog) -> tuple[SessionLog, StoredState | None]:
        """The log with its last state."""
        mark = log.session.mark
        return log, self._folder.read(log.session.state_ref(mark)) if self._folder and mark and mark.position else None

    def check_length(self, log: SessionLog, max_tokens: int) -> None:
        """Refuse a log with more tokens, before `adopt` holds them all in memory. Without a model it reads none."""

    def adopt(self, log: SessionLog, state: StoredState | None) -> SessionLog:
        """Keep an imported state where it can be of use, and return the log to commit."""
        session = log.session
        if self._folder and session.mark and state:  # an engine checks its weights and sizes when it reads the file
            with self._optional():
                self._folder.write(session.state_ref(session.mark), state)
        return _with_marks(log, [turn.with_outdated_mark().mark for turn in log.turns])  # so no false state is found

    @contextlib.contextmanager
    def _optional(self) -> Iterator[None]:
        """The log is the truth, so a turn does not fail for want of a file."""
        try:
            yield
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning("Cannot write state files (%s): their histories will be read again when needed", error)
            self._failing = True


class LiveStates(OfflineStates):
    def __init__(
        self, location: str | None, engine: Engine, reader: HistoryEncoder, forget: Callable[[str], None]
    ) -> None:
        """`forget` drops whatever else is kept of a group."""
        super().__init__(location)
        self._engine = engine
        self._reader = reader
        self._forget = forget

    def erase(self, group: str, *, wait: bool = True) -> None:
        self._forget(group)
        super().erase(group)
        with contextlib.suppress(EngineError), _explained():  # an engine that has stopped holds nothing
            self._engine.forget(branch_group(group), wait=False)
            self._engine.forget(group, wait=wait)

    def copy(self, source: Session, target: Session) -> None:
        mark = target.mark
        if mark and mark.position:
            resume = (source.state_ref(mark), source.branch_point(mark))
            self._run(EngineRequest((), PREFILL_ONLY, mark.position, resume, (target.state_ref(mark),)), _COPY_SECONDS)

    def take(self, log: SessionLog) -> tuple[SessionLog, StoredState | None]:
        reader = self._reader.for_request(log.session.key.owner)
        try:
            log, token_ids = self._marked(log, reader)
        except UnknownState:
            return super().take(log)
        session, mark = log.session, log.session.mark
        if not (mark and mark.position):
            return log, None
        # Not durable: a turn may commit meanwhile, and its file is the one to keep.
        saved = session.state_ref(mark, durable=False)
        try:
            if state := self._engine.read_state(saved):  # unlike a request, this needs no free slot
                return log, state
            resume = turn_ends(session, [turn.mark for turn in log.turns if turn.mark])
            initial = reader.initial(session.setup.state)
            self._run(
                EngineRequest(token_ids[: mark.position], PREFILL_ONLY, resume=resume, save=(saved,), initial=initial)
            )
            return log, self._engine.read_state(saved)
        except EngineError:  # the log can be rescued all the same
            return log, None

    def check_length(self, log: SessionLog, max_tokens: int) -> None:
        setup, template, left = log.session.setup, self._reader.template, max_tokens
        texts = [template.head(setup.system, parse_tools(list(setup.tools)))]
        for turn in log.turns:
            texts += template.turns(parse_messages(turn.messages)) if turn.messages else [turn.text]
        try:
            for text in texts:
                left -= len(self._reader.encode(text, left))
        except TooManyTokens:
            raise PromptTooLong(
                f"the session has more tokens than the limit of {max_tokens} (--max-request-tokens); "
                "`rwkv7 sessions import` has no limit"
            ) from None

    def adopt(self, log: SessionLog, state: StoredState | None) -> SessionLog:
        try:
            marked, _ = self._marked(log, self._reader.for_request(log.session.key.owner))
        except UnknownState:
            return super().adopt(log, state)
        claimed, mark = log.session.mark, marked.session.mark
        # Other weights, or another reading of the log, make the state useless but leave the conversation whole.
        if state and mark and claimed and claimed.name == mark.name and state.fingerprint == self._engine.fingerprint:
            self._engine.write_state(marked.session.state_ref(mark), state)
        return marked

    def _marked(self, log: SessionLog, reader: HistoryEncoder) -> tuple[SessionLog, list[int]]:
        """The log with this model's marks, and its tokens."""
        token_ids, (_, *marks) = reader.replay(log.session.setup, log.turns)
        return _with_marks(log, marks), token_ids

    def _run(self, request: EngineRequest, timeout: float | None = None) -> None:
        """If it fails, there is a miss later."""
        ended = threading.Event()
        with contextlib.suppress(EngineError):
            self._engine.submit(request, lambda update: ended.set())
            ended.wait(timeout)


def _with_marks(log: SessionLog, marks: Sequence[Bookmark | None]) -> SessionLog:
    turns = [dataclasses.replace(turn, mark=mark) for turn, mark in zip(log.turns, marks, strict=True)]
    return SessionLog(dataclasses.replace(log.session, mark=marks[-1] if marks else None), turns)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """The message names no path, since a server's clients read it."""
    try:
        yield
    except OSError as error:
        raise StoreError(f"The state files cannot be erased ({error.strerror}). Try again.") from error

"""Telling a repeated request from a new one, so that a turn happens once."""

import contextlib
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from rwkv7.chat.reply import Reply
from rwkv7.errors import RequestError
from rwkv7.sessions.errors import StoreError
from rwkv7.sessions.recorded_reply import RecordedReply, record
from rwkv7.sessions.records import Key, Receipt, Session
from rwkv7.sessions.stores.base import Store

RETRY_SECONDS = 60  # how soon after a turn a retry without a key must come
_REMEMBER_SECONDS = 3600  # a first attempt: longer than a client goes on retrying it
_REMEMBER_MOST = 100_000


@dataclass(frozen=True, eq=False)
class Attempt:
    """One sending of a request."""

    request: str  # a hash of it
    key: str | None = None  # a hash of its idempotency key
    is_retry: bool = False  # by the client's word

    def receipt(self, reply: Reply) -> Receipt:
        return Receipt(self.request, record(reply), self.key, self.is_retry)


class _Unanswered(NamedTuple):
    attempt: Attempt
    since: float
    commits_at: float | None = None  # `Session.updated` of its turn, which a retry may see before `committed` is called

    def is_answered_in(self, session: Session, receipt: Receipt) -> bool:
        return session.updated == self.commits_at or (receipt.by_retry and session.updated >= self.since)


class Idempotency:
    """Finds the stored reply to a request that is sent again.

    Without a key, a retry may belong to the last turn or to a later call with the same words that never became one.
    So the latest first attempt of each request is remembered until it, or a retry, commits.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._unanswered: OrderedDict[tuple[Key, str], _Unanswered] = OrderedDict()

    def arrive(self, key: Key, attempt: Attempt) -> None:
        """Remember a first attempt. Call this before anything can refuse it."""
        if attempt.key or attempt.is_retry:
            return
        now, unanswered = time.time(), self._unanswered
        with self._lock:
            unanswered[key, attempt.request] = _Unanswered(attempt, now)
            unanswered.move_to_end((key, attempt.request))
            while len(unanswered) > _REMEMBER_MOST or next(iter(unanswered.values())).since < now - _REMEMBER_SECONDS:
                unanswered.popitem(last=False)

    def earlier_reply(self, session: Session, attempt: Attempt) -> Reply | None:
        """The reply to this request, if it has been answered before."""
        if attempt.key:
            receipt = self._store.receipt(session, attempt.key)
            if receipt and receipt.request != attempt.request:
                raise RequestError("this Idempotency-Key was used for another request", "Idempotency-Key")
            return RecordedReply(receipt.reply) if receipt else None
        receipt = session.receipt
        if not receipt or receipt.request != attempt.request or time.time() - session.updated > RETRY_SECONDS:
            return None
        if attempt.is_retry:
            first = self._unanswered.get((session.key, attempt.request))
            return RecordedReply(receipt.reply) if not first or first.is_answered_in(session, receipt) else None
        # The user has said the same again. Its retry may reach another process, or this one after a restart.
        with contextlib.suppress(StoreError):
            self._store.drop_receipt(session)
        return None

    def committing(self, session: Session, attempt: Attempt) -> None:
        """Note which commit answers the attempt. Call this before the store is given `session`."""
        with self._lock:
            first = self._unanswered.get((session.key, attempt.request))
            if first and attempt is first.attempt:
                self._unanswered[session.key, attempt.request] = first._replace(commits_at=session.updated)

    def committed(self, key: Key, attempt: Attempt) -> None:
        """Forget the first attempt, which has been answered."""
        with self._lock:
            first = self._unanswered.get((key, attempt.request))
            if first and (attempt.is_retry or attempt is first.attempt):
                del self._unanswered[key, attempt.request]

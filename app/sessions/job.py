"""One call from a front end, from its submission to its last token."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from rwkv7.chat.reply import Reply
from rwkv7.engine.engine import Engine
from rwkv7.engine.errors import EngineError
from rwkv7.engine.messages import Request, Update
from rwkv7.sessions.writer import Writer


class Job:
    """The engine requests of one call, and their replies. With a `writer`, its one reply becomes a session's turn.

    Blocking callers use `wait` or `stream`. An event loop takes their steps itself: `start`, `collect` after each
    wake-up until `done`, `commit`, and in every case `close`.
    """

    def __init__(
        self, engine: Engine, requests: Sequence[Request], replies: Sequence[Reply], writer: Writer | None = None
    ) -> None:
        self.replies = replies
        self._engine = engine
        self._requests = requests
        self._writer = writer
        self._running: dict[int, Reply] = {}
        self._updates: deque[Update] = deque()

    @property
    def done(self) -> bool:
        return not self._running

    @property
    def in_session(self) -> bool:
        return self._writer is not None

    def start(self, wake: Callable[[], None], *, streaming: bool) -> None:
        """Submit the requests. An engine thread calls `wake` when there is something to collect."""
        append = self._updates.append
        every_token = streaming or any(reply.stops_itself for reply in self.replies)

        def deliver(update: Update) -> None:
            append(update)
            if every_token or update.finish_reason or update.error is not None:
                wake()

        if self._writer:
            self._writer.claim()
        self._running = dict(zip(self._engine.submit_all(self._requests, deliver), self.replies, strict=True))

    def collect(self) -> list[Reply]:
        """Apply the updates that have arrived, and return the replies that they changed."""
        changed = {}
        while self._updates:
            update = self._updates.popleft()
            if (reply := self._running.get(update.request_id)) is None:
                continue  # sent before the engine heard that the reply had stopped itself
            if update.error is not None:
                raise EngineError(update.error)
            reply.add(update)
            changed[update.request_id] = reply
            if reply.finish_reason:
                del self._running[update.request_id]
                if not update.finish_reason:
                    self._engine.cancel(update.request_id)
        return list(changed.values())

    def commit(self) -> None:
        """Record the finished turn. Do it before showing the reply's end, so that no acknowledged turn is missing."""
        if self._writer:
            self._writer.commit(self.replies[0])

    def close(self) -> None:
        """Cancel what is still running, and let the next writer into the session."""
        while self._running:
            self._engine.cancel(self._running.popitem()[0])
        if self._writer:
            self._writer.release()

    def wait(self) -> Sequence[Reply]:
        """Run to the end."""
        for _ in self._run(streaming=False):
            pass
        return self.replies

    def stream(self) -> Generator[str, None, None]:
        """Run a job of one reply, yielding its text as it comes. Closing the iterator cancels the job."""
        with closing(self._run(streaming=True)) as changes:
            for reply in changes:
                if text := reply.take_text():
                    yield text

    def _run(self, *, streaming: bool) -> Generator[Reply, None, None]:
        arrived = threading.Event()
        with closing(self):
            self.start(arrived.set, streaming=streaming)
            while not self.done:
                arrived.wait()
                arrived.clear()
                changed = self.collect()
                if self.done:
                    self.commit()
                yield from changed

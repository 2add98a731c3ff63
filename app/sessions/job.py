"""One call from a front end, from its submission to its last token."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from rwkv7.chat.reply import Reply
from rwkv7.engine.engine import Deliver, Engine
from rwkv7.engine.errors import EngineError
from rwkv7.engine.messages import STATE_MISSING, Request, Update
from rwkv7.sessions.writer import Writer

Leg = tuple[Reply, Request]  # a reply may take several requests, one after another


class Job:
    """The engine requests of one call, and their replies. With a `writer`, its one reply becomes a session's turn.

    Blocking callers use `wait` or `stream`. An event loop takes their steps itself: `start`; after each wake-up
    `collect`, and `proceed` on a thread if it is `blocked`, until `done`; and in every case `close`.
    Only a job with a writer is ever blocked.
    """

    def __init__(
        self, engine: Engine, requests: Sequence[Request], replies: Sequence[Reply], writer: Writer | None = None
    ) -> None:
        self.replies = replies
        self.prompt_size = sum(len(request.prompt) for request in requests)  # what `start` takes time for
        self.blocked = False
        self._engine = engine
        self._requests = requests
        self._writer = writer
        self._running: dict[int, Leg] = {}
        self._missed: Leg | None = None
        self._updates: deque[Update] = deque()
        self._deliver: Deliver = self._updates.append
        self._closed = False

    @property
    def done(self) -> bool:
        return not (self._running or self.blocked)

    def progress(self) -> tuple[int, int]:
        """How many tokens of the first prompt have been read, and how many it has. Any thread may ask."""
        first = self.replies[0]
        if first.token_ids or first.finish_reason:
            return first.prompt_tokens, first.prompt_tokens
        running = [request_id for request_id, (reply, _) in self._running.copy().items() if reply is first]
        return max(map(self._engine.progress, running), default=0), first.prompt_tokens

    def start(self, wake: Callable[[], None], *, streaming: bool) -> None:
        """Submit the requests. An engine thread calls `wake` when there is something to collect."""
        append = self._updates.append
        every_token = streaming or any(reply.stops_itself for reply in self.replies)

        def deliver(update: Update) -> None:
            append(update)
            if every_token or update.finish_reason or update.error is not None:
                wake()

        self._deliver = deliver
        if self._writer:
            self._writer.claim()
        self._submit(list(zip(self.replies, self._requests, strict=True)))

    def collect(self) -> list[Reply]:
        """Apply the updates that have arrived, and return the replies that they changed."""
        changed = {}
        while self._updates:
            update = self._updates.popleft()
            if (leg := self._running.get(update.request_id)) is None:
                continue  # sent before the engine heard that the reply had stopped itself
            if update.error is not None:
                if not (update.error == STATE_MISSING and self._writer and leg[1].offset):
                    raise EngineError(update.error)
                self._missed, self.blocked = self._running.pop(update.request_id), True
                continue
            changed[update.request_id] = reply = leg[0]
            reply.add(update)
            if reply.finish_reason:
                del self._running[update.request_id]
                if not update.finish_reason:
                    self._engine.cancel(update.request_id)
                self.blocked = self._writer is not None
        return list(changed.values())

    def proceed(self) -> None:
        """Load the history for a state that is gone, or record the finished turn.

        Do it before showing what `collect` gave, so that no acknowledged turn is missing.
        """
        assert self._writer
        if self._missed:
            (reply, request), self._missed = self._missed, None
            self._submit([(reply, self._writer.with_history(request))])
            reply.prompt_tokens = self._writer.prompt_tokens
        else:
            self._writer.commit(self.replies[0])
        self.blocked = False

    def close(self) -> None:
        """Cancel what is still running, and let the next writer into the session."""
        self._closed = True
        while self._running:
            self._engine.cancel(self._running.popitem()[0])
        if self._writer:
            self._writer.release()

    def wait(self) -> Sequence[Reply]:
        """Run to the end."""
        for _ in self._run():
            pass
        return self.replies

    def stream(self) -> Generator[str, None, None]:
        """Run a job of one reply, yielding its text as it comes. Closing the iterator cancels the job."""
        with closing(self._run()) as changes:
            for reply in changes:
                if text := reply.take_text():
                    yield text

    def _submit(self, legs: Sequence[Leg]) -> None:
        request_ids = self._engine.submit_all([request for _, request in legs], self._deliver)
        self._running.update(zip(request_ids, legs, strict=True))
        if self._closed:  # by another thread, meanwhile
            self.close()

    def _run(self) -> Generator[Reply, None, None]:
        arrived = threading.Event()
        with closing(self):
            # Even a caller that only waits collects every step, so that this work overlaps the device's.
            self.start(lambda: None if arrived.is_set() else arrived.set(), streaming=True)
            while not self.done:
                arrived.wait()
                arrived.clear()
                changed = self.collect()
                if self.blocked:
                    self.proceed()
                yield from changed


class Answered(Job):
    """A repeated request, whose reply is known."""

    def __init__(self, engine: Engine, reply: Reply) -> None:
        super().__init__(engine, (), [reply])
        self._collected = False

    @property
    def done(self) -> bool:
        return self._collected

    def start(self, wake: Callable[[], None], *, streaming: bool) -> None:
        wake()

    def collect(self) -> list[Reply]:
        self._collected = True
        return list(self.replies)

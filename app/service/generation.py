"""One call from a front end, from its submission to its last token."""

import itertools
import threading
from array import array
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace

from rwkv7.chat.reply import FollowUp, Reply
from rwkv7.engine.client import Deliver, Engine
from rwkv7.engine.messages import EngineRequest, Update
from rwkv7.errors import StateMissing
from rwkv7.service.turn import Writer

Leg = tuple[Reply, EngineRequest]  # a reply may take several requests, one after another

INLINE_TOKENS = 8192  # submitting more than this takes an event loop too long

_call_numbers = itertools.count()


class Job:
    """The engine requests of one call, and their replies. With a `writer`, its one reply becomes a session's turn.

    Blocking callers use `wait` or `stream`. An event loop takes their steps itself: `start`; after each wake-up
    `collect`, and `proceed` on a thread if it is `blocked`, until `done`; and in every case `close`.
    If it `can_share_commit`, `begin_commit` may take the place of `proceed`.
    A job is only ever blocked if it has a writer, or a long prompt and a reply with a thought or tool calls.
    """

    def __init__(
        self,
        engine: Engine,
        owner: str,
        requests: Sequence[EngineRequest],
        replies: Sequence[Reply],
        writer: Writer | None = None,
    ) -> None:
        self.replies = replies
        self.requests = requests
        # What `start` takes time and memory for. The choices of a prompt share it.
        self.prompt_size = sum({id(request.prompt): len(request.prompt) for request in requests}.values())
        self._owner, self._number = owner, next(_call_numbers)
        self.blocked = False
        self._engine = engine
        self._writer = writer
        self._running: dict[int, Leg] = {}
        self._missed: Leg | None = None
        self._long_follow_ups: list[Leg] = []
        self._updates: deque[Update] = deque()
        self._deliver: Deliver = self._updates.append
        self._closed = False

    @property
    def done(self) -> bool:
        return not (self._running or self.blocked)

    @property
    def uncollected(self) -> int:
        """How many updates have arrived since the last `collect`."""
        return len(self._updates)

    @property
    def can_share_commit(self) -> bool:
        """Whether all that blocks it is a commit, and one so quick that others can queue behind it."""
        if self._long_follow_ups or self._missed or self.prompt_size > INLINE_TOKENS:
            return False
        return bool(self._writer and self._writer.can_share_commit)

    def progress(self) -> tuple[int, int]:
        """How many tokens of the first prompt have been read, and how many it has. Any thread may ask."""
        first = self.replies[0]
        if first.token_ids or first.finish_reason:
            return first.prompt_tokens, first.prompt_tokens
        running = [request_id for request_id, (reply, _) in self._running.copy().items() if reply is first]
        return max(map(self._engine.progress, running), default=0), first.prompt_tokens

    def start(self, wake: Callable[[], None], *, streaming: bool) -> None:
        """Submit the requests. The engine calls `wake`, from any thread, when there is something to collect."""
        append = self._updates.append
        every_token = streaming or any(reply.stops_itself for reply in self.replies)

        def deliver(update: Update) -> None:
            append(update)
            if every_token or update.finish_reason or update.error is not None:
                wake()

        self._deliver = deliver
        if self._writer:
            self._writer.claim()
        self._submit(list(zip(self.replies, self.requests, strict=True)))

    def collect(self) -> list[Reply]:
        """Apply the updates that have arrived, and return the replies that they changed."""
        changed: dict[Reply, None] = {}
        while self._updates:
            update = self._updates.popleft()
            if (leg := self._running.get(update.request_id)) is None:
                continue  # sent before the engine heard that the reply had stopped itself
            if update.error is not None:
                if not (isinstance(update.error, StateMissing) and self._writer and leg[1].offset):
                    raise update.error
                self._missed, self.blocked = self._running.pop(update.request_id), True
                continue
            changed[reply := leg[0]] = None
            if reply.add(update):
                del self._running[update.request_id]
                if not update.finish_reason:
                    self._engine.cancel(update.request_id)
                if reply.follow_up:
                    self._follow(reply, _following(leg[1], reply.follow_up))
                elif self._writer:
                    self.blocked = True
        return list(changed)

    def proceed(self) -> None:
        """Submit long follow-ups, load the history for a state that is gone, or record the finished turn.

        Do it before showing what `collect` gave, so that no acknowledged turn is missing.
        """
        if self._long_follow_ups:
            legs, self._long_follow_ups = self._long_follow_ups, []
            self._submit(legs)
        elif self._missed and self._writer:
            (reply, request), self._missed = self._missed, None
            self._submit([(reply, self._writer.with_history(request))])
            reply.prompt_tokens = self._writer.prompt_tokens
        else:
            self.begin_commit()()
        self.blocked = False

    def begin_commit(self) -> Callable[[], None]:
        """`proceed` for a finished turn, in two halves. Those that are begun together share a sync of the disk."""
        assert self._writer
        commit = self._writer.begin_commit(self.replies[0])

        def finish() -> None:
            commit()
            self.blocked = False

        return finish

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

    def _follow(self, reply: Reply, request: EngineRequest) -> None:
        if len(request.prompt) > INLINE_TOKENS:
            self._long_follow_ups.append((reply, request))
            self.blocked = True
        else:
            self._submit([(reply, request)])

    def _submit(self, legs: Sequence[Leg]) -> None:
        requests = [
            replace(request, merge=not reply.stops_itself, owner=self._owner, call=self._number)
            for reply, request in legs
        ]
        request_ids = self._engine.submit_all(requests, self._deliver)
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
        super().__init__(engine, "", (), [reply])
        self._collected = False

    @property
    def done(self) -> bool:
        return self._collected

    def start(self, wake: Callable[[], None], *, streaming: bool) -> None:
        wake()

    def collect(self) -> list[Reply]:
        self._collected = True
        return list(self.replies)


def _following(request: EngineRequest, follow_up: FollowUp) -> EngineRequest:
    """The request after `request`. It resumes from the states that one has saved, and keeps its seed."""
    sampling = replace(follow_up.sampling, seed=request.sampling.seed)
    prompt = array("I", request.prompt) + array("I", follow_up.token_ids)
    resume = tuple({*request.resume, *request.save})
    return replace(request, prompt=prompt, sampling=sampling, resume=resume, save=(), score_last=follow_up.score_last)

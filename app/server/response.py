"""Running a job for an HTTP client: as plain ASGI, which is lean and sees a disconnect at any stage."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, Self

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rwkv7.chat.reply import Reply
from rwkv7.errors import EngineError, RequestError
from rwkv7.server.clerk import Clerk
from rwkv7.server.errors import code_of
from rwkv7.server.exchange import Exchange
from rwkv7.server.limits import Gate, Overloaded
from rwkv7.server.protocols.wire import Wire, compact, compact_in_steps
from rwkv7.server.settings import Settings
from rwkv7.server.sweep import Sweep
from rwkv7.service.generation import INLINE_TOKENS, Job
from rwkv7.service.waiters import Waker

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
)
_INLINE_SCORES = 64  # writing the log-probabilities of more tokens than this takes the event loop too long
_SWEEPS_PER_KEEP_ALIVE = 5


class Shared(NamedTuple):
    """What the jobs of one event loop have in common."""

    gate: Gate
    waker: Waker
    clerk: Clerk
    sweep: Sweep

    @classmethod
    def create(cls, settings: Settings) -> Self:
        sweep = Sweep(settings.keep_alive / _SWEEPS_PER_KEEP_ALIVE)
        return cls(Gate(settings.limits, sweep), Waker(), Clerk(), sweep)


class JobRunner:
    """Takes a job's steps in the event loop. If the client leaves, it cancels the job and raises `ClientDisconnect`."""

    def __init__(self, job: Job, shared: Shared, receive: Receive) -> None:
        self.silent_sweeps = 0  # since a stream's last event
        self.cancelled = False  # the job was closed before its end
        self._job = job
        self._clerk = shared.clerk
        self._sweep = shared.sweep
        self._receive = receive
        self._news = asyncio.Event()
        self._wake = shared.waker.setter(self._news)
        self._interruption: Exception | None = None

    def interrupt(self, error: Exception) -> None:
        """Have `advance` raise this."""
        self._interruption = error
        self._news.set()

    async def finish(self) -> None:
        async with self.started(streaming=False):
            while not self._job.done:
                await self.advance()
                self.silent_sweeps = 0

    @asynccontextmanager
    async def started(self, *, streaming: bool) -> AsyncIterator[None]:
        watcher = asyncio.create_task(self._watch())
        try:
            if self._job.prompt_size > INLINE_TOKENS:
                await asyncio.to_thread(self._job.start, self._wake, streaming=streaming)
            else:
                self._job.start(self._wake, streaming=streaming)
            self._sweep.add(self._on_sweep)
            yield
        finally:
            self._sweep.discard(self._on_sweep)
            self._job.close()
            watcher.cancel()

    async def advance(self) -> list[Reply]:
        """Wait for replies to change, or for a keep-alive to be due.

        When the last reply ends, its turn is committed before this returns.
        """
        await self._news.wait()
        self._news.clear()
        if self._interruption:
            raise self._take_interruption()
        changed = (job := self._job).collect()
        if job.blocked:
            await (self._clerk.commit(job) if job.can_share_commit else asyncio.to_thread(job.proceed))
        return changed

    def _on_sweep(self) -> None:
        """Wake a silent request: a stream to send a keep-alive, and any other to collect its updates."""
        self.silent_sweeps += 1
        if self.silent_sweeps < _SWEEPS_PER_KEEP_ALIVE:
            return
        self._wake()
        if self._interruption and self._job.uncollected and not self._job.blocked:
            # Its stream waits for a client that does not read, and so has not come to `advance`.
            self.cancelled = True
            self._job.close()
            self._job.collect()  # which drops the updates of a closed job

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.interrupt(ClientDisconnect())

    def _take_interruption(self) -> Exception:
        # Kept here, it would make a cycle with its traceback, and the whole job would wait for a full collection.
        error, self._interruption = self._interruption, None
        assert error
        return error


class JobResponse(Response):
    """Runs a job and sends its replies.

    An error before the first byte goes to the application's handlers; a later one becomes the stream's last event.
    """

    def __init__(self, job: Job, wire: Wire, shared: Shared, *, stream: bool) -> None:
        super().__init__()
        self._job = job
        self._wire = wire
        self._shared = shared
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        runner, exchange = JobRunner(self._job, self._shared, receive), Exchange.of(scope)
        try:
            with self._shared.gate.holding(self._job, runner.interrupt, exchange, self._wire.echo_size):
                exchange.replies, exchange.n = self._job.replies, self._wire.n
                if self._stream:
                    async with runner.started(streaming=True):
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                        # A task of its own, or each event would resume a dozen layers of the application.
                        await asyncio.create_task(self._send_events(runner, exchange))
                else:
                    await runner.finish()
                    await Response(await self._whole(), media_type="application/json")(scope, receive, send)
        except ClientDisconnect as error:
            exchange.error = code_of(error)

    async def _whole(self) -> str:
        wire, replies = self._wire, self._job.replies
        if wire.slow and _is_much(replies):
            return await asyncio.to_thread(lambda: compact_in_steps(wire.whole(replies)))
        return compact(wire.whole(replies))

    async def _send_events(self, runner: JobRunner, exchange: Exchange) -> None:
        job, wire, advance, send = self._job, self._wire, runner.advance, exchange.send_body
        chunk, slow = wire.chunk, wire.slow
        try:
            events = wire.opening(job.replies)
            # Tokens that arrive while the loop is busy, or the client is slow, share the next event.
            while True:
                if not events and runner.silent_sweeps >= _SWEEPS_PER_KEEP_ALIVE:
                    events = wire.keep_alive()
                if events:
                    runner.silent_sweeps = 0
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
                changed = await advance()
                if exchange.first_token_seconds is None and changed:
                    exchange.note_first_token()
                if slow and _is_much(changed):
                    events = await asyncio.to_thread("".join, map(chunk, changed))
                else:
                    events = "".join(map(chunk, changed))
                if job.done and not runner.cancelled:
                    break
            if slow and _is_much(job.replies):
                events += await asyncio.to_thread(wire.ending, job.replies)
            else:
                events += wire.ending(job.replies)
        except (EngineError, RequestError, Overloaded) as error:
            job.close()  # before the client hears of it and tries again
            events, exchange.error = wire.failure(error), code_of(error)
        await send({"type": "http.response.body", "body": events.encode()})


def _is_much(replies: Sequence[Reply]) -> bool:
    """Some APIs repeat all of a reply's scores at its end."""
    return sum(reply.backlog + (len(reply.scores) if reply.finish_reason else 0) for reply in replies) > _INLINE_SCORES

"""Running a job for an HTTP client: as plain ASGI, which is lean and sees a disconnect at any stage."""

import asyncio
from contextlib import closing

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from rwkv7.chat.reply import Reply
from rwkv7.engine.errors import EngineError, RequestError
from rwkv7.server.errors import describe, json_response
from rwkv7.server.waker import Waker
from rwkv7.server.wire import DONE, Wire, event
from rwkv7.sessions.job import Job

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
)


class JobResponse(Response):
    """Starts a job, sends its replies, and cancels it if the client leaves.

    An error before the first byte goes to the application's handlers; a later one becomes the stream's last event.
    """

    def __init__(self, job: Job, wire: Wire, waker: Waker, *, stream: bool, slow_start: bool) -> None:
        super().__init__()
        self._job = job
        self._wire = wire
        self._stream = stream
        self._slow_start = slow_start
        self._news = asyncio.Event()
        self._wake = waker.setter(self._news)
        self._client_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            with closing(self._job):
                if self._slow_start:
                    await asyncio.to_thread(self._job.start, self._wake, streaming=self._stream)
                else:
                    self._job.start(self._wake, streaming=self._stream)
                if self._stream:
                    await self._send_events(send)
                    return
                while not self._job.done:
                    await self._advance()
            await json_response(self._wire.whole(self._job.replies))(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            watcher.cancel()

    async def _send_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        job, chunk = self._job, self._wire.chunk
        try:
            # Tokens that arrive while the loop is busy, or the client is slow, share the next event.
            while True:
                events = "".join(map(chunk, await self._advance()))
                if job.done:
                    break
                if events:
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
            events += self._wire.ending(job.replies)
        except (EngineError, RequestError) as error:
            job.close()  # before the client hears of it and tries again
            events = event(describe(error)[1]) + DONE
        await send({"type": "http.response.body", "body": events.encode()})

    async def _advance(self) -> list[Reply]:
        """Wait for replies to change. When the last one ends, its turn is committed before this returns."""
        await self._news.wait()
        self._news.clear()
        if self._client_left:
            raise ClientDisconnect
        changed = self._job.collect()
        if self._job.done and self._job.in_session:
            await asyncio.to_thread(self._job.commit)
        return changed

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._news.set()

"""Running a generation for an HTTP client, and sending its replies whole or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rwkv7 import thread_offload
from rwkv7.chat.reply import Reply
from rwkv7.errors import EngineError, RequestError
from rwkv7.server.errors import ClientLeft, code_of
from rwkv7.server.limits.admission import TICKS_PER_KEEP_ALIVE, AdmissionControl, QueueEntry
from rwkv7.server.protocols.writer import ResponseWriter, compact, compact_in_steps
from rwkv7.server.request_record import RequestRecord
from rwkv7.service.generation import Generation

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
)
_PROGRESS_SECONDS = 0.5
_SCORE_COST = 128  # writing a token's log-probabilities takes as long as tokenising this many characters


@asynccontextmanager
async def running(
    generation: Generation, admission: AdmissionControl, record: RequestRecord, receive: Receive, echo_size: int = 0
) -> AsyncIterator[QueueEntry]:
    """Admit and start a generation. If the client leaves, its next round raises `ClientLeft`."""
    record.note_prepared()
    entry = admission.admit(generation, record.owner or "", echo_size)
    record.replies = generation.replies
    watcher = asyncio.create_task(_watch_for_disconnect(receive, generation))
    try:
        async with generation:
            yield entry
    finally:
        watcher.cancel()
        admission.release(generation)


async def _watch_for_disconnect(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    if not generation.done:  # the end of the response is reported as a disconnect too
        generation.interrupt(ClientLeft("the client has closed the connection"))


class GenerationResponse(Response):
    """Runs a generation and sends its replies.

    An error before the first byte is answered by the middleware. A later one becomes the stream's last event.
    """

    def __init__(
        self, generation: Generation, writer: ResponseWriter, admission: AdmissionControl, *, stream: bool
    ) -> None:
        super().__init__()
        self._generation = generation
        self._writer = writer
        self._admission = admission
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord.of(scope)
        record.n = self._writer.n
        async with running(self._generation, self._admission, record, receive, self._writer.echo_size) as entry:
            if self._stream:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                # A task of its own, or each event would resume every layer of the application.
                await asyncio.create_task(self._send_events(entry, record))
            else:
                async for _ in self._generation:
                    entry.silent_ticks = 0
                await Response(await thread_offload.run(self._whole), media_type="application/json")(
                    scope, receive, send
                )

    async def _send_events(self, entry: QueueEntry, record: RequestRecord) -> None:
        generation, writer, send = self._generation, self._writer, record.send_directly
        try:
            events = writer.opening(generation.replies)
            # Tokens that arrive while the loop is busy, or the client is slow, share the next event.
            while not generation.done:
                if not events:
                    events = self._fill_silence(entry, record)
                if events:
                    entry.silent_ticks = 0
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
                changed = await anext(generation)
                if record.first_token_seconds is None and changed:
                    record.note_first_token()
                if writer.has_scores:
                    events = await thread_offload.run(self._scored_chunks, changed)
                else:
                    events = "".join(map(writer.chunk, changed))
            events += await thread_offload.run(self._ending)
        except (EngineError, RequestError) as error:
            generation.close()  # before the client hears of it and tries again
            record.error = code_of(error)
            events = writer.failure(error)
        await send({"type": "http.response.body", "body": events.encode()})

    def _fill_silence(self, entry: QueueEntry, record: RequestRecord) -> str:
        """Return the prompt's progress or a keep-alive, if either is due."""
        if self._writer.reports_progress and record.first_token_seconds is None:
            asyncio.get_running_loop().call_later(_PROGRESS_SECONDS, self._generation.wake)
            return self._writer.progress(*self._generation.progress())
        return self._writer.keep_alive() if entry.silent_ticks >= TICKS_PER_KEEP_ALIVE else ""

    def _whole(self) -> str:
        self._charge(self._generation.replies)
        encode = compact_in_steps if self._writer.has_scores else compact
        return encode(self._writer.whole(self._generation.replies))

    def _scored_chunks(self, replies: Sequence[Reply]) -> str:
        self._charge(replies)
        return "".join(map(self._writer.chunk, replies))

    def _ending(self) -> str:
        self._charge(self._generation.replies)
        return self._writer.ending(self._generation.replies)

    def _charge(self, replies: Sequence[Reply]) -> None:
        if self._writer.has_scores:
            # Some APIs repeat all of a reply's scores at its end.
            scores = sum(reply.backlog + (len(reply.scores) if reply.finish_reason else 0) for reply in replies)
            thread_offload.charge(scores * _SCORE_COST)

"""Sending a generation to an HTTP client: as plain ASGI, which is lean and sees a disconnect at any stage."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, Self

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rwkv7 import offload
from rwkv7.chat.reply import Reply
from rwkv7.errors import EngineError, RequestError
from rwkv7.server.errors import code_of
from rwkv7.server.exchange import Exchange
from rwkv7.server.limits import Gate, Overloaded
from rwkv7.server.protocols.wire import Wire, compact, compact_in_steps
from rwkv7.server.settings import Settings
from rwkv7.server.sweep import Sweep
from rwkv7.service.generation import Generation

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
)
_SCORE_COST = 128  # writing a token's log-probabilities takes as long as tokenising this many characters
_SWEEPS_PER_KEEP_ALIVE = 5


class Shared(NamedTuple):
    """What the requests of one event loop have in common."""

    gate: Gate
    sweep: Sweep

    @classmethod
    def create(cls, settings: Settings) -> Self:
        sweep = Sweep(settings.keep_alive / _SWEEPS_PER_KEEP_ALIVE)
        return cls(Gate(settings.limits, sweep), sweep)


class Silence:
    """Wakes a generation whose client has heard nothing for a while: for a keep-alive, or to apply its updates."""

    def __init__(self, generation: Generation) -> None:
        self.sweeps = 0
        self._generation = generation

    @property
    def is_long(self) -> bool:
        return self.sweeps >= _SWEEPS_PER_KEEP_ALIVE

    def on_sweep(self) -> None:
        self.sweeps += 1
        if self.is_long:
            self._generation.wake()


@asynccontextmanager
async def running(
    generation: Generation, shared: Shared, exchange: Exchange, receive: Receive, echo_size: int = 0
) -> AsyncIterator[Silence]:
    """Admit and start a generation. If the client leaves, its next round raises `ClientDisconnect`."""
    with shared.gate.holding(generation, exchange, echo_size):
        exchange.replies = generation.replies
        silence, watcher = Silence(generation), asyncio.create_task(_watch(receive, generation))
        try:
            async with generation:
                shared.sweep.add(silence.on_sweep)
                yield silence
        finally:
            shared.sweep.discard(silence.on_sweep)
            watcher.cancel()


async def _watch(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.interrupt(ClientDisconnect())


class GenerationResponse(Response):
    """Runs a generation and sends its replies.

    An error before the first byte goes to the application's handlers; a later one becomes the stream's last event.
    """

    def __init__(self, generation: Generation, wire: Wire, shared: Shared, *, stream: bool) -> None:
        super().__init__()
        self._generation = generation
        self._wire = wire
        self._shared = shared
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange.of(scope)
        exchange.n = self._wire.n
        try:
            async with running(self._generation, self._shared, exchange, receive, self._wire.echo_size) as silence:
                if self._stream:
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    # A task of its own, or each event would resume a dozen layers of the application.
                    await asyncio.create_task(self._send_events(silence, exchange))
                    return
                async for _ in self._generation:
                    silence.sweeps = 0
                await Response(await offload.run(self._whole), media_type="application/json")(scope, receive, send)
        except ClientDisconnect as error:
            exchange.error = code_of(error)

    async def _send_events(self, silence: Silence, exchange: Exchange) -> None:
        generation, wire, send = self._generation, self._wire, exchange.send_body
        try:
            events = wire.opening(generation.replies)
            # Tokens that arrive while the loop is busy, or the client is slow, share the next event.
            while not generation.done:
                if not events and silence.is_long:
                    events = wire.keep_alive()
                if events:
                    silence.sweeps = 0
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
                changed = await anext(generation)
                if exchange.first_token_seconds is None and changed:
                    exchange.note_first_token()
                if wire.has_scores:
                    events = await offload.run(self._scored_chunks, changed)
                else:
                    events = "".join(map(wire.chunk, changed))
            events += await offload.run(self._ending)
        except (EngineError, RequestError, Overloaded) as error:
            generation.close()  # before the client hears of it and tries again
            events, exchange.error = wire.failure(error), code_of(error)
        await send({"type": "http.response.body", "body": events.encode()})

    def _whole(self) -> str:
        self._charge(self._generation.replies)
        encode = compact_in_steps if self._wire.has_scores else compact
        return encode(self._wire.whole(self._generation.replies))

    def _scored_chunks(self, replies: Sequence[Reply]) -> str:
        self._charge(replies)
        return "".join(map(self._wire.chunk, replies))

    def _ending(self) -> str:
        self._charge(self._generation.replies)
        return self._wire.ending(self._generation.replies)

    def _charge(self, replies: Sequence[Reply]) -> None:
        if self._wire.has_scores:
            # Some APIs repeat all of a reply's scores at its end.
            scores = sum(reply.backlog + (len(reply.scores) if reply.finish_reason else 0) for reply in replies)
            offload.charge(scores * _SCORE_COST)

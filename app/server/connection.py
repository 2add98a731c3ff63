"""uvicorn's HTTP connection, with bounds on a client's silence, on its headers and on what it leaves unread."""

import asyncio
import sys
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_ARRIVAL_SECONDS = 1
_CHECKS = 4  # in each timeout


class Unsent:
    """Bounds the bytes that all connections hold for clients that read slowly or not at all."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._sizes: dict[asyncio.Transport, int] = {}  # when each fell behind
        self._total = 0

    def add(self, transport: asyncio.Transport) -> None:
        """Count a connection that has fallen behind. To make room, drop the others that are furthest behind."""
        size = transport.get_write_buffer_size()
        while self._sizes and self._total + size > self._limit:
            furthest = max(self._sizes, key=self._sizes.__getitem__)
            self.discard(furthest)
            furthest.abort()
        self._sizes[transport] = size
        self._total += size

    def discard(self, transport: asyncio.Transport) -> None:
        self._total -= self._sizes.pop(transport, 0)


class Connection(HttpToolsProtocol):
    """Is dropped if its client stops sending its request, or stops reading the response. That cancels the request.

    Nothing is done for each write: a timer looks at what has moved since it last did.
    """

    def __init__(self, *args: Any, client_timeout: float, max_headers: int, unsent: Unsent, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._interval = client_timeout / _CHECKS
        self._max_headers = max_headers
        self._unsent = unsent
        self._receiving = True
        self._head_size = 0  # all since the last piece of a body, as more headers may follow a chunked one
        self._moves = 0
        self._seen = (0, 0)
        self._quiet_checks = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._interval, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._unsent.discard(self.transport)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_size += len(data)
        super().data_received(data)
        if self._receiving:
            self._moves += 1
        if self._head_size > self._max_headers:
            self.send_400_response(f"The request's headers are larger than {self._max_headers} bytes.")

    def on_message_begin(self) -> None:
        self._receiving = True
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._head_size = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._receiving, self._head_size = False, 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._unsent.add(self.transport)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._unsent.discard(self.transport)
        self._moves += 1
        super().resume_writing()

    def shutdown(self) -> None:
        """A request that is on its way still gets in: a proxy cannot know whether it is safe to send again."""
        if self._receiving:
            self.loop.call_later(_ARRIVAL_SECONDS, super().shutdown)
        else:
            super().shutdown()

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        # A request that is pipelined behind another is not read until that one has its response.
        their_turn = unsent or (self._receiving and not self.flow.read_paused)
        before, self._seen = self._seen, (self._moves, unsent and unsent + self._held_by_system())
        self._quiet_checks = self._quiet_checks + 1 if their_turn and self._seen == before else 0
        if self._quiet_checks >= _CHECKS:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self._interval, self._check)

    def _held_by_system(self) -> int:
        """Linux buffers megabytes, and takes no more until a third has gone. A slow reader's progress shows here."""
        if sys.platform != "linux":
            return 0
        import fcntl
        import termios

        try:
            count = fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        except OSError:  # some sandboxes lack it
            return 0
        return int.from_bytes(count, sys.byteorder)

"""uvicorn's HTTP connections, with bounds on their number, their headers, their silence and what they leave unread."""

import asyncio
import sys
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rwkv7.options.server import ServerOptions

SPARE_CONNECTIONS = 16384  # besides one for each place in the queue
_HEADER_BYTES = 128  # that Python's objects take for a header, besides its text
_UNCOUNTED_HEADERS = 2**14  # bytes of memory
_ARRIVAL_SECONDS = 1
_CHECKS = 4  # in each timeout


class ConnectionBudget:
    """Bounds the bytes that all connections hold for one purpose."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._sizes: dict[asyncio.Transport, int] = {}
        self._total = 0

    def hold(self, transport: asyncio.Transport, size: int) -> None:
        """Count a connection's bytes anew. To make room, drop the others that hold the most."""
        self.release(transport)
        while self._sizes and self._total + size > self._limit:
            largest = max(self._sizes, key=self._sizes.__getitem__)
            self.release(largest)
            largest.abort()
        self._sizes[transport] = size
        self._total += size

    def release(self, transport: asyncio.Transport) -> None:
        self._total -= self._sizes.pop(transport, 0)


class BoundedConnection(HttpToolsProtocol):
    """A connection that is dropped, and its request cancelled, if its client stops sending or stops reading.

    Nothing is done for each write: a timer looks at what has moved since it last did. All connections share the
    budgets `heads`, for large request headers, and `unsent`, for responses that their clients have not read.
    """

    def __init__(
        self, settings: ServerOptions, heads: ConnectionBudget, unsent: ConnectionBudget, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._interval = settings.client_timeout / _CHECKS
        self._limits = settings.limits
        self._heads = heads
        self._unsent = unsent
        self._receiving = True
        self._head_size = 0  # all since the last piece of a body, as more headers may follow a chunked one
        self._whole_head_size = 0  # of the latest request whose headers are complete
        self._moves = 0
        self._seen = (0, 0)
        self._quiet_checks = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._interval, self._check)
        if len(self.connections) > self._limits.max_pending + SPARE_CONNECTIONS:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._heads.release(self.transport)
        self._unsent.release(self.transport)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_size += len(data)
        super().data_received(data)
        if self._receiving:
            self._moves += 1
        held = self._head_size + self._whole_head_size + _HEADER_BYTES * len(self.headers or ())
        if self._head_size > self._limits.max_headers:
            self.send_400_response(f"The request's headers are larger than {self._limits.max_headers} bytes.")
        elif held > _UNCOUNTED_HEADERS:
            self._heads.hold(self.transport, held)

    def on_message_begin(self) -> None:
        self._receiving = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._whole_head_size = len(self.url) + sum([len(name) + len(value) for name, value in self.headers])
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_size = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._receiving, self._head_size = False, 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._unsent.hold(self.transport, self.transport.get_write_buffer_size())
        super().pause_writing()

    def resume_writing(self) -> None:
        self._unsent.release(self.transport)
        self._moves += 1
        super().resume_writing()

    def shutdown(self) -> None:
        """Close, but let a request that is on its way get in: a proxy cannot know whether to send it again."""
        if self._receiving:
            self.loop.call_later(_ARRIVAL_SECONDS, super().shutdown)
        else:
            super().shutdown()

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        # A request that is pipelined behind another is not read until that one has its response.
        waits_for_client = unsent or (self._receiving and not self.flow.read_paused)
        if unsent:
            unsent += self._held_by_system()
        is_quiet = waits_for_client and (self._moves, unsent) == self._seen
        self._seen = (self._moves, unsent)
        self._quiet_checks = self._quiet_checks + 1 if is_quiet else 0
        if self._quiet_checks >= _CHECKS:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self._interval, self._check)

    def _held_by_system(self) -> int:
        """Count the unsent bytes in the kernel, where a slow reader's progress shows. Linux buffers megabytes."""
        if sys.platform != "linux":
            return 0
        import fcntl
        import termios

        try:
            count = fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        except OSError:  # some sandboxes lack it
            return 0
        return int.from_bytes(count, sys.byteorder)

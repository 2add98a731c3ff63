"""Messages between two processes, over a socket.

A message is a header, the sizes of its NumPy arrays, a pickle, and then those arrays. They stay out of the pickle, so
that the kernel copies a state while the interpreter lock is free.
"""

import asyncio
import contextlib
import pickle
import selectors
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

_HEADER = struct.Struct("<QQ")  # the pickle's size, and the number of arrays
_BUFFER_BYTES = 2**18

DISCONNECTED = (EOFError, OSError)  # what a channel raises once either end has gone


def encode(message: object) -> list[memoryview]:
    """Return the pieces to send. Arrays are not copied, so they must not change until they have been sent."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    arrays = [buffer.raw() for buffer in buffers]
    sizes = struct.pack(f"<{len(arrays)}Q", *map(len, arrays))
    return [memoryview(_HEADER.pack(len(pickled), len(arrays)) + sizes + pickled), *arrays]


def _decode() -> Generator[memoryview, None, Any]:
    """Yield each buffer for the caller to fill, and return the message. So a reader can pause at any byte."""
    header = memoryview(bytearray(_HEADER.size))
    yield header
    pickle_size, count = _HEADER.unpack(header)
    body = memoryview(bytearray(8 * count + pickle_size))
    yield body
    arrays = [np.empty(size, np.uint8).data for size in struct.unpack_from(f"<{count}Q", body)]
    yield from arrays
    return pickle.loads(body[8 * count :], buffers=arrays)


class Channel:
    """One end of a connection, whose calls block. Any thread may send, and one at a time may receive."""

    _array_flags: int = socket.MSG_WAITALL  # a whole array in one call, which takes the interpreter lock back once

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever the program's default timeout
        if connection.family in (socket.AF_INET, socket.AF_INET6):  # a socket pair on Windows
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._sending = threading.Lock()
        self._buffer = np.empty(_BUFFER_BYTES, np.uint8).data
        self._unread = self._buffer[:0]
        self._decoder = _decode()
        self._unfilled = memoryview(b"")  # the rest of the decoder's buffer

    def send(self, message: object) -> None:
        pieces = encode(message)
        with self._sending:
            for piece in pieces:
                self.socket.sendall(piece)

    def receive(self) -> Any:
        while True:
            while self._unfilled:
                self._unfilled = self._unfilled[self._read_into(self._unfilled) :]
            try:
                self._unfilled = next(self._decoder)
            except StopIteration as decoded:
                self._decoder = _decode()
                self._unfilled = memoryview(b"")  # even an empty view would keep its array alive
                return decoded.value

    def wait(self, timeout: float | None = None) -> bool:
        """Block until there is something to read, or the channel has ended. False if the time ran out."""
        return bool(self._unread) or _wait_for(self.socket, selectors.EVENT_READ, timeout)

    def disconnect(self) -> None:
        """End the connection, and wake whoever waits for it. Safe while other threads use the channel."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.disconnect()
        with self._sending:
            self.socket.close()

    def _read_into(self, target: memoryview) -> int:
        """Fill the start of `target`. Small messages share one system call, and large arrays skip the buffer."""
        if not self._unread:
            if len(target) >= _BUFFER_BYTES:
                return self._receive_into(target, self._array_flags)
            self._unread = self._buffer[: self._receive_into(self._buffer, 0)]
        count = min(len(target), len(self._unread))
        target[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count

    def _receive_into(self, target: memoryview, flags: int) -> int:
        count = self.socket.recv_into(target, 0, flags)
        if not count:
            raise EOFError("the other process has ended")
        return count


class NonBlockingChannel(Channel):
    """A channel for an event loop, which must go on even if the other process is frozen.

    `receive` raises BlockingIOError until a message is whole.
    """

    _array_flags = 0

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        connection.setblocking(False)
        self._backlog: deque[memoryview] = deque()

    def send(self, message: object) -> None:
        """Send what fits, and leave the rest to a thread. If the other end has gone, only the reader learns of it."""
        pieces = encode(message)
        with self._sending:
            has_thread = bool(self._backlog)
            self._backlog.extend(pieces)
            if not has_thread and not self._send_backlog():
                threading.Thread(target=self._finish_sending, name="rwkv7-channel", daemon=True).start()

    def receive_arrived(self) -> Iterator[Any]:
        """Yield the messages that have arrived, as a rule for one system call."""
        with contextlib.suppress(BlockingIOError):
            yield self.receive()
            while self._unread:
                yield self.receive()

    def _send_backlog(self) -> bool:
        """Send as much as the socket takes, and return whether that was all."""
        try:
            while self._backlog:
                sent = self.socket.send(self._backlog[0])
                rest = self._backlog.popleft()[sent:]
                if rest:
                    self._backlog.appendleft(rest)
        except BlockingIOError:
            return False
        except OSError:
            self._backlog.clear()
        return True

    def _finish_sending(self) -> None:
        while True:
            with contextlib.suppress(OSError, ValueError):  # the socket may be closed before or during the wait
                _wait_for(self.socket, selectors.EVENT_WRITE, timeout=1)
            with self._sending:
                if self._send_backlog():
                    return


class Receiver:
    """Passes the messages of one channel after another to a handler, on a thread or in an event loop."""

    def __init__(self, handle: Callable[[Any], None]) -> None:
        self._handle = handle
        self._channel: NonBlockingChannel | None = None
        self._error: Exception | None = None  # which ended the channel
        self._reading = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._watching = contextlib.ExitStack()  # undoes `_watch`
        self._thread_may_read = threading.Event()
        self._thread_may_read.set()

    def run(self, channel: NonBlockingChannel) -> Exception:
        """Block until the channel ends or the handler raises, wherever that happens, and return the exception."""
        self._error = None
        self._channel = channel
        if loop := self._loop:
            with contextlib.suppress(RuntimeError):  # the loop has just closed
                loop.call_soon_threadsafe(self._watch)
        self._dispatch(channel)
        while not self._error:
            channel.wait()
            self._thread_may_read.wait()
            self._dispatch(channel)
        return self._error

    @contextlib.contextmanager
    def reading_in(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """Have the running loop read and handle the messages, in place of the thread in `run`.

        A thread can wait long for the interpreter lock beside a busy loop. Each of the loop's system calls frees the
        lock too briefly to take it, and yet restarts the timer after which a thread may demand it.
        """
        self._loop = loop
        try:
            self._watch()
            yield
        finally:
            self._loop = None
            self._watching.close()

    def _watch(self) -> None:
        """Register the channel with the loop. One that cannot watch sockets, as on Windows, leaves it to the thread."""
        self._watching.close()
        with self._reading, contextlib.suppress(OSError, NotImplementedError):
            if self._loop and self._channel:
                # A duplicate, so that closing the channel cannot take the descriptor from under the loop.
                watched = self._watching.enter_context(self._channel.socket.dup())
                self._loop.add_reader(watched, self._on_readable, self._channel)
                self._watching.callback(self._loop.remove_reader, watched)
                self._thread_may_read.clear()
                self._watching.callback(self._thread_may_read.set)

    def _on_readable(self, channel: NonBlockingChannel) -> None:
        self._dispatch(channel)
        if channel is not self._channel:
            self._watching.close()

    def _dispatch(self, channel: NonBlockingChannel) -> None:
        with self._reading:
            if channel is not self._channel:  # it has ended
                return
            try:
                for message in channel.receive_arrived():
                    self._handle(message)
            except Exception as error:  # noqa: BLE001  (`run` returns it)
                channel.disconnect()  # which wakes the other reader
                self._channel = None
                self._error = error


def _wait_for(connection: socket.socket, event: int, timeout: float | None) -> bool:
    with selectors.DefaultSelector() as selector:  # `select.select` fails for descriptors above 1,023
        selector.register(connection, event)
        return bool(selector.select(timeout))

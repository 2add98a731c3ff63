"""Receiving from a child process: on a thread, or for a time in an event loop."""

import asyncio
import contextlib
import pickle
import selectors
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np

_HEAD = struct.Struct("<Q?")  # the length of what follows, and whether that is an array of the next pickle
_READ_BYTES = 2**18


def framed(message: object) -> Iterator[bytes | memoryview]:
    """The pieces to send. Arrays stay out of the pickle, since every stream would wait while a state is copied."""
    arrays: list[pickle.PickleBuffer] = []
    data = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
    for array in map(pickle.PickleBuffer.raw, arrays):
        yield _HEAD.pack(len(array), True)
        yield array
    yield _HEAD.pack(len(data), False) + data


class Inlet:
    """Reads `framed` messages from a socket, in order. If the sender has gone, that is an EOFError or an OSError."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._readable = selectors.DefaultSelector()
        self._readable.register(connection, selectors.EVENT_READ)
        self._landing = memoryview(bytearray(_READ_BYTES))
        self._unfinished = bytearray()
        self._arrays: list[memoryview] = []
        self._unfilled = memoryview(b"")  # of the last array
        self._arrived: deque[object] = deque()
        self._take: Callable[[object], None] | None = None
        self._reading = threading.Lock()
        self._ended: Future[None] = Future()
        self._not_lent = threading.Event()
        self._not_lent.set()

    def receive(self) -> object:
        """Wait for one message. Only before `run`."""
        while not self._arrived:
            self._readable.select()
            self._read()
        return self._arrived.popleft()

    def run(self, take: Callable[[object], None]) -> None:
        """Give each message to `take`, until None arrives. What `take` raises is raised here, wherever it ran."""
        self._take = take
        while self._hand_over():
            self._readable.select()
            self._not_lent.wait()
        self._ended.result()

    @contextlib.contextmanager
    def lent_to(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """Have the running loop do the work of `run`.

        A thread cannot rely on the interpreter lock beside a busy loop. Each of the loop's system calls frees the lock
        for too short a time to take it, and yet restarts the timer after which a thread may demand it.
        """
        with contextlib.ExitStack() as stack:

            def on_readable() -> None:
                if not self._hand_over():
                    with contextlib.suppress(OSError):  # the sender may have gone
                        watched.shutdown(socket.SHUT_RD)  # The thread may still be waiting for what was read here.
                    stack.close()

            # The thread goes on if the socket is closed already, or if the loop cannot watch one, as on Windows.
            with contextlib.suppress(OSError, NotImplementedError):
                watched = stack.enter_context(self._connection.dup())  # which `close` cannot take from under the loop
                loop.add_reader(watched, on_readable)
                stack.callback(loop.remove_reader, watched)
                self._not_lent.clear()
                stack.callback(self._not_lent.set)
            yield

    def close(self) -> None:
        self._readable.close()
        self._connection.close()

    def _hand_over(self) -> bool:
        """Whether more may come."""
        with self._reading:
            if self._take and not self._ended.done():
                try:
                    if not self._arrived:
                        self._read()
                    while self._arrived:
                        if (message := self._arrived.popleft()) is None:
                            self._ended.set_result(None)
                            break
                        self._take(message)
                except Exception as error:  # noqa: BLE001
                    self._ended.set_exception(error)
            return not self._ended.done()

    def _read(self) -> None:
        """Go on for as long as a first message keeps coming, since its sender waits meanwhile."""
        with contextlib.suppress(BlockingIOError):
            while not self._arrived:
                if not (count := self._connection.recv_into(self._unfilled or self._landing)):
                    raise EOFError
                if self._unfilled:
                    self._unfilled = self._unfilled[count:]
                else:
                    self._unfinished += self._landing[:count]
                    self._unpack()

    def _unpack(self) -> None:
        data = self._unfinished
        while len(data) >= _HEAD.size:
            length, is_array = _HEAD.unpack_from(data)
            end = _HEAD.size + length
            if is_array:
                array, start = np.empty(length, np.uint8).data, data[_HEAD.size : end]
                array[: len(start)] = start
                self._arrays.append(array)
                self._unfilled = array[len(start) :]
            elif len(data) >= end:
                self._arrived.append(pickle.loads(data[_HEAD.size : end], buffers=self._arrays))
                self._arrays, self._unfilled = [], memoryview(b"")  # even an empty view would keep its array
            else:
                return
            del data[:end]

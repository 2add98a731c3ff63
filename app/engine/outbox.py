"""Sending to a child process without ever waiting for it."""

import pickle
import selectors
import socket
import threading
from collections import deque


class Outbox:
    """Writes pickles to a socket, in order. What does not fit is left to a thread.

    An event loop sends here. If it waited for a child that has frozen, it could not tell anyone of that.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._backlog: deque[memoryview] = deque()
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._send_backlog, name="rwkv7-outbox", daemon=True).start()

    def put(self, message: object) -> None:
        data = memoryview(pickle.dumps(message))
        with self._changed:
            if not self._closed and (rest := data if self._backlog else self._send(data)):
                self._backlog.append(rest)
                self._changed.notify()

    def close(self) -> None:
        """Call this once the child has ended."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _send(self, data: memoryview) -> memoryview:
        """Returns what is left."""
        try:
            return data[self._connection.send(data) :]
        except BlockingIOError:
            return data
        except OSError:  # the child has died, which whoever reads from it reports
            return data[:0]

    def _send_backlog(self) -> None:
        with self._connection, selectors.DefaultSelector() as writable:
            writable.register(self._connection, selectors.EVENT_WRITE)
            while True:
                writable.select()
                with self._changed:
                    self._changed.wait_for(lambda: self._backlog or self._closed)
                    if self._closed:
                        return
                    if rest := self._send(self._backlog.popleft()):
                        self._backlog.appendleft(rest)

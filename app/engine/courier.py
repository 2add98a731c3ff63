"""A remote state store, called from a process of its own.

An S3 client computes for milliseconds in each request. In the engine's process, every step would wait for that.
"""

import contextlib
import multiprocessing
import pickle
import signal
import socket
import struct
import threading
from collections.abc import Iterable
from queue import SimpleQueue
from typing import Any

import numpy as np

from rwkv7.engine.messages import Snapshot
from rwkv7.engine.state_file import StoredState
from rwkv7.engine.state_folder import StateFolder


class Courier:
    """The part of a `StateFolder` that an archive uses, for up to `lines` threads at once."""

    def __init__(self, location: str, lines: int) -> None:
        self._lines, theirs = zip(*(socket.socketpair() for _ in range(lines)), strict=True)
        context = multiprocessing.get_context("spawn")
        self._process = context.Process(target=_serve, args=(location, theirs), name="rwkv7-courier")
        self._process.start()
        self._idle: SimpleQueue[socket.socket] = SimpleQueue()
        for ours, other in zip(self._lines, theirs, strict=True):
            self._idle.put(ours)
            other.close()

    def present(self, snapshots: Iterable[Snapshot]) -> list[Snapshot]:
        with contextlib.suppress(OSError):
            return list(self._call("present", list(snapshots)))
        return []

    def read(self, snapshot: Snapshot) -> StoredState | None:
        state: StoredState | None = None
        with contextlib.suppress(OSError):
            state = self._call("read", snapshot)
        return state

    def write(self, snapshot: Snapshot, state: StoredState) -> None:
        self._call("write", snapshot, state)

    def close(self) -> None:
        for line in self._lines:
            line.close()
        self._process.kill()
        self._process.join()

    def _call(self, method: str, *arguments: object) -> Any:
        line = self._idle.get()
        try:
            _send(line, (method, arguments))
            result = _receive(line)
        finally:
            self._idle.put(line)
        if isinstance(result, OSError):
            raise result
        return result


def _serve(location: str, lines: Iterable[socket.socket]) -> None:
    """The child process. It ends with its parent, which has states to write after any signal."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    folder = StateFolder(location)
    threads = [threading.Thread(target=_answer, args=(folder, line)) for line in lines]
    for thread in threads:
        thread.start()
    for thread in threads:  # or the interpreter would be shutting down, and refuse the client its own threads
        thread.join()


def _answer(folder: StateFolder, line: socket.socket) -> None:
    with line, contextlib.suppress(ConnectionError):
        while True:
            method, arguments = _receive(line)
            try:
                result = getattr(folder, method)(*arguments)
            except OSError as error:
                result = error
            _send(line, result)


def _send(line: socket.socket, message: object) -> None:
    """Arrays go beside the pickle, so that they are not copied while the interpreter lock is held."""
    arrays: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(message, 5, buffer_callback=arrays.append)), *(each.raw() for each in arrays)]
    line.sendall(struct.pack(f"{len(parts) + 1}q", len(parts), *map(len, parts)))
    for part in parts:
        line.sendall(part)


def _receive(line: socket.socket) -> Any:
    (count,) = struct.unpack("q", _take(line, 8))
    pickled, *arrays = (_take(line, size) for size in struct.unpack(f"{count}q", _take(line, 8 * count)))
    return pickle.loads(pickled, buffers=arrays)


def _take(line: socket.socket, size: int) -> memoryview:
    rest = whole = np.empty(size, np.uint8).data
    while rest:
        if not (count := line.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError("the other process has ended")
        rest = rest[count:]
    return whole

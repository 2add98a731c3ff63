"""State files in S3, read and written by a child process.

An S3 client computes for milliseconds in each request. In the engine's process, every step would wait for that.
"""

import contextlib
import logging
import threading
from collections.abc import Iterable
from queue import SimpleQueue
from typing import Any

from rwkv7.ipc.channel import DISCONNECTED, Channel
from rwkv7.ipc.child_process import ChildProcess, RestartLimit, UnrecoverableError
from rwkv7.states.file import StoredState
from rwkv7.states.file_store import StateStore
from rwkv7.states.state_ref import StateRef

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 120  # far more than the S3 client's own timeouts, so only a frozen process takes this long


class S3Process:
    """Calls a `StateStore`'s methods in a child process, for up to `concurrency` threads at once.

    If the process dies, it is restarted and the call is repeated. If it keeps dying, calls raise UnrecoverableError.
    """

    def __init__(self, url: str, concurrency: int) -> None:
        self._url = url
        self._concurrency = concurrency
        self._idle: SimpleQueue[tuple[ChildProcess, Channel]] = SimpleQueue()
        self._restarting = threading.Lock()
        self._restart_limit = RestartLimit("The S3 process")
        self._start()

    def present(self, state_refs: Iterable[StateRef]) -> list[StateRef]:
        return list(self._call("present", list(state_refs)))

    def read(self, state_ref: StateRef) -> StoredState | None:
        state: StoredState | None = self._call("read", state_ref)
        return state

    def write(self, state_ref: StateRef, state: StoredState) -> None:
        self._call("write", state_ref, state)

    def close(self) -> None:
        """End the process. No call may be under way."""
        self._child.reap()
        while not self._idle.empty():
            _, channel = self._idle.get()
            channel.close()

    def _start(self) -> None:
        self._child = ChildProcess("rwkv7-s3", _serve, self._url, channels=self._concurrency)
        self._restart_limit.record_start()
        for connection in self._child.sockets:
            self._idle.put((self._child, Channel(connection)))

    def _call(self, method: str, *arguments: object) -> Any:
        while True:
            child, channel = self._idle.get()
            try:
                channel.send((method, arguments))
                if not channel.wait(_ANSWER_SECONDS):
                    raise TimeoutError
                result = channel.receive()
            except DISCONNECTED:
                channel.close()
                self._replace(child, channel)
                continue
            self._idle.put((child, channel))
            if isinstance(result, OSError):
                raise result
            return result

    def _replace(self, child: ChildProcess, broken: Channel) -> None:
        """Restart the process, unless another thread has done so already."""
        with self._restarting:
            if child is not self._child:
                return
            ending = child.reap()
            try:
                self._restart_limit.record_death()
                log.warning("The S3 process %s. Restarting it.", ending)
                self._start()
            except (UnrecoverableError, OSError) as error:
                self._idle.put((child, broken))  # so that later calls fail too, instead of waiting for a channel
                raise UnrecoverableError(str(error)) from None


def _serve(channels: list[Channel], url: str) -> None:
    """The child process: answer each channel on a thread, until the parent has gone."""
    store = StateStore(url)
    threads = [threading.Thread(target=_answer_calls, args=(store, channel)) for channel in channels]
    for thread in threads:
        thread.start()
    for thread in threads:  # or the interpreter would be shutting down, and refuse the S3 client its own threads
        thread.join()


def _answer_calls(store: StateStore, channel: Channel) -> None:
    with contextlib.closing(channel), contextlib.suppress(*DISCONNECTED):
        while True:
            method, arguments = channel.receive()
            try:
                result = getattr(store, method)(*arguments)
            except OSError as error:
                result = error
            channel.send(result)

"""Starting a child process, and deciding whether one that has died is started again."""

import multiprocessing
import signal
import socket
import time
from collections.abc import Callable

from rwkv7.errors import EngineError
from rwkv7.ipc.channel import Channel

_MAX_DEATHS = 3  # in a row
_STABLE_SECONDS = 600  # a process that has run for this long starts the count again
_EXIT_SECONDS = 30  # a process that has been killed may still be stuck in a driver


class UnrecoverableError(EngineError):
    """A process has died, and starting it again will not help."""


class ChildProcess:
    """Runs `main(channels, *args)` in a new interpreter. `sockets` are the parent's ends of those channels."""

    def __init__(self, name: str, main: Callable[..., None], *args: object, channels: int = 1) -> None:
        self.sockets, theirs = zip(*(socket.socketpair() for _ in range(channels)), strict=True)
        context = multiprocessing.get_context("spawn")
        self._process = context.Process(target=_run, args=(main, theirs, args), name=name)
        try:
            self._process.start()
        finally:
            for connection in theirs:
                connection.close()
        self.pid = self._process.pid

    def kill(self) -> None:
        self._process.kill()

    def reap(self, grace: float = 0) -> str:
        """Kill the process unless it exits within `grace` seconds, and say how it ended, as in "it was killed"."""
        self._process.join(grace)
        self._process.kill()
        self._process.join(_EXIT_SECONDS)
        status = self._process.exitcode
        return "was killed" if status == -9 else f"ended with status {status}"


class RestartLimit:
    """Counts a process's deaths, to tell an accident from a fault that every restart would meet again."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._deaths = 0
        self._started = time.monotonic()

    def record_start(self) -> None:
        self._started = time.monotonic()

    def record_death(self) -> None:
        """Raises UnrecoverableError if it is one too many."""
        if time.monotonic() - self._started > _STABLE_SECONDS:
            self._deaths = 0
        self._deaths += 1
        if self._deaths >= _MAX_DEATHS:
            raise UnrecoverableError(f"{self._name} has died {_MAX_DEATHS} times in a row.")


def _run(main: Callable[..., None], connections: tuple[socket.socket, ...], args: tuple[object, ...]) -> None:
    # These signals reach a whole process group, and the parent has streams to finish and states to write first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    main([Channel(connection) for connection in connections], *args)

"""The two homes of the engine's loop: a thread of this process, or a child process."""

import asyncio
import contextlib
import gc
import logging
import logging.handlers
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple, Protocol

import psutil

from rwkv7.engine.inlet import Inlet, framed
from rwkv7.engine.messages import Answer, Command, ModelInfo, Progress, Report, Update
from rwkv7.engine.options import EngineOptions
from rwkv7.engine.outbox import Outbox
from rwkv7.engine.side import Callback
from rwkv7.engine.state_folder import StateFolder
from rwkv7.weights.errors import LoadError

log = logging.getLogger(__name__)

Reporter = Callable[[Report], None]
_CUT_OFF = (EOFError, OSError, pickle.UnpicklingError)  # reading from a process that has ended
_GRACE_SECONDS = 5
_CLOSING_SECONDS = 120  # gigabytes of states may be waiting for their files


class Worker(Protocol):
    """Ready once it is constructed."""

    info: ModelInfo

    def run(self, report: Reporter) -> None:
        """Report each step's updates until the loop ends. Raises if it fails."""

    def reporting_in(self, loop: asyncio.AbstractEventLoop) -> contextlib.AbstractContextManager[None]:
        """Report from the running event loop, if that can be done."""

    def send(self, command: Command) -> None:
        """Never waits for the loop."""

    def computing_seconds(self) -> float:
        """Grows while a CPU works on a step. With a GPU it is 0, since waiting for one that hangs keeps a CPU busy."""

    def release(self) -> None:
        """Called after None was sent."""

    def abandon(self) -> None:
        """End a loop that will not end by itself, if that can be done."""


class ThreadWorker:
    def __init__(self, options: EngineOptions) -> None:
        from rwkv7.engine.executor import Executor  # imports torch, which a web server's process does without

        _bound_onednn()
        self._executor: Executor | None = Executor(options)
        self._folder = StateFolder(options.state_folder, options.disk_cache) if options.state_folder else None
        self._inbox: SimpleQueue[Command | Callback] = SimpleQueue()
        self.info = self._executor.info
        self.on_cpu = self._executor.placement.device.type == "cpu"

    def run(self, report: Reporter) -> None:
        from rwkv7.engine.loop import Loop
        from rwkv7.model.memory import release_memory

        if self._executor:
            device = self._executor.placement.device
            Loop(self._executor, self._folder, self._inbox, report).run()
            self._executor = None
            release_memory(device)

    def reporting_in(self, loop: asyncio.AbstractEventLoop) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def send(self, command: Command) -> None:
        self._inbox.put(command)

    def computing_seconds(self) -> float:
        return time.process_time() if self.on_cpu else 0

    def release(self) -> None:
        pass

    def abandon(self) -> None:
        pass


def _bound_onednn() -> None:
    """On a CPU, oneDNN and PyTorch's wrapper of it keep half a megabyte for each size of product, by default for 1,024.

    As prompts and batches of every size come by, that looks like a leak. Only these variables set the number, and they
    are read at the first product.
    """
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "128")


class _Ready(NamedTuple):
    info: ModelInfo
    on_cpu: bool


class ProcessWorker:
    """Has an interpreter lock to itself, so however busy the caller is, no step starts late."""

    def __init__(self, options: EngineOptions) -> None:
        context = multiprocessing.get_context("spawn")
        incoming, reports = _socket_pair()
        self._reports = Inlet(incoming)
        ours, commands = _socket_pair()
        level = logging.getLogger("rwkv7").getEffectiveLevel()
        self._process = context.Process(target=_serve, args=(options, commands, reports, level), name="rwkv7-engine")
        with reports, commands:
            self._process.start()
        self._outbox = Outbox(ours)
        try:
            self.info, self._on_cpu = self._wait_until_ready()
        except BaseException:
            self._end()
            self._reports.close()
            raise

    def _wait_until_ready(self) -> _Ready:
        try:
            while isinstance(message := self._reports.receive(), logging.LogRecord):
                _log(message)
        except _CUT_OFF:
            self._process.join(_GRACE_SECONDS)
            status = self._process.exitcode
            hint = "It was killed, most often for lack of memory." if status == -9 else "Its own error is above."
            raise LoadError(f"The engine's process ended with status {status} while loading. {hint}") from None
        if isinstance(message, _Ready):
            return message
        raise LoadError(str(message))

    def run(self, report: Reporter) -> None:
        def take(message: object) -> None:
            if isinstance(message, list):
                report(list(map(Update._make, message)))
            elif isinstance(message, Progress | Answer):
                report(message)
            elif isinstance(message, logging.LogRecord):
                _log(message)

        try:
            self._reports.run(take)
        except _CUT_OFF:
            raise RuntimeError("its process ended") from None
        finally:
            self._reports.close()

    def reporting_in(self, loop: asyncio.AbstractEventLoop) -> contextlib.AbstractContextManager[None]:
        return self._reports.lent_to(loop)

    def send(self, command: Command) -> None:
        self._outbox.put(command)

    def computing_seconds(self) -> float:
        try:
            return sum(psutil.Process(self._process.pid).cpu_times()[:2]) if self._on_cpu else 0
        except psutil.Error:  # `run` reports a child that has died
            return 0

    def release(self) -> None:
        self._process.join(_CLOSING_SECONDS)
        self._end()

    def abandon(self) -> None:
        self._process.kill()

    def _end(self) -> None:
        self._process.kill()
        self._process.join()
        self._outbox.close()


def _log(record: logging.LogRecord) -> None:
    logging.getLogger(record.name).handle(record)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever the program's default timeout
        if end.family in (socket.AF_INET, socket.AF_INET6):  # on Windows
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pair


def _serve(options: EngineOptions, commands: socket.socket, reports: socket.socket, log_level: int) -> None:
    """The child process."""
    # Signals reach a whole process group, and the parent may have streams to finish first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending:
            for piece in framed(message):
                reports.sendall(piece)

    logger = logging.getLogger("rwkv7")
    logger.setLevel(log_level)
    logger.addHandler(_Forward(send))
    logger.propagate = False
    early: SimpleQueue[ThreadWorker] = SimpleQueue()
    threading.Thread(target=_relay, args=(commands, early), daemon=True).start()
    try:
        worker = ThreadWorker(options)
    except LoadError as error:
        send(str(error))
        return
    gc.freeze()  # or a full collection would walk all of torch while streams wait
    early.put(worker)
    send(_Ready(worker.info, worker.on_cpu))
    # Plain tuples pickle far faster.
    worker.run(lambda report: send(list(map(tuple, report)) if isinstance(report, list) else report))
    gc.unfreeze()  # or Triton's bindings report what is frozen as leaks
    send(None)


def _relay(commands: socket.socket, loaded: SimpleQueue[ThreadWorker]) -> None:
    """Pass the parent's commands on to the loop, and end with the parent."""
    with contextlib.suppress(*_CUT_OFF), commands.makefile("rb") as stream:
        command = pickle.load(stream)
        worker = loaded.get()
        while True:
            worker.send(command)
            command = pickle.load(stream)
    os._exit(1)


class _Forward(logging.handlers.QueueHandler):
    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__(SimpleQueue())
        self._send = send

    def enqueue(self, record: logging.LogRecord) -> None:
        self._send(record)

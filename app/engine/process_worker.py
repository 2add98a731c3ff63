"""Running the engine's loop in a child process, and restarting that process when it dies."""

import asyncio
import contextlib
import gc
import logging
import logging.handlers
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

import psutil

from rwkv7.engine.background import Callback
from rwkv7.engine.initial_state import InitialState, RecentStates
from rwkv7.engine.messages import Command, EngineOutput, ModelInfo, Submit, Update
from rwkv7.engine.worker import Reporter, ThreadWorker
from rwkv7.errors import EngineError
from rwkv7.ipc.channel import DISCONNECTED, Channel, NonBlockingChannel, Receiver
from rwkv7.ipc.child_process import ChildProcess, RestartLimit, UnrecoverableError
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.errors import LoadError

log = logging.getLogger(__name__)

_GRACE_SECONDS = 5  # for a process to exit once its channel has ended
_RELOAD_SECONDS = 600  # a restart may take this much longer than the first start


class _Loaded(NamedTuple):
    info: ModelInfo
    on_cpu: bool


class _Failed(NamedTuple):
    """The child's last message, if a restart would not help."""

    reason: str


class ProcessWorker:
    """A `Worker` with an interpreter lock to itself, so that no step starts late however busy the caller is."""

    def __init__(self, options: EngineOptions, report: Reporter) -> None:
        self._options = options
        self._report = report
        self._receiver = Receiver(self._handle)
        self._lock = threading.Lock()  # orders `stop` with the start of a process
        self._stopping = False
        self._serving = False
        self._failure: str | None = None
        started = time.monotonic()
        self.info, self._on_cpu = self._start(timeout=None)
        self._reload_timeout = time.monotonic() - started + _RELOAD_SECONDS
        self._restart_limit = RestartLimit("The engine's process")

    def run(self) -> None:
        cause = self._receiver.run(self._channel)
        self._serving = False
        self._channel.close()
        if self._stopping:
            self._child.reap(_GRACE_SECONDS)
            return
        if not isinstance(cause, DISCONNECTED):
            log.error("Cannot handle a message from the engine's process", exc_info=cause)
        raise EngineError("its process ended")

    def restart(self) -> None:
        ending = self._child.reap()
        if self._stopping:
            raise EngineError("the engine is closed")
        log.error("The engine's process %s.", ending)
        if self._failure:
            raise UnrecoverableError(self._failure)
        self._restart_limit.record_death()
        log.warning("Restarting the engine. Requests fail until it is back.")
        loaded = self._start(self._reload_timeout)
        if _identity(loaded.info) != _identity(self.info):
            self._discard()
            raise UnrecoverableError(
                "The weights, the tokenizer or a tuned state changed since they were first loaded."
            )
        self._on_cpu = loaded.on_cpu
        self._restart_limit.record_start()

    def reporting_in(self, loop: asyncio.AbstractEventLoop) -> contextlib.AbstractContextManager[None]:
        return self._receiver.reading_in(loop)

    def send(self, command: Command) -> None:
        self._channel.send(_map_initial_states(command, self._abridge))

    def _abridge(self, state: InitialState) -> InitialState:
        """Leave out the tensors of a state that the child still has. It keeps the same `RecentStates`."""
        was_sent = state.digest in self._sent_states
        self._sent_states.use(state)
        return InitialState({}, state.digest) if was_sent else state

    def cpu_seconds(self) -> float:
        try:
            return sum(psutil.Process(self._child.pid).cpu_times()[:2]) if self._on_cpu else 0
        except psutil.Error:  # `run` reports a process that has died
            return 0

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
            if self._serving:
                self._channel.send(None)
            else:
                self.kill()  # it has no states to save

    def kill(self) -> None:
        self._child.kill()
        self._channel.disconnect()  # in case the process is stuck in a driver, and cannot die

    def _start(self, timeout: float | None) -> _Loaded:
        """Start a process, and block until it has loaded the model."""
        with self._lock:
            if self._stopping:
                raise EngineError("the engine is closed")
            level = logging.getLogger("rwkv7").getEffectiveLevel()
            self._child = ChildProcess("rwkv7-engine", _serve, self._options, level)
            self._channel = NonBlockingChannel(*self._child.sockets)
            self._sent_states = RecentStates()
        try:
            loaded = self._wait_until_loaded(timeout)
        except BaseException:
            self._discard()
            raise
        with self._lock:
            self._serving = True
        return loaded

    def _wait_until_loaded(self, timeout: float | None) -> _Loaded:
        while self._channel.wait(timeout):
            try:
                message = self._channel.receive()
            except BlockingIOError:
                continue
            except DISCONNECTED:
                ending = self._child.reap(_GRACE_SECONDS)
                hint = "The usual cause is a lack of memory." if ending == "was killed" else "Its own error is above."
                raise LoadError(f"The engine's process {ending} while loading. {hint}") from None
            if isinstance(message, _Loaded):
                return message
            if isinstance(message, _Failed):
                raise LoadError(message.reason)
            self._handle(message)
        raise LoadError(f"The engine's process has not loaded the model in {timeout:.0f} s.")

    def _discard(self) -> None:
        self._serving = False
        self._child.reap()
        self._channel.close()

    def _handle(self, message: EngineOutput | logging.LogRecord | _Failed) -> None:
        if isinstance(message, list):
            self._report(list(map(Update._make, message)))
        elif isinstance(message, logging.LogRecord):
            logging.getLogger(message.name).handle(message)
        elif isinstance(message, _Failed):
            self._failure = message.reason
        else:
            self._report(message)


def _identity(info: ModelInfo) -> tuple[object, ...]:
    """What callers' token ids and the names of cached states depend on."""
    return info.fingerprint, info.shape, info.states, info.tokenizer.pieces


def _map_initial_states(command: Command, change: Callable[[InitialState], InitialState]) -> Command:
    if not isinstance(command, Submit):
        return command
    requests = dict(command.requests)
    for request_id, request in command.requests.items():
        if isinstance(request.initial, InitialState) and request.initial.digest:
            requests[request_id] = replace(request, initial=change(request.initial))
    return Submit(requests)


def _serve(channels: list[Channel], options: EngineOptions, log_level: int) -> None:
    """The child process: load the model, and run the loop until the parent says to stop."""
    (channel,) = channels
    logger = logging.getLogger("rwkv7")
    logger.setLevel(log_level)
    logger.addHandler(_LogForwarder(channel))
    logger.propagate = False

    def report(message: EngineOutput) -> None:
        # Plain tuples pickle far faster than named ones.
        channel.send(list(map(tuple, message)) if isinstance(message, list) else message)

    inbox: SimpleQueue[Command | Callback] = SimpleQueue()
    threading.Thread(target=_relay_commands, args=(channel, inbox), daemon=True).start()
    try:
        worker = ThreadWorker(options, report, inbox)
    except LoadError as error:
        channel.send(_Failed(str(error)))
        return
    gc.freeze()  # or a full collection would walk all of torch while streams wait
    channel.send(_Loaded(worker.info, worker.on_cpu))
    try:
        worker.run()
    except Exception as error:  # noqa: BLE001  (`run` has logged it)
        if isinstance(error, UnrecoverableError):
            channel.send(_Failed(str(error)))
        os._exit(1)  # an orderly exit could wait for a broken device
    gc.unfreeze()  # or Triton's bindings report what is frozen as leaks


def _relay_commands(channel: Channel, inbox: SimpleQueue[Command | Callback]) -> None:
    """Pass the parent's commands on to the loop, and end the process when the parent has gone."""
    states = RecentStates()
    try:
        while True:
            inbox.put(_map_initial_states(channel.receive(), states.use))
    except DISCONNECTED:
        pass
    except Exception:
        log.exception("The engine cannot read a command")
    finally:
        os._exit(1)


class _LogForwarder(logging.handlers.QueueHandler):
    """Sends log records to the parent, whose handlers write them."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(SimpleQueue())
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send(record)

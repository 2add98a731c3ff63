"""What runs the engine's loop for an `Engine`, and the kind that runs it in the caller's own process."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

from rwkv7.engine.background import Callback
from rwkv7.engine.messages import Command, EngineOutput, ModelInfo
from rwkv7.ipc.child_process import UnrecoverableError
from rwkv7.options.engine import EngineOptions
from rwkv7.states.file_store import StateStore

log = logging.getLogger(__name__)

Reporter = Callable[[EngineOutput], None]


class Worker(Protocol):
    """Constructing one loads the model."""

    info: ModelInfo

    def run(self) -> None:
        """Block until the loop has ended, and pass on its reports meanwhile. It may raise the cause."""

    def restart(self) -> None:
        """After `run`, block until the model is loaded again. Raises if that fails, or if `stop` is called."""

    def reporting_in(self, loop: asyncio.AbstractEventLoop) -> contextlib.AbstractContextManager[None]:
        """Pass on reports in the running event loop, where that is possible."""

    def send(self, command: Command) -> None:
        """Queue a command for the loop. Never blocks."""

    def cpu_seconds(self) -> float:
        """Processor time used so far. With a GPU it is 0, since waiting for one that hangs keeps a CPU busy."""

    def stop(self) -> None:
        """Ask the loop to save its states and end. Does not wait for that."""

    def kill(self) -> None:
        """End the loop at once, where that is possible."""


class ThreadWorker:
    """Runs the loop on the thread that calls `run`."""

    def __init__(
        self, options: EngineOptions, report: Reporter, inbox: SimpleQueue[Command | Callback] | None = None
    ) -> None:
        from rwkv7.engine.executor import Executor  # imports torch, which a web server's process does without

        _limit_onednn_caches()
        self._executor = Executor(options)
        self._store = StateStore(options.state_folder, options.disk_cache) if options.state_folder else None
        self._report = report
        self._inbox = inbox or SimpleQueue()
        self.info = self._executor.info
        self.on_cpu = self._executor.backend.device.type == "cpu"

    def run(self) -> None:
        from rwkv7.engine.core import EngineCore
        from rwkv7.model.memory import release_memory

        device = self._executor.backend.device
        try:
            EngineCore(self._executor, self._store, self._inbox, self._report).run()
        except Exception:
            log.exception("The engine has stopped")
            raise
        del self._executor
        release_memory(device)

    def restart(self) -> None:
        raise UnrecoverableError("Only an engine in a process of its own can be restarted.")

    def reporting_in(self, loop: asyncio.AbstractEventLoop) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def send(self, command: Command) -> None:
        self._inbox.put(command)

    def cpu_seconds(self) -> float:
        return time.process_time() if self.on_cpu else 0

    def stop(self) -> None:
        self._inbox.put(None)

    def kill(self) -> None:
        """A thread cannot be killed."""


def _limit_onednn_caches() -> None:
    """Limit how many sizes of matrix product oneDNN, and PyTorch's wrapper of it, keep prepared on a CPU.

    Each takes half a megabyte, and the default of 1,024 looks like a leak as batches of every size come by. Only these
    variables set the number, and they are read at the first product.
    """
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "128")

"""Running the application on uvicorn."""

import asyncio
import contextlib
import functools
import ipaddress
import logging
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import cast

import uvicorn

from rwkv7.errors import EngineError
from rwkv7.options.server import ServerOptions
from rwkv7.server.address import listen
from rwkv7.server.app import create_app
from rwkv7.server.limits.admission import AdmissionControl
from rwkv7.server.limits.connections import BoundedConnection, ConnectionBudget
from rwkv7.server.models import ALIASES
from rwkv7.server.process_limits import many_streams
from rwkv7.server.request_log import RequestLog, on_standard_error
from rwkv7.service.service import Service

logger = logging.getLogger(__name__)

_THREADS = 64  # a turn holds one while it waits for a remote store
_LAST_WORDS_SECONDS = 2  # after the grace time, for clients to read their errors


def run(service: Service, served_name: str, listener: socket.socket, settings: ServerOptions) -> None:
    """Serve on a bound socket until a signal comes or the engine fails for good, and then close the service."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(on_standard_error()) if settings.request_log else None
        stack.callback(service.close)  # before the log, since it may warn
        server = Server(service, served_name, settings, log)
        stack.enter_context(many_streams())
        warn_if_open(listener.getsockname()[0], settings)
        for name in service.engine.states.keys() & {served_name, *ALIASES}:
            logger.warning("%r names the model too, so only the field `state` picks that state.", name)
        url = listen(listener, server.config.backlog)
        server.banner = f"Serving {served_name} at {url}/v1\nChat page at {url}/"
        server.run([listener])
        if service.engine.failure:
            raise EngineError(service.engine.failure)


class Server(uvicorn.Server):
    """uvicorn's server. Told to stop, it closes its port, and gives open requests the grace time to finish."""

    banner = ""

    def __init__(
        self, service: Service, served_name: str, settings: ServerOptions, log: RequestLog | None = None
    ) -> None:
        self._engine = service.engine
        self._grace = settings.shutdown_grace
        app = create_app(service, served_name, settings, log)
        self._admission: AdmissionControl = app.state.shared.admission
        budget = settings.limits.max_pending_bytes
        connection = functools.partial(BoundedConnection, settings, ConnectionBudget(budget), ConnectionBudget(budget))
        config = uvicorn.Config(
            app,
            http=cast(type[BoundedConnection], connection),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep a connection, so we never close one that they are reusing
            timeout_graceful_shutdown=int(self._grace) + _LAST_WORDS_SECONDS + 3,  # for what waits on a store
        )
        config.load()
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._admission.draining and sig == signal.SIGINT and self._grace:
            self._grace = 0
        else:
            self._admission.draining = True
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        """Say whether to stop: on a signal, or because the engine cannot be restarted."""
        return await super().on_tick(counter) or self._engine.failure is not None

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with self._engine.deliver_in_event_loop():
            await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        await super().startup(sockets)
        logger.info("%s", self.banner)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        count = len(self.server_state.tasks)
        if count:
            logger.info("Stopping. Open requests (%d) get %g s to finish; Ctrl-C ends them now.", count, self._grace)
        ending = asyncio.create_task(self._end_after_grace())
        await super().shutdown(sockets)
        ending.cancel()

    async def _end_after_grace(self) -> None:
        started = time.monotonic()
        while time.monotonic() - started < self._grace:  # which a signal's handler may shorten
            await asyncio.sleep(0.05)
        self._admission.close()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def warn_if_open(address: str, settings: ServerOptions) -> None:
    """Warn if strangers can reach a server that has no keys."""
    if settings.keys:
        return
    harm = "can use the model, and read and erase every session. Set --api-key."
    if not ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback:
        logger.warning("Listening on %s without an API key: whoever reaches this port %s", address, harm)
    if "*" in settings.origins:
        logger.warning("Every origin is allowed, without an API key: any web page that you open %s", harm)

"""Running the application on uvicorn."""

import asyncio
import gc
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from rwkv7.server.address import listen
from rwkv7.server.app import create_app
from rwkv7.sessions.service import Service

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 5  # for running requests, after SIGTERM or Ctrl-C
_THREADS = 64  # each turn that is being committed holds one, and they share a sync of the disk


def run(service: Service, served_name: str, listener: socket.socket) -> None:
    """Serve on a bound socket until a signal says to stop."""
    config = uvicorn.Config(
        create_app(service, served_name),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients keep a connection, so we never close one that they are reusing
        timeout_graceful_shutdown=_GRACE_SECONDS + 2,
    )
    config.load()
    gc.set_threshold(20_000)  # each token is an object, and the default would collect every other step
    gc.freeze()  # or each full collection would walk every imported module while streams wait
    url = listen(listener, config.backlog)
    _Server(config, service, f"Serving {served_name} at {url}/v1\nChat page at {url}/").run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, banner: str) -> None:
        super().__init__(config)
        self._service = service
        self._banner = banner

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        await super().startup(sockets)
        logger.info("%s", self._banner)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Closing the engine ends each remaining request with an error that its client can read.
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._service.close)
        await super().shutdown(sockets)

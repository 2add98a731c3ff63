"""Erasing idle sessions, in the background."""

import logging
import threading
import time

from rwkv7.sessions.errors import StoreError
from rwkv7.sessions.manager import SessionManager

logger = logging.getLogger(__name__)

_LONGEST_PAUSE = 60


class Expiry:
    """A thread that erases the sessions which have not changed for `ttl` seconds."""

    def __init__(self, manager: SessionManager, ttl: float) -> None:
        self._sessions = manager
        self._ttl = ttl
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rwkv7-expiry", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            pause = min(self._ttl / 4, _LONGEST_PAUSE)
            try:
                if self._sessions.expire(time.time() - self._ttl):
                    pause = 0  # there may be more
            except StoreError as error:
                logger.warning("Cannot erase idle sessions: %s", error)

"""Failing at once while another machine is down, so that no caller waits out a timeout that one has already met."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)


class CircuitBreaker:
    """After `trip` it is `down`, until `probe` returns without an exception. A thread of its own keeps trying."""

    def __init__(self, name: str, probe: Callable[[], object], pause: float) -> None:
        self._name = name
        self._probe = probe
        self._pause = pause
        self._probing = threading.Lock()
        self._closed = threading.Event()

    @property
    def down(self) -> bool:
        return self._probing.locked()

    def trip(self, cause: str) -> None:
        if self._probing.acquire(blocking=False):
            log.warning("Cannot reach the %s: %s", self._name, cause)
            threading.Thread(target=self._recover, name="rwkv7-probe", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _recover(self) -> None:
        while not self._closed.is_set():
            try:
                self._probe()
            except Exception:  # noqa: BLE001  (if this thread ended, nothing would ever recover)
                self._closed.wait(self._pause)
            else:
                log.info("The %s answers again", self._name)
                self._probing.release()
                return

"""Telling a stalled engine from a slow one."""

from enum import Enum, auto

CHECK_SECONDS = 1.0
STALL_SECONDS = 300.0  # the default timeout

_BUSY_SHARE = 0.02  # of a core
_BUSY_TIMEOUTS = 30  # how many a busy CPU gets: one step of a large model can take it minutes
_RECOVERY_TIMEOUTS = 2  # how many more a stalled engine gets before it counts as hung


class EngineHealth(Enum):
    RUNNING = auto()
    STALLED = auto()  # it may yet recover
    HUNG = auto()


class Watchdog:
    """Measures how long the engine's loop has made no progress.

    It counts checks instead of reading a clock, so that a program that was suspended does not find its engine stalled.
    """

    def __init__(self) -> None:
        self._cpu_seconds = 0.0
        self.silent_seconds = 0.0  # since the last progress
        self._idle_seconds = 0.0  # the latest part of those in which no CPU computed either

    def record_progress(self) -> None:
        self.silent_seconds = 0.0

    def check(self, timeout: float, cpu_seconds: float) -> EngineHealth:
        """Call this every CHECK_SECONDS, with the processor time that the engine has used so far."""
        busy = cpu_seconds - self._cpu_seconds > _BUSY_SHARE * CHECK_SECONDS
        self._cpu_seconds = cpu_seconds
        self._idle_seconds = 0 if busy else min(self._idle_seconds + CHECK_SECONDS, self.silent_seconds)
        overdue = max(self._idle_seconds - timeout, self.silent_seconds - timeout * _BUSY_TIMEOUTS)
        self.silent_seconds += CHECK_SECONDS
        if overdue > timeout * _RECOVERY_TIMEOUTS:
            return EngineHealth.HUNG
        return EngineHealth.STALLED if overdue > 0 else EngineHealth.RUNNING

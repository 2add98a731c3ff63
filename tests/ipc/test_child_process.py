from types import SimpleNamespace

import pytest

from rwkv7.ipc import child_process
from rwkv7.ipc.child_process import RestartLimit, UnrecoverableError


def test_deaths_that_are_far_apart_do_not_add_up(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(child_process, "time", SimpleNamespace(monotonic=lambda: clock.now))
    limit = RestartLimit("It")
    for uptime in (1, 1, 601, 601, 601, 599):
        clock.now += uptime
        limit.record_death()
        limit.record_start()
    with pytest.raises(UnrecoverableError):
        limit.record_death()

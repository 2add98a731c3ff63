"""Telling a stalled engine from a slow one."""

import threading

import pytest
from calls import Call, exact
from random_model import write_random_model
from server import wait_until

from rwkv7.engine import watchdog
from rwkv7.engine.client import Engine
from rwkv7.engine.executor import Executor
from rwkv7.engine.scheduler import Scheduler
from rwkv7.engine.watchdog import EngineHealth, Watchdog
from rwkv7.errors import EngineError


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_SECONDS", 0.01)
    with Engine(exact(write_random_model(tmp_path / "model.pth"))) as engine:
        yield engine


@pytest.mark.parametrize(("cpu_share", "stalled", "hung"), [(0, 11, 31), (0.01, 11, 31), (1, 301, 321)])
def test_silence_is_a_stall_and_then_a_hang_and_a_busy_cpu_gets_thirty_timeouts(cpu_share, stalled, hung):
    dog = Watchdog()
    verdicts = [dog.check(10, cpu_share * second) for second in range(400)]
    assert (verdicts.index(EngineHealth.STALLED), verdicts.index(EngineHealth.HUNG)) == (stalled, hung)
    dog.record_progress()
    assert dog.check(10, cpu_share * 400) is EngineHealth.RUNNING


def test_a_step_counts_as_work_of_the_cpu(engine, monkeypatch):
    seen = []
    monkeypatch.setattr(Watchdog, "check", lambda self, timeout, seconds: seen.append(seconds) or EngineHealth.RUNNING)
    before = wait_until(lambda: seen)[0]
    Call(engine, [1] * 500).tokens()
    wait_until(lambda: seen[-1] > before)


def test_a_stall_is_noticed_without_any_request(engine, monkeypatch):
    thawed, schedule = threading.Event(), Scheduler.schedule
    monkeypatch.setattr(Scheduler, "schedule", lambda self: thawed.wait(60) and schedule(self))
    engine.stall_seconds = 0.05
    wait_until(lambda: not engine.healthy)
    engine.stall_seconds = None
    thawed.set()
    wait_until(lambda: engine.healthy)


def test_a_stalled_loop_fails_its_waiters_and_is_not_healthy_until_it_recovers(engine, monkeypatch):
    stuck, gate, launch = threading.Event(), threading.Event(), Executor.launch

    def launch_past_the_gate(self, step):
        stuck.set()
        return gate.wait(60) and launch(self, step)

    monkeypatch.setattr(Executor, "launch", launch_past_the_gate)
    call = Call(engine, [1], max_tokens=10**6)
    assert stuck.wait(60)
    engine.stall_seconds = 0.01
    assert "stalled" in str(call.end().error)
    engine.stall_seconds = None
    assert not engine.healthy
    with pytest.raises(EngineError, match="stalled"):
        Call(engine, [1])
    gate.set()
    engine.stats()
    assert len(Call(engine, [1]).tokens()) == 20
    assert engine.stats().free_slots == engine.stats().slots

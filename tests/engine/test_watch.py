"""Telling a stalled engine from a slow one, and sending to one that does not read."""

import pickle
import socket
import threading

import pytest
from calls import Call, exact
from random_model import write_random_model
from server import wait_until

from rwkv7.engine import engine as engine_module
from rwkv7.engine.engine import Engine
from rwkv7.engine.executor import Executor
from rwkv7.engine.loop import Loop
from rwkv7.engine.outbox import Outbox
from rwkv7.engine.workers import ThreadWorker


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_module, "_WATCH_SECONDS", 0.01)
    with Engine(exact(write_random_model(tmp_path / "model.pth"))) as engine:
        yield engine


@pytest.mark.parametrize(("rounds", "stalls"), [(50, False), (200, True)])
def test_a_long_step_of_a_busy_cpu_is_no_stall_unless_it_never_ends(engine, monkeypatch, rounds, stalls):
    """The limit is 5 rounds of the watch, and so 150 for a CPU that is at work."""
    looks, launch = [], Executor.launch

    def slow_launch(self, step):
        end = len(looks) + rounds
        wait_until(lambda: len(looks) >= end)
        return launch(self, step)

    monkeypatch.setattr(ThreadWorker, "computing_seconds", lambda self: looks.append(None) or 1e9 + len(looks))
    monkeypatch.setattr(Executor, "launch", slow_launch)
    engine.stall_seconds = 0.05
    assert bool(Call(engine, [1], max_tokens=1).end().error) == stalls


def test_a_step_counts_as_work_of_the_cpu(engine):
    before = engine._worker.computing_seconds()
    Call(engine, [1] * 500).tokens()
    assert engine._worker.computing_seconds() > before


def test_a_stall_is_noticed_without_any_request(engine, monkeypatch):
    thawed, handle = threading.Event(), Loop._handle
    monkeypatch.setattr(Loop, "_handle", lambda self, message: thawed.wait(60) and handle(self, message))
    engine.stall_seconds = 0.05
    wait_until(lambda: not engine.healthy)
    engine.stall_seconds = None
    thawed.set()
    wait_until(lambda: engine.healthy)


def test_an_outbox_never_waits_and_keeps_the_order():
    ours, theirs = socket.socketpair()
    outbox, messages = Outbox(ours), [bytes([index]) * (10**6 if index % 9 == 0 else 10) for index in range(100)]
    with theirs, theirs.makefile("rb") as stream:
        for _ in range(2):
            for message in messages:
                outbox.put(message)
            assert [pickle.load(stream) for _ in messages] == messages
    outbox.put("to nobody")
    outbox.close()
    wait_until(lambda: ours.fileno() == -1)

"""An engine whose state files are in S3."""

import multiprocessing
import threading

import psutil
import pytest
from calls import Call, exact, named
from random_model import write_random_model
from server import wait_until

from rwkv7.engine.client import Engine
from rwkv7.states.file_store import StateStore
from rwkv7.states.s3_process import S3Process

pytestmark = pytest.mark.replicas
HISTORIES = [[seed, 1, 2] for seed in range(60)]
STATES = [named(history, f"{index:02x}", durable=True) for index, history in enumerate(HISTORIES)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("remote") / "model.pth")


@pytest.fixture
def folder(s3):
    folder = StateStore(s3.new_url())
    for state in STATES:
        folder.open_group(state.group)
    return folder


def save_all(engine):
    fields = [{"save": (state,)} for state in STATES]
    calls = [Call(engine, history, fields=each, max_tokens=0) for history, each in zip(HISTORIES, fields, strict=True)]
    assert not any(call.end().error for call in calls)


def resume(engine, index):
    return Call(engine, [5, 6], fields={"offset": 3, "resume": (STATES[index],)}, seed=index)


@pytest.mark.slow
def test_closing_uploads_every_state_and_a_killed_s3_process_loses_none(model, folder):
    with Engine(exact(model, state_folder=folder.url)) as engine:
        save_all(engine)
        expected = [resume(engine, index).tokens() for index in range(4)]
    assert folder.present(STATES) == STATES
    with Engine(exact(model, state_folder=folder.url)) as engine:
        assert [resume(engine, index).tokens() for index in range(3)] == expected[:3]
        (child,) = (child for child in multiprocessing.active_children() if child.name == "rwkv7-s3")
        child.kill()
        assert resume(engine, 3).tokens() == expected[3]
        save_all(engine)
        assert engine.healthy


def test_a_slow_store_gets_fewer_states_instead_of_holding_requests_up(model, folder, monkeypatch):
    written, released = [], threading.Event()
    monkeypatch.setattr(
        S3Process, "write", lambda self, state_ref, state: released.wait(60) and written.append(state_ref)
    )
    with Engine(exact(model, state_folder=folder.url, device_cache=0, host_cache=0)) as engine:
        save_all(engine)
        released.set()
    assert 0 < len(written) < len(STATES)


@pytest.mark.slow
def test_an_s3_process_that_keeps_dying_ends_the_engine_for_good(model, folder):
    with Engine(exact(model, state_folder=folder.url), isolated=True) as engine:
        (child,) = multiprocessing.active_children()
        for index in range(3):
            assert resume(engine, index).end().error and engine.healthy  # a miss, for which it asked S3
            (s3_process,) = psutil.Process(child.pid).children()
            s3_process.kill()
        assert "process ended" in str(resume(engine, 3).end().error)
        assert "S3 process has died 3 times" in wait_until(lambda: engine.failure)

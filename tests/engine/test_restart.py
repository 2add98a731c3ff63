"""An engine whose process dies. Every start imports torch, so these tests make few."""

import asyncio
import multiprocessing
import threading
from queue import SimpleQueue

import psutil
import pytest
import torch
from calls import Call, exact, named
from random_model import random_weights, write_random_model
from server import wait_until

from rwkv7.engine import watchdog
from rwkv7.engine.client import Engine
from rwkv7.engine.messages import EngineRequest
from rwkv7.errors import EngineError
from rwkv7.sampling_params import Sampling
from rwkv7.states.file_store import StateStore


@pytest.fixture
def model(tmp_path):
    return write_random_model(tmp_path / "model.pth")


def child():
    (found,) = wait_until(multiprocessing.active_children)
    return psutil.Process(found.pid)


def test_a_killed_engine_comes_back_with_its_states_and_closing_cuts_a_restart_short(model, tmp_path):
    saved, folder = named([1, 2, 3], durable=True), StateStore(tmp_path / "states")
    folder.open_group(saved.group)

    def resume():
        return Call(engine, [4], fields={"offset": 3, "resume": (saved,)}, seed=1).tokens()

    def kill_and_wait():
        Call(engine, [1, 2, 3], fields={"save": (saved,)}, max_tokens=0).end()
        expected = resume()
        wait_until(lambda: folder.present([saved]))
        endless = Call(engine, [1], max_tokens=10**9)
        endless.next()
        child().kill()
        assert "process ended" in str(endless.end().error)
        assert not engine.healthy
        with pytest.raises(EngineError, match="restarting"):
            Call(engine, [1])
        wait_until(lambda: engine.healthy, 120)
        assert resume() == expected
        threads = SimpleQueue()
        engine.submit(
            EngineRequest([1], Sampling(max_tokens=1)), lambda update: threads.put(threading.current_thread())
        )
        assert threads.get(timeout=60) is threading.main_thread()

    async def serve():
        with engine.deliver_in_event_loop():
            await asyncio.to_thread(kill_and_wait)

    with Engine(exact(model, state_folder=str(tmp_path / "states")), isolated=True) as engine:
        asyncio.run(serve())
        second = child()
        second.kill()
        wait_until(lambda: not second.is_running())
        loading = child()
        loading.suspend()  # so that it would never finish
    assert not loading.is_running() and engine.failure is None


@pytest.mark.slow
def test_an_engine_that_hangs_or_raises_is_restarted_until_its_third_death(model, monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "CHECK_SECONDS", 0.01)
    with Engine(exact(model), isolated=True) as engine:
        frozen = child()
        frozen.suspend()
        engine.stall_seconds = 0.05
        wait_until(lambda: not frozen.is_running())
        engine.stall_seconds = None
        wait_until(lambda: engine.healthy, 120)

        assert "process ended" in str(
            Call(engine, [1], fields={"offset": None}).end().error
        )  # the loop cannot add to it
        assert "TypeError" in caplog.text
        wait_until(lambda: engine.healthy, 120)
        assert len(Call(engine, [1]).tokens()) == 20

        child().kill()
        assert "died 3 times" in wait_until(lambda: engine.failure)
        with pytest.raises(EngineError, match="has stopped"):
            Call(engine, [1])
        assert not multiprocessing.active_children()


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["changed since", "model.pth"])
def test_an_engine_whose_weights_have_changed_or_gone_is_not_restarted(model, cause):
    with Engine(exact(model), isolated=True) as engine:
        model.unlink()
        if cause == "changed since":
            weights = random_weights()
            weights["head.weight"] *= 2
            torch.save(weights, model)
        child().kill()
        assert cause in wait_until(lambda: engine.failure, 120)
        assert not engine.healthy and not multiprocessing.active_children()

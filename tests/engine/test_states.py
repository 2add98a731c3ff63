"""States on their way between device, host and files, and tuned states, on whichever device there is."""

import errno
import os
import re
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from calls import Call, exact, named
from official import official_model
from random_model import random_weights, write_random_model

from rwkv7.engine.client import Engine
from rwkv7.engine.executor import Executor
from rwkv7.engine.scheduler import Scheduler
from rwkv7.engine.worker import ThreadWorker
from rwkv7.errors import RequestError, StateMissing
from rwkv7.options.engine import EngineOptions
from rwkv7.states.file_store import StateStore
from rwkv7.weights.errors import LoadError

HISTORIES = [[seed, *range(seed, seed + 70)] for seed in range(12)]
STATES = [named(history, f"{index:02x}", durable=True) for index, history in enumerate(HISTORIES)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("states") / "model.pth")


@pytest.fixture
def options(model, tmp_path):
    return EngineOptions(model=str(model), max_batch=4, state_folder=str(tmp_path / "states"))


def save(engine, options, index):
    StateStore(options.state_folder).open_group(STATES[index].group)
    return Call(engine, HISTORIES[index], fields={"save": (STATES[index],)}, max_tokens=0)


def resume(engine, index):
    state = STATES[index]
    return Call(engine, [5, 6], fields={"offset": state.position, "resume": (state,)}, seed=index, logprobs=0)


def logprobs(call):
    call.tokens()
    return [update.logprobs.logprob for update in call.updates]


def files(options):
    return [os.path.join(folder, name) for folder, _, names in os.walk(options.state_folder) for name in names]


@pytest.mark.parametrize("budgets", [{"device_cache": 0}, {"device_cache": 0, "host_cache": 0}])
def test_a_state_is_bit_identical_from_the_host_from_a_file_and_after_a_restart(options, budgets):
    with Engine(replace(options, **budgets)) as engine:
        expected = []
        for index in range(len(STATES)):
            save(engine, options, index)
            expected.append(logprobs(resume(engine, index)))
        assert [logprobs(resume(engine, index)) for index in range(len(STATES))] == expected
        usage = engine.stats()
        assert usage.device.used == usage.device.budget
        assert 0 < usage.host.used <= usage.host.budget
    with Engine(replace(options, **budgets)) as engine:
        assert [logprobs(resume(engine, index)) for index in range(len(STATES))] == expected
        for index, call in enumerate([resume(engine, index) for index in range(len(STATES))]):
            assert logprobs(call)[0] == pytest.approx(expected[index][0], abs=0.02)


@pytest.mark.slow
def test_closing_a_child_process_finishes_and_writes_what_was_under_way(options):
    with Engine(options, isolated=True) as engine:
        for index in range(len(STATES)):
            save(engine, options, index)
    assert StateStore(options.state_folder).present(STATES) == STATES


@pytest.mark.parametrize(("seconds_a_step", "finishes"), [(10, True), (70, False)])
def test_closing_reads_for_a_minute_and_says_what_it_left(options, monkeypatch, caplog, seconds_a_step, finishes):
    clock, closing, launch = SimpleNamespace(now=1), threading.Event(), Executor.launch

    def launch_slowly(self, step):
        closing.wait()
        clock.now += seconds_a_step
        return launch(self, step)

    stop = ThreadWorker.stop
    monkeypatch.setattr(ThreadWorker, "stop", lambda self: (stop(self), closing.set()))
    monkeypatch.setattr(Executor, "launch", launch_slowly)
    monkeypatch.setattr("rwkv7.engine.core.time", SimpleNamespace(monotonic=lambda: clock.now))
    with Engine(options) as engine:
        for index in range(len(STATES)):
            save(engine, options, index)
    left = len(STATES) - len(StateStore(options.state_folder).present(STATES))
    assert (left == 0) == finishes
    assert re.findall(r"save the states of (\d+) sessions", caplog.text) == ([] if finishes else [str(left)])


def test_a_damaged_or_foreign_file_is_a_miss_that_harms_no_other(options, tmp_path):
    with Engine(options) as engine:
        for index in range(3):
            save(engine, options, index)
    cut, flipped, _ = sorted(files(options))
    os.truncate(cut, 1000)
    with open(flipped, "r+b") as stream:
        stream.seek(5000)
        stream.write(b"damage")
    with Engine(options) as engine:
        assert [type(resume(engine, index).end().error) for index in range(3)] == [
            StateMissing,
            StateMissing,
            type(None),
        ]

    weights = random_weights()
    weights["blocks.1.ffn.key.weight"][7, 7] += 0.5
    torch.save(weights, tmp_path / "other.pth")
    for other in (replace(options, model=str(tmp_path / "other.pth")), replace(options, dtype="float32")):
        with Engine(other) as engine:
            assert isinstance(resume(engine, 2).end().error, StateMissing)


def test_forgetting_need_not_wait_for_a_loop_that_is_held_up(options, monkeypatch):
    returned, in_time = threading.Event(), []
    monkeypatch.setattr(Scheduler, "forget", lambda self, group: in_time.append(returned.wait(30)))
    with Engine(options) as engine:
        engine.forget(STATES[0].group, wait=False)
        returned.set()
    assert in_time and all(in_time)


@pytest.mark.parametrize("wait", [True, False])
def test_forgetting_clears_every_tier(options, wait):
    with Engine(options) as engine:
        save(engine, options, 0)
    with Engine(options) as engine:
        resume(engine, 0).tokens()
        save(engine, options, 1).end()
        for index in (0, 1):
            engine.forget(STATES[index].group, wait=wait)
            assert isinstance(resume(engine, index).end().error, StateMissing)
        assert (engine.stats().device.used, engine.stats().host.used) == (0, 0)
    assert files(options) == []


def test_a_full_disk_costs_only_the_files(options, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with Engine(replace(options, device_cache=0, host_cache=0)) as engine:
        assert [save(engine, options, index).end().error for index in range(5)] == [None] * 5
    assert files(options) == []
    assert caplog.text.count("No space left") == 1


def test_a_state_moves_to_another_engine_once_checked(options, tmp_path):
    with Engine(options) as engine:
        save(engine, options, 0)
        expected, state = logprobs(resume(engine, 0)), engine.read_state(STATES[0])
        assert engine.read_state(STATES[1]) is None
    other = replace(options, state_folder=str(tmp_path / "other"), device="cpu")
    with Engine(other) as engine:
        StateStore(other.state_folder).open_group(STATES[0].group)
        wkv = state.tensors["wkv"]
        changes = [{"wkv": wkv[1:]}, {"wkv": wkv * np.nan}, {"keys": wkv}]
        for wrong in ({"fingerprint": "0"}, {"position": 3}, *({"tensors": state.tensors | c} for c in changes)):
            with pytest.raises(RequestError):
                engine.write_state(STATES[0], state._replace(**wrong))
        engine.write_state(STATES[0], state)
        assert logprobs(resume(engine, 0))[0] == pytest.approx(expected[0], abs=0.02)


def tuned(wkv):
    return {f"blocks.{layer}.att.time_state": matrices.contiguous() for layer, matrices in enumerate(wkv)}


def test_tuned_states_in_both_orientations_share_a_batch_and_match_the_official_package(model, tmp_path):
    wkv, theirs = torch.randn(2, 2, 64, 64) * 0.3, official_model(model)
    torch.save(tuned(wkv), tmp_path / "a.pth")
    safetensors.torch.save_file(tuned(wkv.mT), tmp_path / "b.state")
    state = [part for matrices in wkv for part in (torch.zeros(128), matrices.clone(), torch.zeros(128))]
    expected = [float(theirs.forward([1, 2], start)[0].log_softmax(0).max()) for start in (state, None)]
    with Engine(exact(model, states=(("a", str(tmp_path / "a.pth")), ("b", str(tmp_path / "b.state"))))) as engine:
        assert engine.states["a"] == engine.states["b"]
        calls = [Call(engine, [1, 2], fields={"initial": name}, temperature=0, logprobs=0) for name in ("a", "b", None)]
        assert [logprobs(call)[0] for call in calls] == pytest.approx([expected[0], *expected], abs=1e-4)
        assert abs(expected[0] - expected[1]) > 0.01
        with pytest.raises(RequestError, match="no state named"):
            Call(engine, [1], fields={"initial": "c"})


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (tuned(torch.zeros(3, 2, 64, 64)), "3 layers"),
        (tuned(torch.zeros(2, 4, 64, 64)), r"\(4, 64, 64\)"),
        (tuned(torch.full((2, 2, 64, 64), torch.nan)), "not finite"),
        ({"emb.weight": torch.zeros(1)}, "no blocks.N.att.time_state"),
    ],
)
def test_a_tuned_state_that_does_not_fit_is_refused(model, tmp_path, tensors, cause):
    torch.save(tensors, tmp_path / "state.pth")
    with pytest.raises(LoadError, match=cause):
        Engine(exact(model, states=(("a", str(tmp_path / "state.pth")),)))

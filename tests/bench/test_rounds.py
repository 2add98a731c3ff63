"""`rwkv7 bench --mode rounds`, on a clock that counts the rows of each step."""

from types import SimpleNamespace

import pytest

from rwkv7.bench import rounds
from rwkv7.bench.cases import Case
from rwkv7.engine.executor import Executor
from rwkv7.errors import RequestError
from rwkv7.options.engine import EngineOptions

OPTIONS = EngineOptions(model="demo", device="cpu")


def test_a_round_is_timed_against_a_plain_step(monkeypatch):
    seconds, launch = [], Executor.launch
    monkeypatch.setattr(Executor, "launch", lambda self, step: seconds.append(step.token_count) or launch(self, step))
    monkeypatch.setattr(rounds, "time", SimpleNamespace(perf_counter=lambda: sum(seconds)))
    (result,) = rounds.time_rounds(OPTIONS, [Case(1, 60)], prompt_tokens=5, guesses=2)
    assert result.step_ms == 1000
    assert 1.9 < result.guesses_per_round < 2  # the last rounds have no room for all
    assert result.steps_per_round == pytest.approx(1 + result.guesses_per_round, abs=0.05)


def test_a_case_that_runs_no_round_is_refused():
    with pytest.raises(RequestError, match="too many sequences"):
        rounds.time_rounds(OPTIONS, [Case(9, 4)], prompt_tokens=1, guesses=1)

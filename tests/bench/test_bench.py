"""That `rwkv7 bench` does the work that it reports. How fast is not a test's business."""

import asyncio
import json
import os
import subprocess
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from models import CPU_HALF, EXACT, TRITON, make_runner, quantized
from random_model import write_random_model
from server import RWKV7, environment, serve

from rwkv7.bench.cases import Case, LongPrompt, Result, parse_cases
from rwkv7.bench.forward import _passes, time_forward
from rwkv7.bench.generate import ROUNDS
from rwkv7.bench.http import _longest_pause_ms, time_server
from rwkv7.bench.official import official_model
from rwkv7.bench.roofline import Ceilings, add_generation_shares
from rwkv7.errors import RequestError
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.checkpoint import open_checkpoint
from rwkv7.weights.synthetic import synthetic_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("bench") / "model.pth")


def bench(*arguments):
    command = [*RWKV7, "bench", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_json_lists_each_case_and_the_official_package(model):
    results = json.loads(bench("--model", model, "--device", "cpu", "--cases", "1x1,3x5", "--json", "--peers"))
    assert [result["case"] for result in results] == ["1x1", "3x5"]
    assert results[1]["tokens_per_second"] == pytest.approx(15_000 / results[1]["milliseconds"])
    assert all(result["share_of_limit"] > 0 for result in results)
    assert [list(result.get("peers", ())) for result in results] == [["rwkv"], []]


def test_the_official_packages_compiler_stays_out_of_the_results(model, monkeypatch, capfd):
    def build(name):
        os.write(1, b"[1/4] nvcc\n")  # as ninja does, past sys.stdout
        return SimpleNamespace(RWKV=lambda **options: print("Loading"))

    monkeypatch.setattr("rwkv7.bench.official.import_module", build)
    official_model(model)
    os.write(1, b"[]")
    assert capfd.readouterr() == ("[]", "[1/4] nvcc\nLoading\n")


def test_generation_prints_a_table(model):
    lines = bench("--model", model, "--device", "cpu", "--mode", "generate", "--cases", "2x4").splitlines()
    assert lines[0].split() == ["case", "tokens/s", "ms", "of", "the", "limit"]
    assert lines[-1].split()[0] == "2x4"


@pytest.mark.slow
def test_a_running_server(model):
    with serve(model, "--device", "cpu", "--api-key", "k") as server:
        options = ["--cases", "3x4", "--api-key", "k", "--json"]
        (result,) = json.loads(bench("--url", f"{server.url}/v1", "--long-prompt", 3000, *options))
        assert {"tokens_per_second", "first_token_ms"} <= result.keys()
        assert 0 < result["long_prompt_pause_ms"] <= result["longest_pause_ms"]
        assert "share_of_limit" not in result
        here = ["--url", server.url, *options, "--same-machine", "--model", model, "--device", "cpu"]
        for beside in ([], ["--long-prompt", 300]):
            (result,) = json.loads(bench(*here, *beside))
            assert result["share_of_limit"] > 0 and "long_prompt" not in result
        (timed,) = time_server(server.url, [Case(1, 1)], 4, 3000, "k")
        assert timed.long_prompt.tokens == 3000 and timed.long_prompt.seconds > timed.long_prompt.rounds * timed.seconds
        for path, key, cause in [("/elsewhere", "k", "status 404"), ("", None, "needs a key"), ("", "a\nb", "ASCII")]:
            with pytest.raises(RequestError, match=cause):
                time_server(server.url + path, [Case(1, 1)], 4, None, key)
    with pytest.raises(RequestError, match="is a server running there"):
        time_server(server.url, [Case(1, 1)], 4, None)


def test_a_long_prompt_that_outlasts_the_streams_is_timed_to_its_end(monkeypatch):
    now = 0

    async def stream(url, route, body, key):
        nonlocal now
        if len(body["prompt"]) == 300:
            for _ in range(20):  # the streams, which never wait, end first
                await asyncio.sleep(0)
            now += 100
        now += 1
        return SimpleNamespace(sent=0, arrivals=[now], first_token_seconds=1)

    monkeypatch.setattr("rwkv7.bench.http.stream", stream)
    monkeypatch.setattr("rwkv7.bench.http.time", SimpleNamespace(perf_counter=lambda: now))
    (timed,) = time_server("", [Case(1, 1)], 4, 300)
    assert timed.seconds == 1
    assert timed.long_prompt == LongPrompt(300, ROUNDS, ROUNDS + 101)


@pytest.mark.parametrize(("span", "seconds"), [((), 9), ((6.5, 7.5), 2), ((4, 7), 5), ((7, 12), 9), ((30, 40), 0)])
def test_a_pause_counts_whole_in_a_span_that_holds_any_of_it(span, seconds):
    replies = [SimpleNamespace(arrivals=[0, 5, 7, 8]), SimpleNamespace(arrivals=[11, 20])]
    assert _longest_pause_ms(replies, *span) == 1000 * seconds


@pytest.mark.parametrize("case", [Case(40, 1), Case(40, 3), Case(3, 100), Case(2, 700)])
def test_sliced_cases_read_every_token_and_predict_once_a_sequence(model, case):
    runner = make_runner(open_checkpoint(model), EXACT, slots=40, sequences=40, rows=256)
    runner.pool.clear(range(40))
    passes = list(_passes(runner, case, seed=0))
    for feeds in passes:
        runner.forward(feeds)
    assert sum(len(feed.tokens) for feeds in passes for feed in feeds) == case.total
    assert sorted(feed.slot for feeds in passes for feed in feeds if feed.predict) == list(range(case.sequences))


@pytest.mark.parametrize(("case", "limit"), [(Case(1, 1), 1460), (Case(256, 1), 129_000), (Case(1, 8192), 257_000)])
def test_limits_agree_with_those_worked_out_separately_for_an_h100(case, limit):
    half = replace(CPU_HALF, state_dtype=torch.float16)
    seconds = Ceilings(3.09e12, 656e12).forward_seconds(case, synthetic_checkpoint("1.5B").shape, half)
    assert case.total / seconds == pytest.approx(limit, rel=0.03)


def test_a_limit_leaves_out_the_writes_that_are_deferred():
    seconds = Ceilings(3.09e12, 656e12).forward_seconds(Case(256, 1), synthetic_checkpoint("1.5B").shape, TRITON)
    weights, states = 2.79e9, 256 * 6.3e6
    assert seconds == pytest.approx((weights + 1.25 * states) / 3.09e12, rel=0.03)


@pytest.mark.parametrize(
    ("case", "prompt_tokens", "seconds"),
    [
        (Case(1, 1000), 1, 1000 / 1460),
        (Case(1, 1), 8192, 8192 / 257_000),
        (Case(256, 256), 64, 256 * 256 / 129_000),  # the prompts' operations fit into the time of the bytes
    ],
)
def test_the_limit_of_generation_counts_a_pass_for_each_token(case, prompt_tokens, seconds):
    half = replace(CPU_HALF, state_dtype=torch.float16)
    found = Ceilings(3.09e12, 656e12).generation_seconds(case, prompt_tokens, synthetic_checkpoint("1.5B").shape, half)
    assert found == pytest.approx(seconds, rel=0.03)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_cpu_may_multiply_quantized_weights_four_times_as_fast(mode):
    limit, shape = Ceilings(35e9, 150e9).forward_seconds, synthetic_checkpoint("1.5B").shape
    dense, rounded = (limit(Case(1, 512), shape, backend) for backend in (CPU_HALF, quantized(CPU_HALF, mode)))
    assert dense / rounded == pytest.approx(4)


def share_on_a_cpu(seconds, beside=None):
    result, cpu = Result(Case(1, 1), seconds, beside), replace(CPU_HALF, state_dtype=torch.float16)
    add_generation_shares([result], 1, synthetic_checkpoint("1.5B").shape, cpu)
    return result.share_of_limit


@pytest.mark.parametrize(("tokens", "least"), [(100_000, 100_000 / 257_000), (10, 3 / 1460)])
def test_a_long_prompt_counts_once_against_the_time_of_the_whole_run(monkeypatch, tokens, least):
    monkeypatch.setattr(Ceilings, "measure", lambda backend: Ceilings(3.09e12, 656e12))
    assert share_on_a_cpu(0.1, LongPrompt(tokens, rounds=3, seconds=2)) == pytest.approx(least / 2, rel=0.03)


def test_results_outlive_a_limit_that_cannot_be_measured(model, monkeypatch, caplog):
    monkeypatch.setattr(Ceilings, "measure", lambda backend: torch.empty(2**60, dtype=torch.uint8))
    assert share_on_a_cpu(1) is None
    (result,) = time_forward(EngineOptions(model=str(model), device="cpu"), [Case(1, 1)], peers=False)
    assert result.seconds > 0 and result.share_of_limit is None
    assert caplog.text.count("Cannot measure the limit") == 2 and "allocate" in caplog.text


def test_the_model_is_gone_before_the_limit_is_measured(model, monkeypatch):
    alive, at_measuring = weakref.WeakSet(), []
    monkeypatch.setattr("rwkv7.bench.forward._time", lambda runner, case: alive.add(runner) or len(alive))
    monkeypatch.setattr(Ceilings, "measure", lambda backend: at_measuring.append(len(alive)) or Ceilings(1e12, 1e12))
    (result,) = time_forward(EngineOptions(model=str(model), device="cpu"), [Case(1, 1)], peers=False)
    assert (result.seconds, at_measuring) == (1, [0])


@pytest.mark.parametrize("seconds", [1e-4, 1])
def test_only_a_share_above_the_limit_is_doubted(monkeypatch, caplog, seconds):
    monkeypatch.setattr(Ceilings, "measure", lambda backend: Ceilings(3.09e12, 656e12))
    assert share_on_a_cpu(seconds) == pytest.approx(1 / 1460 / seconds, rel=0.03)
    assert ("beats the limit" in caplog.text) == (seconds < 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--url URL --mode forward", "only be timed generating"),
        ("--long-prompt 9", "needs --url"),
        ("--url URL --same-machine", "the server's --model"),
        ("--mode generate --peers", "forward, wkv and attention"),
    ],
)
def test_options_that_do_not_go_together_are_refused(arguments, cause):
    command = [*RWKV7, "bench", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(COLUMNS="200"), check=False)
    assert done.returncode == 2 and cause in done.stderr


@pytest.mark.parametrize("text", ["", "1", "0x1", "1x", "1x1,", "ax2", "1x1x1"])
def test_bad_cases_are_named(text):
    with pytest.raises(RequestError, match="is not a case"):
        parse_cases(text)

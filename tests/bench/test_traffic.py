"""That `rwkv7 bench --request-rate` sends the traffic that it describes, and accounts for every request."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from scripted_engine import ScriptedEngine
from server import serve_scripted
from typer.testing import CliRunner

from rwkv7.bench.client import TimedResponse
from rwkv7.bench.traffic import Traffic, time_traffic
from rwkv7.cli import app
from rwkv7.errors import EngineError, RequestError
from rwkv7.options.server import Limits

SMALL = Traffic(request_rate=1000, requests=12, prompt_tokens=60, output_tokens=5, seed=3)
FLAGS = "--request-rate 1000 --num-prompts 12 --prompt-tokens 60 --output-tokens 5 --seed 3"


def bench(arguments):
    return CliRunner().invoke(app, ["bench", "--model", "demo", *arguments.split()])


def test_arrivals_are_poisson_and_lengths_log_normal_around_their_means():
    seconds, prompts, outputs = np.array(list(Traffic(50, requests=20_000).arrivals())).T
    gaps = np.diff(seconds)
    assert (gaps.mean(), gaps.std()) == pytest.approx((1 / 50, 1 / 50), rel=0.03)
    for lengths, mean in [(prompts, 600), (outputs, 230)]:
        assert lengths.mean() == pytest.approx(mean, rel=0.03)
        assert np.percentile(lengths / mean, [5, 95]) == pytest.approx([0.2, 2.7], rel=0.06)
    assert min(arrival.output_tokens for arrival in Traffic(50, output_tokens=1).arrivals()) == 1
    assert list(SMALL.arrivals()) == list(SMALL.arrivals()) != list(replace(SMALL, seed=4).arrivals())


def test_two_runs_send_the_same_lengths_and_share_no_prefix():
    engine = ScriptedEngine("a" * 200)
    with serve_scripted(engine) as http:
        (figures,) = json.loads(bench(f"--url {http.base_url} {FLAGS} --json").stdout)
        table = bench(f"--url {http.base_url} {FLAGS}").stdout
    planned = [(arrival.prompt_tokens, arrival.output_tokens) for arrival in SMALL.arrivals()]
    pairs = zip(engine.prompts, engine.generating, strict=True)
    assert sorted((len(prompt), sent.sampling.max_tokens) for prompt, sent in pairs) == sorted(2 * [(1, 1), *planned])
    assert len({tuple(prompt[:6]) for prompt in engine.prompts if len(prompt) > 1}) == 24
    assert (figures["completed"], figures["failed"]) == (12, 0)
    mean_reply = sum(output for _, output in planned) / 12
    assert figures["tokens_per_second"] / figures["requests_per_second"] == pytest.approx(mean_reply)
    assert "p99" in table and table.splitlines()[-1].split()[:2] == ["12", "0"]


def test_requests_arrive_while_none_is_answered_and_broken_streams_are_counted():
    engine = ScriptedEngine(["a", *[None] * 12])
    with ThreadPoolExecutor() as pool, serve_scripted(engine) as http:
        run = pool.submit(time_traffic, str(http.base_url), SMALL)
        for request_id in [engine.held.get(timeout=20) for _ in range(12)]:
            engine.send(request_id, None, "", error=EngineError("It broke."))
        figures = run.result(20)
    assert (figures["completed"], figures["failed"], figures["failures"]) == (0, 12, {"ended early": 12})
    assert "first_token_ms" not in figures


def test_more_streams_are_open_at_once_than_the_soft_limit_on_files(request):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    with serve_scripted(ScriptedEngine("a" * 200)) as http:
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 10, limits[1]))
        figures = time_traffic(str(http.base_url), replace(SMALL, request_rate=1e6, requests=50))
    assert figures["completed"] == 50


def test_refusals_are_shown_and_a_missing_server_is_an_error():
    refused = sum(arrival.prompt_tokens > 50 for arrival in SMALL.arrivals())
    with serve_scripted(ScriptedEngine("a" * 200), limits=Limits(max_prompt_tokens=50)) as http:
        *_, row, note = bench(f"--url {http.base_url} {FLAGS}").stdout.splitlines()
    assert 0 < refused < 12 and row.split()[:2] == [str(12 - refused), str(refused)]
    assert note == f"{refused} failed: status 400"
    with pytest.raises(RequestError, match="is a server running there"):
        time_traffic(str(http.base_url), SMALL)


def test_first_tokens_count_from_the_scheduled_arrival(monkeypatch):
    traffic = replace(SMALL, request_rate=1e6, requests=101)
    times = iter([(0, 0), *((arrival.seconds, index) for index, arrival in enumerate(traffic.arrivals()))])
    clock = iter([0])

    async def stream(url, route, body, key):
        due, index = next(times)
        return SimpleNamespace(arrivals=[due + index, due + 3 * index])

    monkeypatch.setattr("rwkv7.bench.http.stream", stream)
    # After its start, the client is always late.
    monkeypatch.setattr("rwkv7.bench.traffic.time", SimpleNamespace(perf_counter=lambda: next(clock, 7)))
    figures = time_traffic("", traffic)
    found = [figures[name] for name in ("first_token_ms", "first_token_p99_ms", "pause_ms", "pause_p99_ms")]
    assert found == pytest.approx([50_000, 99_000, 100_000, 198_000], abs=1e-3)


def test_a_keep_alive_is_not_a_first_token():
    reply = TimedResponse()
    reply.on_body(b": keep-alive\n\n")
    between = time.perf_counter()
    reply.on_body(b"data: {}\n\n")
    assert len(reply.arrivals) == 1 and reply.arrivals[0] >= between


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--request-rate 5", "needs --url"),
        ("--url URL --request-rate 0", "more than 0"),
        ("--url URL --request-rate nan", "more than 0"),
        ("--url URL --request-rate 5 --num-prompts 0", "--num-prompts"),
        ("--url URL --request-rate 5 --cases 1x1", "excludes --cases"),
        ("--url URL --output-tokens 5", "needs --request-rate"),
    ],
)
def test_bad_options_are_refused(arguments, cause):
    done = bench(arguments)
    assert done.exit_code == 2 and cause in done.stderr.splitlines()[-1]

"""That the benchmarks time the work which they count, on clocks that the tests set."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from random_model import write_random_model

from rwkv7 import LLM, RequestError
from rwkv7.bench import attention, clock, forward, generate, http, rounds, wkv
from rwkv7.bench.cases import Case
from rwkv7.bench.client import TimedResponse
from rwkv7.bench.roofline import Ceilings
from rwkv7.model.runner import Runner
from rwkv7.options.engine import EngineOptions


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.setattr(Ceilings, "measure", lambda placement: Ceilings(1e13, 1e15))
    return EngineOptions(model=str(write_random_model(tmp_path / "model.pth")), device="cpu")


def uses_the_whole_sampler(settings):
    penalties = settings["presence_penalty"] > 0 and settings["frequency_penalty"] > 0
    return penalties and settings["temperature"] > 0 and settings["top_p"] < 1


def test_a_time_is_the_median_of_the_runs_after_the_first(monkeypatch):
    runs, passed = iter([1.5, 9, 1, 2, 3, 5, 6, 7, 1]), []
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: sum(passed)))
    assert clock.median_seconds(lambda: passed.append(next(runs)), torch.device("cpu")) == 4
    assert len(passed) == 9


def test_forward_passes_vary_their_tokens_by_sequence_and_by_pass(options, monkeypatch):
    passes = []
    monkeypatch.setattr(Runner, "forward", lambda self, feeds: passes.append(tuple(feed.tokens[0] for feed in feeds)))
    forward.time_forward(options, [Case(16, 1)], peers=False)
    assert len(set(passes)) >= 8
    assert all(len(set(tokens)) > 12 for tokens in passes)


def test_generation_samples_every_token_that_it_counts(options, monkeypatch):
    replies, real_generate = [], LLM.generate

    def spy(llm, prompts, params):
        assert uses_the_whole_sampler(vars(params))
        completions = real_generate(llm, prompts, params)
        replies.extend(completions)
        return completions

    monkeypatch.setattr(LLM, "generate", spy)
    monkeypatch.setattr(generate, "time", SimpleNamespace(perf_counter=lambda: len(replies)))
    (result,) = generate.time_generation(options, [Case(2, 5)], prompt_tokens=7)
    found = [(reply.prompt_tokens, reply.cached_tokens, len(reply.token_ids)) for reply in replies]
    assert found == [(7, 0, 5)] * 2 * generate.ROUNDS
    assert result.seconds == 2


def test_cases_that_exceed_the_context_are_not_timed(options, tmp_path):
    options = replace(options, model=str(write_random_model(tmp_path / "x.pth", attention_layers=1)))
    with pytest.raises(RequestError, match="1x8 does not fit"):
        generate.time_generation(options, [Case(1, 8)], prompt_tokens=6140)
    with pytest.raises(RequestError, match="1x8 does not fit"):
        rounds.time_rounds(options, [Case(1, 8)], prompt_tokens=6140, guesses=3)
    with pytest.raises(RequestError, match="1x6145 does not fit"):
        forward.time_forward(options, [Case(1, 6144), Case(1, 6145)], peers=False)
    assert generate.time_generation(replace(options, attention_window=16), [Case(1, 8)], prompt_tokens=6140)


def test_a_servers_streams_are_sampled_and_timed_from_their_sending(monkeypatch):
    bodies, ticks = [], count()

    async def stream(url, route, body, key):
        bodies.append(body)
        reply = TimedResponse()
        for _ in range(3):
            reply.on_body(b"data")
        return reply

    monkeypatch.setattr(http, "stream", stream)
    monkeypatch.setattr("rwkv7.bench.client.time", SimpleNamespace(perf_counter=lambda: 0.25 * next(ticks)))
    (result,) = http.time_server("", [Case(2, 5)], 7, None)
    assert [(len(body["prompt"]), body["max_tokens"]) for body in bodies[1:]] == [(7, 5)] * 2 * generate.ROUNDS
    assert all(map(uses_the_whole_sampler, bodies))
    assert result.first_token_ms == result.longest_pause_ms == 250


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "kernel", "matrices"),
    [(Case(8, 1), "wkv_decode", 8 + 8), (Case(80, 1), "wkv_deferred", 80 + 20), (Case(2, 100), "wkv_prefill", None)],
)
def test_the_wkv_kernels_are_timed_on_every_row(options, monkeypatch, case, kernel, matrices):
    outputs, run = [], getattr(wkv, kernel)

    def spy(*arguments):
        outputs.append(arguments[-1].fill_(torch.nan))
        run(*arguments)

    monkeypatch.setattr(wkv, kernel, spy)
    (result,) = wkv.time_wkv(EngineOptions(model=options.model), [case], peers=False)
    assert outputs[-1].shape == (case.total, 128) and outputs[-1].isfinite().all()
    matrix_bytes = 2 * 64 * 64 * 2  # two heads in float16, read or written
    assert result.state_terabytes_per_second == (matrices and matrices * matrix_bytes / result.seconds / 1e12)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [Case(8, 1), Case(2, 100)])
@pytest.mark.parametrize("quantize", [None, "w8a8"])
def test_attention_is_timed_on_every_row(options, monkeypatch, case, quantize):
    calls, run = [], attention.attend

    def spy(gpu, scratch, inputs, ring, batch, out, window):
        calls.append((scratch, out.fill_(torch.nan)))
        run(gpu, scratch, inputs, ring, batch, out, window)

    monkeypatch.setattr(attention, "attend", spy)
    (result,) = attention.time_attention(EngineOptions(model=options.model, quantize=quantize), [case], peers=True)
    scratch, out = calls[-1]
    assert out.shape == (case.total, 128) and out.isfinite().all()
    assert (scratch.int8_keys is not None) == (quantize == "w8a8" and case.tokens > 1)
    assert result.peers["sdpa"] > 0

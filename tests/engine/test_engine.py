"""The whole engine on a real model."""

import multiprocessing
import socket

import pytest
import torch
from calls import Call, exact
from official import official_model
from random_model import random_weights, write_random_model
from rig import HAS_FP8

from rwkv7.engine.client import Engine
from rwkv7.engine.executor import Executor
from rwkv7.errors import EngineError, RequestError
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.errors import LoadError


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("engine") / "model.pth")


@pytest.fixture(scope="module")
def engine(model):
    with Engine(exact(model, max_batch=4)) as engine:
        yield engine


SETTINGS = [
    {"temperature": 0},
    {"seed": 1},
    {"seed": 2, "top_p": 0.5, "presence_penalty": 2, "frequency_penalty": 0.1, "penalty_decay": 0.9},
    {"seed": -3, "top_k": 5, "temperature": 1.5, "max_tokens": 7},
    {"seed": 2**64 - 1, "logit_bias": {7: 4.0, 9: -100.0}},
    {"temperature": 0, "frequency_penalty": 1},
    {"seed": 1, "max_tokens": 1},
    {"seed": 4, "min_p": 0.1, "repetition_penalty": 1.5, "min_tokens": 9, "stop_token_ids": tuple(range(0, 256, 2))},
]


def staggered_and_alone(engine, prompts):
    alone = [Call(engine, prompt, **settings).tokens() for prompt, settings in zip(prompts, SETTINGS, strict=True)]
    calls = []
    for prompt, settings in zip(prompts, SETTINGS, strict=True):
        calls.append(Call(engine, prompt, **settings))
        calls[-1].next()
    return [call.tokens() for call in calls], alone


def test_staggered_requests_each_equal_their_solo_run(engine):
    together, alone = staggered_and_alone(
        engine, [torch.randint(256, (n,)).tolist() for n in (3, 1, 700, 2, 65, 9, 30, 12)]
    )
    assert together == alone


def parked_and_alone(engine, settings):
    """Two runs of four choices that fill the slots. In the second, another owner's requests displace some."""
    runs, prompt = [], torch.randint(256, (20,)).tolist()
    for newcomers in (0, 2):
        choices = [Call(engine, prompt, fields={"call": -1}, **settings | {"max_tokens": 120}) for _ in range(4)]
        for choice in choices:
            choice.next()
        others = [Call(engine, [1], fields={"owner": "other"}, max_tokens=3) for _ in range(newcomers)]
        assert all(other.tokens() for other in others)
        assert not others or max(choice.queue.qsize() for choice in choices) < 119, "they did not wait for the end"
        runs.append([choice.tokens() for choice in choices])
    return runs


PENALISED = SETTINGS[2] | {"repetition_penalty": 1.3, "logit_bias": {7: 2.0}}


def test_a_parked_sequence_goes_on_as_if_it_had_not_been(engine):
    alone, parked = parked_and_alone(engine, PENALISED)
    assert parked == alone


@pytest.mark.gpu
def test_a_parked_sequence_goes_on_as_if_it_had_not_been_on_a_gpu(model):
    with Engine(EngineOptions(model=str(model), max_batch=4)) as engine:
        alone, parked = parked_and_alone(engine, PENALISED)
    assert parked == alone


@pytest.mark.parametrize("stop", [{"stop_token_ids": (65,)}, {"stop": ("A",)}])
def test_no_stop_ends_a_reply_before_min_tokens(engine, stop):
    tokens = Call(engine, [1], logit_bias={65: 100.0}, min_tokens=5, **stop).tokens()
    assert [token == 65 for token in tokens] == ["stop" in stop] * 5 + [True]


def test_the_repetition_penalty_covers_the_prompt_even_where_its_state_is_cached(engine):
    prompt = list(range(1, 200))
    first, again = (
        Call(engine, prompt, [198], temperature=0, repetition_penalty=100, logit_bias={0: -100.0}) for _ in range(2)
    )
    assert min(first.tokens()[:5]) >= 200
    assert (again.tokens(), again.end().cached_tokens) == (first.tokens(), 198)


@pytest.mark.gpu
def test_staggered_requests_on_the_fused_kernels():
    with Engine(EngineOptions(model="demo", max_batch=4)) as engine:
        words = ["river", "dog " * 3000, "house", "tree", "book", "cat", "road", "bird"]
        prompts = [[0, *engine.tokenizer.encode(f"User: What is a {word}?\n\nAssistant:")] for word in words]
        together, alone = staggered_and_alone(engine, prompts)
        assert together == alone  # the demo model's choices are far enough from ties for fp16
        assert Call(engine, prompts[0], cache=(5,), temperature=0).tokens() == alone[0]
        resumed = Call(engine, prompts[0], cache=(5,), temperature=0)
        assert (resumed.tokens(), resumed.end().cached_tokens) == (alone[0], 5)


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "int8", "w8a8", "fp8"])
def test_nothing_compiles_once_the_engine_is_ready(model, monkeypatch, quantize):
    import triton

    if quantize == "fp8" and not HAS_FP8:
        pytest.skip("this card has no FP8")
    compiled = []
    with Engine(EngineOptions(model=str(model), max_batch=8, quantize=quantize)) as engine:
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **launch: compiled.append(launch["repr"]))
        staggered_and_alone(engine, [torch.randint(256, (n,)).tolist() for n in (3, 1, 9000, 2, 65, 200, 30, 12)])
        for scored in (False, False, True):  # saving, resuming and scoring
            Call(engine, [1] * 700, cache=(600,), fields={"score_prompt": scored}, logprobs=3).tokens()
    assert compiled == []


def test_greedy_tokens_are_those_of_the_official_package(engine, model):
    prompt, theirs, expected = torch.randint(256, (600,)).tolist(), official_model(model), []
    logits, state = theirs.forward(prompt, None)
    for _ in range(20):
        expected.append(int(logits.argmax()))
        logits, state = theirs.forward(expected[-1:], state)
    assert Call(engine, prompt, temperature=0).tokens() == expected
    for cached in (0, 590):
        call = Call(engine, prompt, cache=(590,), temperature=0)
        assert (call.tokens(), call.end().cached_tokens) == (expected, cached)


def test_seeds_differ_and_no_seed_does_not_repeat(engine):
    runs = [Call(engine, [1], seed=seed).tokens() for seed in (0, 1, 2**32, None, None)]
    assert len(set(map(tuple, runs))) == len(runs)


def test_endings(engine):
    only_a = {"logit_bias": {97: 100.0}, "ignore_eos": False}
    for settings, reason, count, text in [
        (only_a | {"max_tokens": 3}, "length", 3, "aaa"),
        (only_a | {"max_tokens": 3, "stop": ("aaab",)}, "length", 3, "aaa"),
        (only_a | {"stop": ("aaaa",)}, "stop", 4, ""),
        (only_a | {"stop_token_ids": (97,)}, "stop", 1, ""),
        ({"logit_bias": {0: 100.0}, "ignore_eos": False}, "stop", 1, ""),
    ]:
        call = Call(engine, [1], **settings)
        assert (call.end().finish_reason, len(call.updates)) == (reason, count)
        assert "".join(update.text for update in call.updates) == text


def test_cancelling_frees_slots_for_those_that_wait(engine):
    endless = [Call(engine, [1], max_tokens=10**9) for _ in range(6)]
    waiting = Call(engine, [2])
    endless[3].next()
    assert waiting.queue.empty()
    for call in endless:
        engine.cancel(call.id)
    assert len(waiting.tokens()) == 20


@pytest.mark.parametrize(
    ("prompt", "settings", "param"),
    [
        ([], {}, "prompt"),
        ([256], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([2**40], {}, "prompt"),
        ([1], {"logit_bias": {256: 1.0}}, "logit_bias"),
        ([1], {"stop_token_ids": ("a",)}, "stop_token_ids"),
    ],
)
def test_ids_out_of_range_never_reach_the_device(engine, prompt, settings, param):
    with pytest.raises(RequestError) as raised:
        Call(engine, prompt, **settings)
    assert raised.value.param == param


def test_a_poisoned_request_fails_alone_and_its_slot_is_reusable(tmp_path):
    weights = random_weights()
    weights["emb.weight"][200] = torch.nan
    torch.save(weights, tmp_path / "model.pth")
    settings = {"seed": 0, "logit_bias": {200: -100.0}}
    with Engine(EngineOptions(model=str(tmp_path / "model.pth"), max_batch=2)) as engine:
        expected = Call(engine, [1, 2], **settings).tokens()
        healthy, poisoned = Call(engine, [1, 2], **settings), Call(engine, [1, 200, 3], cache=(2,))
        assert "not finite" in str(poisoned.end().error)
        assert healthy.tokens() == expected
        assert [call.tokens() for call in [Call(engine, [1, 2], **settings) for _ in range(2)]] == [expected] * 2


def test_rows_without_text_are_never_sampled(tmp_path):
    path = write_random_model(tmp_path / "model.pth", vocab=300)
    with Engine(exact(path, tokenizer="bytes")) as engine:
        assert max(Call(engine, [1], logit_bias={299: 100.0}, seed=0).tokens()) < 256


def test_when_the_loop_fails_waiters_hear_of_it(model, monkeypatch):
    with Engine(exact(model)) as engine:
        monkeypatch.setattr(Executor, "launch", lambda self, step: 1 / 0)
        assert "division by zero" in str(Call(engine, [1]).end().error)
        assert not engine.healthy
        with pytest.raises(EngineError):
            Call(engine, [1])


def test_a_child_process_answers_alike_and_its_death_is_noticed(engine, model, request):
    socket.setdefaulttimeout(30)  # as a program may
    request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    with Engine(exact(model), isolated=True) as isolated:
        assert Call(isolated, [1, 2], seed=5).tokens() == Call(engine, [1, 2], seed=5).tokens()
        call = Call(isolated, [1], max_tokens=10**9)
        call.next()
        (child,) = multiprocessing.active_children()
        child.kill()
        assert "process ended" in str(call.end().error)
        assert not isolated.healthy


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "tpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"dtype": "int4"}, "Unknown dtype"),
        ({"dtype": "float32", "state_dtype": "float16"}, "float32 state"),
        ({"max_batch": 0}, "largest batch"),
    ],
)
def test_bad_options_name_their_cause(model, options, cause):
    with pytest.raises(LoadError, match=cause):
        Engine(EngineOptions(model=str(model), **options))

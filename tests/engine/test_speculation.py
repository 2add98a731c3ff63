"""Speculation changes no token, through the whole engine on a real model."""

import json
import random
import threading
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from calls import Call, named
from random_model import write_random_model

from rwkv7 import LLM, SamplingParams
from rwkv7.engine.client import Engine
from rwkv7.engine.executor import Executor
from rwkv7.engine.speculation import costs, speculator
from rwkv7.model.backends.cpu.backend import CpuBackend
from rwkv7.options.engine import EngineOptions
from rwkv7.weights import drafter_source
from rwkv7.weights.drafter import synthetic_drafter

LETTERS = list(b"abcd")
GRAMMARS = ['start: ("ab" | "cd" | "c")+', 'start: /(abc){4}[a-d]{20}/ "!"']


class Setup(NamedTuple):
    speculate: str
    fixed_guesses: int | None = None
    queued: bool = False  # each step behind the last, as on a GPU
    sizes: dict | None = None


SETUPS = {
    "lookup": Setup("lookup"),
    "lookup, queued": Setup("lookup", 4, queued=True),
    "drafter, queued": Setup("synthetic", 3, queued=True),
    "RWKV-X": Setup("lookup", 4, sizes={"attention_layers": 1}),
}


def drafter_of_letters(shape, device):
    """Random weights, whose guesses are right by chance."""
    return replace(synthetic_drafter(shape, device), vocabulary=torch.tensor(LETTERS * 4))  # a tile of them


@pytest.fixture(scope="module", params=SETUPS.values(), ids=SETUPS)
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def options(setup, tmp_path_factory):
    """The CPU's kernels give a row the same result in any batch, to the last bit."""
    model = write_random_model(tmp_path_factory.mktemp("speculation") / "model.pth", **setup.sizes or {})
    window = 48 if setup.sizes else None  # so that rings wrap around
    return EngineOptions(model=str(model), device="cpu", max_batch=3, attention_window=window)


@pytest.fixture(scope="module")
def plain(options):
    with Engine(replace(options, speculate="off")) as engine:
        yield engine


@pytest.fixture(scope="module")
def speculating(setup, options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuBackend, "is_asynchronous", setup.queued)
        patch.setattr(drafter_source, "synthetic_drafter", drafter_of_letters)
        patch.setattr(costs, "_CPU_ROUND_SECONDS", 0)  # or no round would pay for a model this small
        engine = Engine(replace(options, speculate=setup.speculate, fixed_guesses=setup.fixed_guesses))
    with engine:
        yield engine


def draw_settings(rng):
    """Biases leave a few letters, so that the text repeats."""
    biases = dict(zip(LETTERS, rng.sample([30.0, 29.0, 26.0, 25.0], 4), strict=True))
    choices = {
        "temperature": [0, 0.5],
        "top_p": [0.6],
        "top_k": [2],
        "min_p": [0.2],
        "presence_penalty": [1],
        "frequency_penalty": [0.05, 0.5],
        "penalty_decay": [0.8],
        "repetition_penalty": [1.3],
        "min_tokens": [7, 22],
        "stop": [("bd", "dcc"), ("aaaaaaaaa",)],
        "stop_token_ids": [(LETTERS[0],)],
        "logprobs": [0, 2],
        "grammar": GRAMMARS,
    }
    chosen = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.35}
    return chosen | {"seed": rng.getrandbits(64), "max_tokens": rng.randrange(23, 70), "logit_bias": biases}


def what_is_seen(call):
    assert call.end().error is None
    return [(update.token, update.text, update.finish_reason, update.logprobs) for update in call.updates]


def counts(calls):
    guesses = [update.guesses for call in calls for update in call.updates if update.guesses]
    return sum(accepted for accepted, _ in guesses), sum(rejected for _, rejected in guesses)


def test_any_settings_give_the_same_tokens_text_and_logprobs(plain, speculating):
    rng, calls = random.Random(0), []
    for _ in range(24):
        group = [
            (rng.choices(LETTERS, k=rng.choice([1, 40])), draw_settings(rng)) for _ in range(rng.choice([1, 1, 4]))
        ]
        started = [(Call(speculating, prompt, **settings), settings) for prompt, settings in group]
        for (call, _), (prompt, settings) in zip(started, group, strict=True):
            assert what_is_seen(call) == what_is_seen(Call(plain, prompt, **settings)), settings
        calls += started
    for name in {name for _, settings in calls for name in settings}:
        accepted, rejected = counts(call for call, settings in calls if name in settings)
        assert accepted and rejected, f"with {name}"


def test_sequences_that_are_preempted_between_rounds_resume_with_the_same_tokens(plain, speculating, monkeypatch):
    steps, submitted, launch = [], threading.Event(), Executor.launch
    settings = {"max_tokens": 400, "temperature": 0.5, "frequency_penalty": 0.01, "logit_bias": {97: 30.0, 98: 26.0}}
    expected = [Call(plain, LETTERS, seed=seed, **settings).tokens() for seed in range(3)]

    def launch_and_crowd_in(executor, step):
        assert submitted.wait(60)
        if step.is_round and len(step.feeds) == 3 and not any(earlier.parked for earlier in steps):
            Call(speculating, [1], fields={"owner": "other"}, max_tokens=3)
        steps.append(step)
        return launch(executor, step)

    monkeypatch.setattr(Executor, "launch", launch_and_crowd_in)
    calls = [Call(speculating, LETTERS, fields={"call": -1}, seed=seed, **settings) for seed in range(3)]
    submitted.set()
    assert [call.tokens() for call in calls] == expected
    assert any(step.parked for step in steps)


def take_turns(engine):
    """Each reply is read into a state, from which the next turn goes on without its history."""
    history, saved, calls = [], (), []
    for turn in range(8):
        fields = {"offset": len(history), "resume": saved}
        biases = {97: 30.0, 98: 28.0}
        calls.append(Call(engine, LETTERS, (), fields, seed=turn, max_tokens=40, stop=("aaaaa",), logit_bias=biases))
        new = LETTERS + calls[-1].tokens()
        history += new
        saved = (named(history),)
        assert Call(engine, new, (), fields | {"save": saved}, max_tokens=0).end().error is None
    return history, engine.read_state(*saved).tensors, calls


def test_a_stop_within_a_round_leaves_no_trace_in_a_saved_state(plain, speculating):
    expected_history, expected, _ = take_turns(plain)
    history, state, calls = take_turns(speculating)
    assert history == expected_history
    assert state.keys() == expected.keys()
    assert all(np.array_equal(state[name], expected[name]) for name in state)
    assert any(call.end().finish_reason == "stop" and any(call.end().guesses or ()) for call in calls)


@pytest.mark.parametrize("speculate", ["lookup", "synthetic"])
def test_on_any_device_a_reply_has_the_logprobs_that_reading_it_gives(speculate, tmp_path, monkeypatch):
    """A GPU's rounds have their own rounding, so its tokens may part from a plain run's. Its states must not."""
    monkeypatch.setattr(drafter_source, "synthetic_drafter", drafter_of_letters)
    model = str(write_random_model(tmp_path / "model.pth"))
    settings = {"max_tokens": 80, "logprobs": 0, "logit_bias": dict.fromkeys(LETTERS, 30.0)}
    with Engine(EngineOptions(model=model, speculate=speculate, max_batch=2, fixed_guesses=3)) as engine:
        calls = [Call(engine, LETTERS, seed=seed, **settings) for seed in range(3)]
        for call in calls:
            reading = Call(engine, LETTERS + call.tokens(), fields={"score_last": 80}, max_tokens=0).end()
            expected = [score.logprob for score in reading.prompt_logprobs]
            assert [update.logprobs.logprob for update in call.updates] == pytest.approx(expected, abs=0.05)
    assert min(counts(calls)) > 10


def converse(llm):
    """Several choices, a session, a thought with a tool call, JSON, and a fork."""
    loops = SamplingParams(temperature=0.3, seed=1, max_tokens=80, ignore_eos=True)
    text = "A river is a large natural stream of water. " * 3
    weather = {"name": "get_weather", "parameters": {"properties": {"city": {"type": "string"}}, "required": ["city"]}}
    question = {"role": "user", "content": "What is the weather in Llanfairpwllgwyngyll?"}
    names = {"type": "array", "items": {"const": "a large natural stream"}, "minItems": 4, "maxItems": 4}
    schema = {"type": "json_schema", "json_schema": {"name": "names", "schema": names}}
    return [
        *llm.generate(text, SamplingParams(**vars(loops) | {"n": 2})).choices,
        *(llm.generate(text, loops, session_id="river") for _ in range(3)),
        llm.chat([question], loops, tools=[{"function": weather}], tool_choice="required", reasoning_effort="high"),
        llm.generate(text, SamplingParams(temperature=0, max_tokens=80), response_format=schema),
        fork_and_go_on(llm, "river", text, loops),
    ]


def fork_and_go_on(llm, session_id, text, settings):
    llm.sessions.fork(session_id, "fork", turn=2)
    return llm.generate(text, settings, session_id="fork")


def test_a_drafter_that_cannot_pay_gives_way_to_lookup(caplog):
    with LLM("demo", speculate="synthetic", device="cpu", max_batch=1) as llm:
        answer = llm.generate("A river", SamplingParams(max_tokens=40, logit_bias={1000: 100}))
    assert "lookup guesses instead" in caplog.text
    assert answer.accepted_prediction_tokens


def test_the_demo_model_answers_alike_through_the_python_api(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(speculator, "drafter_bytes", lambda *_: 0)  # or it would never pay, being larger than the model
    answers = {}
    for speculate in ("off", None, "synthetic"):
        options = {"device": "cpu", "max_batch": 2, "data_dir": tmp_path / str(speculate)}
        with LLM("demo", speculate=speculate, **options) as llm:
            answers[speculate] = converse(llm)
    assert "lookup guesses instead" not in caplog.text
    for off, *others in zip(*answers.values(), strict=True):
        assert off.accepted_prediction_tokens == off.rejected_prediction_tokens == 0
        for other in others:
            assert (other.token_ids, other.text, other.reasoning) == (off.token_ids, off.text, off.reasoning)
            assert other.accepted_prediction_tokens < len(other.token_ids)
    names = answers[None][-2]
    assert len(json.loads(names.text)) == 4 and names.accepted_prediction_tokens
    for speculate in (None, "synthetic"):
        assert sum(answer.rejected_prediction_tokens for answer in answers[speculate])

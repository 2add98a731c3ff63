"""Scheduling rounds, on a pretend device whose model mostly repeats its history."""

import random
from dataclasses import replace

import pytest
import torch
from models import EXACT, FORMATS
from pretend_device import CONFIG, PretendDevice

from rwkv7.engine.messages import EngineRequest
from rwkv7.engine.speculation.costs import estimate_costs
from rwkv7.engine.speculation.lookup import Lookup
from rwkv7.engine.speculation.policy import Offer
from rwkv7.engine.step import SpeculationConfig
from rwkv7.kernels.gpu import Gpu
from rwkv7.model.backends.triton.backend import TritonBackend
from rwkv7.sampling_params import Sampling
from rwkv7.states.state_ref import StateRef
from rwkv7.weights.releases import SIZES

WINDOW = 5
GPU = TritonBackend(torch.device("cuda"), FORMATS[None], torch.float16, Gpu(132, 227 * 1024, has_hopper_features=True))


def repeats(history):
    """The token that came six before, but now and then any."""
    noise = hash(tuple(history))
    return history[-6] if len(history) > 5 and noise % 11 else noise % 8


def costs(size="7.2B", backend=GPU, drafter_bytes=0):
    return estimate_costs(SIZES[size], backend, backend.verified_sizes(16), drafter_bytes)


def device(model, lead=1, sequences=4, size="7.2B", drafter_window=0, fixed_guesses=None):
    config = SpeculationConfig(costs(size, drafter_bytes=6e8 if drafter_window else 0), drafter_window, fixed_guesses)
    config = replace(CONFIG, max_sequences=sequences, max_step_tokens=64, speculation=config)
    return PretendDevice(config, lead, model=model)


def add(rig, count, prompt=(1, 2, 3, 4, 5, 6) * 2, max_tokens=300):
    for request_id in range(count):
        rig.scheduler.add(request_id, EngineRequest(prompt, Sampling(max_tokens=max_tokens, ignore_eos=True)))


def guesses_in_steps(rig, steps):
    """For each step that decodes, the most guesses that a sequence brings."""
    found = [step for _ in range(steps) if (step := rig.step()).sampled]
    return [max(len(feed.tokens) for feed in step.feeds) - 1 if step.is_round else 0 for step in found]


@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_arrivals_cancels_and_preemptions_equals_each_request_alone(seed):
    rng = random.Random(seed)
    rig = device(repeats, lead=seed % 2, drafter_window=WINDOW if seed % 4 > 1 else 0)
    requests, cancelled, parked = {}, set(), []
    for request_id in range(40):
        prompt = [rng.randrange(1, 8) for _ in range(rng.choice([1, 6, 30]))]
        sampling = Sampling(max_tokens=rng.choice([0, 1, 2, 9, 60, 60]), ignore_eos=rng.random() < 0.7)
        owner, merge = rng.choice("aaab"), rng.random() < 0.5
        requests[request_id] = EngineRequest(prompt, sampling, owner=owner, merge_updates=merge)
        rig.scheduler.add(request_id, requests[request_id])
        for _ in range(rng.choice([0, 0, 1, 20])):
            rig.now += 1
            parked += rig.step().parked
        if rng.random() < 0.1:
            cancelled.add(victim := max(request_id - rng.randrange(3), 0))
            rig.scheduler.remove(victim)
    rig.finish()
    for request_id, request in requests.items():
        expected, sampling = [], request.sampling
        while len(expected) < sampling.max_tokens and (sampling.ignore_eos or expected[-1:] != [0]):
            expected.append(repeats([*request.prompt, *expected]))
        tokens = rig.tokens(request_id)
        assert tokens == (expected[: len(tokens)] if request_id in cancelled else expected)
    counts = [update.guesses for updates in rig.updates.values() for update in updates if update.guesses]
    assert all(map(sum, zip(*counts, strict=True))), "guesses were accepted, and rejected"
    assert parked


def test_the_counts_are_those_of_the_guesses_in_the_reply_and_of_the_others():
    rig = device(lambda history: len(history) % 6 + 1 if len(history) < 17 else 0, fixed_guesses=3)
    rig.scheduler.add(0, EngineRequest((1, 2, 3, 4, 5, 6) * 2, Sampling(max_tokens=99)))
    rig.finish()
    assert rig.tokens(0) == [1, 2, 3, 4, 5, 0]
    assert [update.guesses for update in rig.updates[0] if update.guesses] == [(3, 0), (0, 3)]


@pytest.mark.parametrize("sequences", [1, 12])
def test_without_a_match_every_step_is_queued_behind_another(sequences):
    rig = device(lambda history: int("00111010202103"[len(history)]), sequences=sequences)  # no three recur
    add(rig, sequences, prompt=[7], max_tokens=12)
    for _ in range(12):
        assert not rig.step().is_round
        assert rig.under_way


def test_a_drafters_rounds_are_queued_behind_each_other():
    rig = device(repeats, drafter_window=WINDOW)
    add(rig, 2)
    rig.step()
    assert all(rig.step().is_round for _ in range(30))


@pytest.mark.parametrize("drafter_window", [0, WINDOW])
def test_guesses_follow_their_acceptance_down_to_none_and_up_again(drafter_window):
    rng, rig = random.Random(0), device(lambda history: history[-6], lead=0, drafter_window=drafter_window)
    add(rig, 1, max_tokens=10_000)
    most = 3 if drafter_window else 7
    assert guesses_in_steps(rig, 20)[-1] == most
    rig.model = lambda history: rng.randrange(8)
    guesses_in_steps(rig, 40)
    assert guesses_in_steps(rig, 200).count(0) > 160
    rig.model = lambda history: history[-6]
    assert guesses_in_steps(rig, 60)[-1] == most


def guesses_chosen(costs, rate, sequences=1):
    return sum(costs.choose([Offer(rate, 7)] * sequences, sequences, waits=1))


def test_a_gpu_guesses_more_the_surer_it_is():
    assert [guesses_chosen(costs(), rate) for rate in (0.1, 0.4, 0.95)] == [0, 3, 7]


def test_more_sequences_a_smaller_model_and_a_cpu_get_fewer_guesses():
    assert guesses_chosen(costs(), 0.35) > 0 == guesses_chosen(costs("0.1B"), 0.35)
    assert guesses_chosen(costs(), 0.8) > guesses_chosen(costs(backend=EXACT), 0.8) > 0
    assert guesses_chosen(costs(backend=EXACT), 0.6, sequences=8) == 0


def test_the_rows_of_a_round_go_to_the_likeliest_guesses():
    assert costs().choose([Offer(0.3, 7), Offer(0.99, 7), Offer(0.95, 5), Offer(0.01, 7)], 4) == [0, 7, 5, 0]


@pytest.mark.parametrize("size", ["0.1B", "7.2B"])
@pytest.mark.parametrize("repeated", [0, 0.3, 0.6, 0.95])
def test_lookup_takes_no_longer_than_plain_steps_however_little_of_the_text_repeats(size, repeated):
    rng, spent = random.Random(0), 0
    rig = device(lambda history: history[-6] if rng.random() < repeated else rng.randrange(8), size=size)
    add(rig, 1, max_tokens=2000)
    times = rig.config.speculation.costs
    while rig.scheduler.sequences:
        step = rig.step()
        spent += (times.rounds if step.is_round else times.plain)[step.token_count] if step else times.wait
    assert spent < 2000 * (0.8 if repeated > 0.9 else 1.02)


@pytest.mark.parametrize(("sequences", "rows"), [(1, 8), (2, 16), (4, 16), (8, 16), (9, 9)])
def test_sequences_share_the_rows_of_a_round_and_a_crowd_gets_none(sequences, rows):
    rig = device(lambda history: history[-6], 0, sequences)
    add(rig, sequences)
    assert [rig.step() for _ in range(30)][-1].token_count == rows


def test_a_drafter_reads_the_end_of_a_prompt_and_every_later_token():
    rig, prompt = device(repeats, drafter_window=WINDOW), [index % 7 + 1 for index in range(67)]
    add(rig, 1, prompt, max_tokens=30)
    rig.finish()
    text = prompt + rig.tokens(0)
    assert rig.drafter_read == list(enumerate(text[1:]))[len(prompt) - WINDOW - 1 :]


def test_a_drafter_reads_the_window_before_a_state_that_is_saved():
    rig, prompt = device(repeats, drafter_window=WINDOW), [index % 7 + 1 for index in range(67)]
    rig.scheduler.add(0, EngineRequest(prompt, Sampling(max_tokens=1), save=(StateRef(20, "0a", "0b"),)))
    rig.finish()
    assert [position for position, _ in rig.drafter_read] == [*range(19 - WINDOW, 20), *range(66 - WINDOW, 67)]


def followed(prompt, generated):
    lookup = Lookup(prompt, 1000)
    for length in range(len(generated) + 1):
        lookup.follow(generated[:length])
    return lookup.guesses(lookup.available)


def test_a_lookup_continues_the_latest_match_but_stays_with_one_that_holds():
    assert followed([1, 2, 3, 4, 5, 6, 9, 1, 2, 3, 7, 8, 9, 9], [1, 2, 3]) == [7, 8, 9, 9]
    assert followed([0, 1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 8, 9], [0, 1, 2, 3]) == [4, 5, 6, 7]
    assert followed([1, 2, 3, 4], [2, 3, 1]) == []
    assert followed([5], [1, 2, 1, 2, 1]) == [2, 1, 2]  # past the end, by its period


def test_a_lookup_finds_any_part_of_a_long_prompt_after_some_steps():
    prompt = random.Random(0).choices(range(65536), k=200_000)
    for start in (0, 16380, 199_000):
        assert followed(prompt, [1] * 13 + prompt[start : start + 10]) == prompt[start + 10 : start + 17]

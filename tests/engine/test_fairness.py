"""Sharing slots between owners and calls, on a pretend device."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from pretend_device import CONFIG, PretendDevice, next_token, state_ref

from rwkv7.engine.fair_queue import TIME_SLICE
from rwkv7.engine.messages import EngineRequest
from rwkv7.sampling_params import Sampling

ROOMY = replace(
    CONFIG, max_sequences=12, host_cache_slots=40, max_step_tokens=64, max_prefills=12, mixed_step_tokens=32
)


def submit(rig, first_id, count, owner="", tokens=10**6, prompt=(1,)):
    for request_id in range(first_id, first_id + count):
        sampling = Sampling(max_tokens=tokens, ignore_eos=True)
        rig.scheduler.add(request_id, EngineRequest(prompt, sampling, owner=owner, call=first_id))


def shares(rig, steps=12):
    """The slots of each call, once they have settled."""
    for _ in range(steps):
        step = rig.step()
    return Counter(sequence.call for sequence in step.sampled)


@pytest.mark.parametrize("prompt", [(1,), (1,) * 100_000], ids=["decoding", "prefill"])
@pytest.mark.parametrize("owner", ["", "other"])
@pytest.mark.parametrize("config", [ROOMY, replace(ROOMY, host_cache_slots=1)], ids=["with a cache", "without"])
def test_a_newcomer_is_answered_in_the_next_steps_beside_a_call_that_fills_every_slot(config, owner, prompt):
    rig = PretendDevice(config)
    submit(rig, 0, 2000, prompt=prompt)
    shares(rig, 3)
    submit(rig, 5000, 1, owner)
    shares(rig, 2)
    assert rig.tokens(5000)[:1] == [next_token([1])]


def test_slots_are_shared_between_owners_and_then_between_their_calls():
    rig = PretendDevice(ROOMY)
    for first_id, owner in [(0, "a"), (100, "a"), (200, "a"), (300, "b")]:
        submit(rig, first_id, 50, owner)
        settled = shares(rig)
    assert settled == {0: 2, 100: 2, 200: 2, 300: 6}


def test_a_call_gets_its_slots_back_and_its_parked_sequences_go_first():
    rig = PretendDevice(ROOMY)
    submit(rig, 0, 50)
    shares(rig)
    submit(rig, 100, 6, tokens=3)
    assert shares(rig) == {0: 12}
    assert {request_id for request_id in rig.updates if request_id < 100} == set(range(12))


def test_nothing_is_parked_while_a_slot_is_free_or_within_one_call():
    rig = PretendDevice(ROOMY)
    submit(rig, 0, 10, "a", tokens=20)
    submit(rig, 100, 2, "b", tokens=20)
    rig.now += 100
    rig.finish()
    submit(rig, 200, 100, tokens=20)
    while rig.step():
        rig.now += 100
    assert rig.host == {}


def test_more_calls_than_slots_take_turns():
    rig = PretendDevice(ROOMY)
    for request_id in range(13):
        submit(rig, request_id, 1)
    assert 12 not in shares(rig)
    served = Counter()
    for _ in range(13):
        rig.now += TIME_SLICE
        served.update(shares(rig, 3))
    assert served == dict.fromkeys(range(13), 12)


@pytest.mark.parametrize("owners", [1, 40], ids=["calls", "owners"])
def test_turns_go_round_when_each_has_more_sequences_in_line(owners):
    rig = PretendDevice(ROOMY)
    for call in range(40):
        submit(rig, 10 * call, 2, owner=str(call % owners))
    served = set(shares(rig))
    for _ in range(8):
        rig.now += TIME_SLICE
        served.update(shares(rig, 3))
    assert len(served) == 40


def test_an_owner_that_has_its_share_does_not_keep_anothers_newcomer_waiting():
    rig = PretendDevice(ROOMY)
    submit(rig, 0, 50, "a")
    submit(rig, 100, 50, "b")
    assert shares(rig) == {0: 6, 100: 6}
    submit(rig, 200, 1, "b")
    assert shares(rig, 2) == {0: 6, 100: 5, 200: 1}


def test_with_no_room_to_park_more_the_parked_take_turns_behind_one_that_has_no_claim():
    rig = PretendDevice(replace(ROOMY, host_cache_slots=1))
    submit(rig, 0, 12)
    shares(rig)
    submit(rig, 100, 1, "b")  # the first to be parked belongs to a call that keeps its other slots
    shares(rig)
    for call in range(101, 120):
        submit(rig, call, 1, "b")
    for _ in range(10):
        rig.now += TIME_SLICE
        shares(rig, 3)
    started, served = {call for call in range(100, 120) if rig.tokens(call)}, set()
    for _ in range(10):
        rig.now += TIME_SLICE
        served.update(shares(rig, 3))
    assert started <= served


def test_one_owners_countless_calls_leave_room_for_another_owner():
    rig = PretendDevice(replace(ROOMY, host_cache_slots=1))
    for request_id in range(500):
        submit(rig, request_id, 1, "a")
    for _ in range(30):
        rig.now += TIME_SLICE
        rig.step()
    submit(rig, 1000, 1, "b")
    assert 1000 in shares(rig, 2)


def test_a_newcomer_does_not_wait_for_a_state_that_another_call_may_never_get_to():
    rig, prompt = PretendDevice(ROOMY), [2] * 20
    submit(rig, 0, 50)
    shared = {"resume": (state_ref(prompt[:10]),), "save": (state_ref(prompt[:10]),)}
    rig.scheduler.add(50, EngineRequest(prompt, Sampling(), call=0, **shared))
    shares(rig)
    rig.scheduler.add(51, EngineRequest(prompt, Sampling(), **shared))
    shares(rig, 4)
    assert rig.tokens(51)


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_owners_calls_and_cancels_equals_each_request_alone(seed):
    rng = random.Random(seed)
    rig = PretendDevice(
        replace(CONFIG, host_cache_slots=rng.choice([1, 4, 30])), lead=seed % 2, files=rng.choice([None, {}])
    )
    requests, cancelled = {}, set()
    for call in range(30):
        prompt = [rng.randrange(2) for _ in range(rng.choice([1, 4, 50]))]
        states = (state_ref(prompt[:3], "01", durable=rng.random() < 0.5),)
        sampling = Sampling(max_tokens=rng.choice([0, 1, 5, 30]), ignore_eos=True)
        request = EngineRequest(prompt, sampling, 0, states, states, owner=rng.choice("aab"), call=call)
        for _ in range(rng.choice([1, 1, 7])):
            rig.scheduler.add(len(requests), request)
            requests[len(requests)] = request
        for action in rng.choices([rig.step, rig.serve_disk], [3, 1], k=rng.randrange(9)):
            rig.now += rng.choice([0, TIME_SLICE])
            action()
        cancelled.add(victim := rng.randrange(len(requests)))
        rig.scheduler.remove(victim)
    rig.finish()
    assert rig.host, "something was parked"
    for request_id in requests.keys() - cancelled:
        expected, request = [], requests[request_id]
        for _ in range(request.sampling.max_tokens):
            expected.append(next_token(request.prompt + expected))
        assert rig.tokens(request_id) == expected
        assert rig.updates[request_id][-1].finish_reason == "length"

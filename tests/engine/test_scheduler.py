"""The scheduler against a pretend device whose state is simply the list of tokens that it has read."""

import random
from collections import defaultdict

import pytest

from rwkv7.engine.messages import Request
from rwkv7.engine.params import Sampling
from rwkv7.engine.scheduler import Limits, Scheduler
from rwkv7.kernels.feed import SAMPLED

PIECES = [bytes([97 + token]) for token in range(8)]
LIMITS = Limits(sequences=4, cached=3, rows=16, prompts=2, slice=6)


def next_token(history):
    return hash(tuple(history)) % len(PIECES)


def alone(request):
    history, tokens = list(request.prompt), []
    while len(tokens) < request.sampling.max_tokens and tokens[-1:] != [0]:
        tokens.append(next_token(history + tokens))
    return tokens


class Rig:
    def __init__(self, limits=LIMITS, lead=1):
        self.limits, self.lead = limits, lead
        self.scheduler = Scheduler(limits, PIECES)
        self.states, self.sampled, self.under_way = {}, {}, []
        self.updates = defaultdict(list)
        self.failing = set()

    def step(self):
        if step := self.scheduler.plan():
            self.under_way.append((step, self.carry_out(step)))
        while len(self.under_way) > (self.lead if step else 0):
            for update in self.scheduler.complete(*self.under_way.pop(0)):
                self.updates[update.request_id].append(update)
        return step

    def finish(self):
        for _ in range(2000):
            self.step()
        assert self.scheduler.idle
        assert self.scheduler.free_slots == self.limits.sequences

    def carry_out(self, step):
        assert sum(len(feed.tokens) for feed in step.feeds) <= self.limits.rows
        assert sum(len(feed.tokens) > 1 for feed in step.feeds) <= self.limits.prompts
        assert len({feed.slot for feed in step.feeds}) == len(step.feeds)
        self.states |= {slot: [] for slot in step.cleared}
        self.states |= {target: list(self.states[source]) for source, target in step.restored}
        tokens = []
        for slot, position, fed, predict in step.feeds:
            assert len(fed) > 0
            assert position == len(self.states[slot])
            self.states[slot] += [self.sampled[slot] if token == SAMPLED else token for token in fed]
            if predict:
                tokens.append(next_token(self.states[slot]))
                self.sampled[slot] = tokens[-1]
        self.states |= {target: list(self.states[source]) for source, target in step.saved}
        return [-1 if job.id in self.failing else token for job, token in zip(step.predicting, tokens, strict=True)]

    def tokens(self, request_id):
        return [update.token for update in self.updates[request_id] if update.token is not None]


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_arrivals_cancels_and_cache_hits_equals_each_request_alone(seed):
    rng = random.Random(seed)
    rig = Rig(Limits(4, rng.choice([0, 1, 3]), 16, 2, 6), lead=seed % 2)
    stems = [[rng.randrange(8) for _ in range(40)] for _ in range(2)]
    requests, cancelled = {}, set()
    for request_id in range(60):
        prompt = rng.choice(stems)[: rng.choice([1, 2, 5, 20, 40])] + [rng.randrange(8)] * rng.randrange(3)
        resume_at, save_at = (tuple(rng.sample([0, 1, 2, 5, 20, 40], 3)) for _ in range(2))
        requests[request_id] = Request(prompt, Sampling(max_tokens=rng.choice([0, 1, 2, 9])), resume_at, save_at)
        rig.scheduler.add(request_id, requests[request_id])
        for _ in range(rng.randrange(4)):
            rig.step()
        if rng.random() < 0.3:
            cancelled.add(victim := max(request_id - rng.randrange(5), 0))
            rig.scheduler.remove(victim)
    rig.finish()
    for request_id, request in requests.items():
        tokens, expected = rig.tokens(request_id), alone(request)
        assert tokens == (expected[: len(tokens)] if request_id in cancelled else expected)
        if request_id not in cancelled:
            assert [bool(update.finish_reason) for update in rig.updates[request_id]][::-1][:2] in (
                [True],
                [True, False],
            )


def endless(prompt, **fields):
    return Request(prompt, Sampling(max_tokens=50, ignore_eos=True), **fields)


def test_streams_advance_in_every_step_while_a_long_prompt_is_read():
    rig = Rig()
    rig.scheduler.add(0, endless([1]))
    rig.step()
    rig.scheduler.add(1, endless([2] * 100))
    for _ in range(10):
        assert [len(feed.tokens) for feed in rig.step().feeds] == [1, LIMITS.slice]


def test_a_short_prompt_overtakes_a_long_one_which_still_advances():
    rig = Rig(lead=0)
    rig.scheduler.add(0, endless([1] * 1000))
    rig.scheduler.add(1, endless([2] * 30))
    assert [len(feed.tokens) for feed in rig.step().feeds] == [12, 4]


def test_a_request_waits_for_a_state_that_is_about_to_be_saved():
    rig = Rig()
    rig.scheduler.add(0, Request([1] * 40, Sampling(max_tokens=0), save_at=(40,)))
    rig.scheduler.add(1, endless([1] * 40 + [2], resume_at=(40,)))
    rig.finish()
    assert rig.updates[1][-1].cached_tokens == 40


def test_states_that_led_to_a_failure_are_not_kept():
    rig = Rig()
    rig.failing = {0}
    rig.scheduler.add(0, endless([1] * 5, save_at=(4,)))
    rig.finish()
    rig.scheduler.add(1, endless([1] * 5, resume_at=(4,)))
    rig.finish()
    assert [bool(update.error) for update in rig.updates[0]] == [True]
    assert rig.updates[1][-1].cached_tokens == 0

"""Which jobs wait for which masks. The test takes the loop's place."""

import threading
from contextlib import closing
from itertools import count
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from rwkv7.engine import grammar as guides
from rwkv7.engine.messages import EngineRequest
from rwkv7.engine.sequence import Job
from rwkv7.sampling_params import Sampling
from rwkv7.weights.tokenizer import ByteTokenizer

GRAMMAR = 'start: "abcd"'


def allowed(job):
    bits = int.from_bytes(job.mask, "little")
    return None if job.held else "".join(chr(token) for token in range(256) if bits >> token & 1)


class Bench:
    def __init__(self, jobs):
        self.inbox, self.failed = SimpleQueue(), []
        vocabulary = guides.index_vocabulary(ByteTokenizer())
        self.guides = guides.Guides(vocabulary, self.inbox.put, lambda job, error: self.failed.append(job))
        self.jobs = [Job(index, EngineRequest([1], Sampling(grammar=GRAMMAR))) for index in range(jobs)]
        for job in self.jobs:
            self.guides.begin(job, GRAMMAR)
            self.take()

    def advance(self, letters):
        for job in self.jobs[: len(letters)]:
            job.held = True
        self.guides.advance(dict(zip(self.jobs, letters.encode(), strict=False)))

    def take(self):
        self.inbox.get(timeout=60)()


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(guides, "time", SimpleNamespace(thread_time=lambda: 0))
    bench = Bench(4)
    with closing(bench.guides):
        yield bench


def test_a_job_that_fails_or_leaves_strands_none_that_share_its_task(bench):
    bench.advance("!aaa")
    bench.jobs[1].ended = True
    bench.take()
    assert bench.failed == bench.jobs[:1]
    assert list(map(allowed, bench.jobs[1:])) == [None, "b", "b"]
    assert bench.guides.pending == 0


def test_jobs_whose_masks_were_slow_do_not_hold_up_the_next_of_others(bench, monkeypatch):
    clock = SimpleNamespace(thread_time=count(step=0.001).__next__)
    monkeypatch.setattr(guides, "time", clock)
    bench.advance("aaa")
    bench.take()
    clock.thread_time, released = lambda: 0, threading.Event()

    def consume(matcher, token, real=guides._consume):
        assert token == ord("a") or released.wait(10)
        return real(matcher, token)

    monkeypatch.setattr(guides, "_consume", consume)
    bench.advance("bbba")
    bench.take()
    assert list(map(allowed, bench.jobs)) == [None, None, None, "b"]
    assert bench.guides.pending == 0
    released.set()
    for _ in range(3):
        bench.take()
    bench.advance("cccb")  # those were quick, so all share a task again
    bench.take()
    assert list(map(allowed, bench.jobs)) == ["d", "d", "d", "c"]


def test_a_job_that_had_a_very_slow_mask_shares_no_later_task(bench, monkeypatch):
    for letter, seconds in (("a", 1), ("b", 0)):
        monkeypatch.setattr(guides.time, "thread_time", count(step=seconds).__next__)
        bench.advance(letter)
        bench.take()
    bench.advance("c")
    assert bench.guides.pending == 0
    bench.take()
    assert allowed(bench.jobs[0]) == "d"


def start(bench, grammar, fallback=None):
    job = Job(len(bench.jobs), EngineRequest([1], Sampling(grammar=grammar, fallback_grammar=fallback)))
    bench.jobs.insert(0, job)
    bench.guides.begin(job, grammar)
    return job


def test_a_job_whose_grammar_cannot_be_compiled_follows_its_fallback(bench):
    job = start(bench, "start: missing", GRAMMAR)
    bench.take()
    bench.take()
    assert (allowed(job), bench.failed) == ("a", [])


def test_a_job_whose_grammar_proves_too_costly_goes_on_in_its_fallback(bench):
    too_wide = " | ".join(f'"c" "{index}"' for index in range(11_000))
    job = start(bench, f'start: "a" "b" wide\nwide: {too_wide}', 'start: "ab" /[xy]/')
    bench.take()
    for letter in "ab":
        bench.advance(letter)
        while job.held and not bench.failed:
            bench.take()
    assert (allowed(job), bench.failed) == ("xy", [])


def test_slow_compilations_hold_up_no_other_and_are_skipped_once_their_jobs_leave(bench, monkeypatch):
    released, compiled = threading.Event(), []

    def compile_grammar(vocabulary, grammar, real=guides.compile_grammar):
        assert "slow" not in grammar or released.wait(10)
        compiled.append(grammar)
        return real(vocabulary, grammar)

    monkeypatch.setattr(guides, "compile_grammar", compile_grammar)
    choices = [start(bench, 'start: "slow"') for _ in range(8)]
    long = [start(bench, f'start: "slow{index}"' + " " * 20_000) for index in range(8)]
    quick = start(bench, 'start: "quick"')
    bench.take()
    assert allowed(quick) == "q"
    long[-1].ended = True
    released.set()
    while any(job.held for job in choices + long[:-1]):
        bench.take()
    assert len(compiled) == 1 + 1 + 7

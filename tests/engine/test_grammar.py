"""Which sequences wait for which masks. The test takes the loop's place."""

import threading
from contextlib import closing
from itertools import count
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher

from rwkv7.engine import grammar as grammars
from rwkv7.engine.messages import EngineRequest
from rwkv7.engine.sequence import Sequence
from rwkv7.sampling_params import Sampling
from rwkv7.weights.tokenizer import ByteTokenizer

GRAMMAR = 'start: "abcd"'


def allowed(sequence):
    bits = int.from_bytes(sequence.mask, "little")
    return None if sequence.blocked else "".join(chr(token) for token in range(256) if bits >> token & 1)


class Bench:
    def __init__(self, sequences):
        self.inbox, self.failed = SimpleQueue(), []
        vocabulary = grammars.index_vocabulary(ByteTokenizer())
        self.masker = grammars.GrammarMasker(
            vocabulary, self.inbox.put, lambda sequence, error: self.failed.append(sequence)
        )
        self.sequences = [Sequence(index, EngineRequest([1], Sampling(grammar=GRAMMAR))) for index in range(sequences)]
        for sequence in self.sequences:
            self.masker.add(sequence, GRAMMAR)
            self.take()

    def advance(self, letters, guesses=""):
        for sequence, token in zip(self.sequences, letters.encode(), strict=False):
            sequence.generated.append(token)
            sequence.blocked = True
        self.masker.advance(self.sequences[: len(letters)], lambda sequence: list(guesses.encode()))

    def take(self):
        self.inbox.get(timeout=60)()


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(grammars, "time", SimpleNamespace(thread_time=lambda: 0))
    bench = Bench(4)
    with closing(bench.masker):
        yield bench


def test_a_sequence_that_fails_or_leaves_strands_none_that_share_its_task(bench):
    bench.advance("!aaa")
    bench.sequences[1].finished = True
    bench.take()
    assert bench.failed == bench.sequences[:1]
    assert list(map(allowed, bench.sequences[1:])) == [None, "b", "b"]
    assert bench.masker.pending == 0


def test_sequences_whose_masks_were_slow_do_not_hold_up_the_next_of_others(bench, monkeypatch):
    clock = SimpleNamespace(thread_time=count(step=0.001).__next__)
    monkeypatch.setattr(grammars, "time", clock)
    bench.advance("aaa")
    bench.take()
    clock.thread_time, released = lambda: 0, threading.Event()

    def consume_token(matcher, token, real=LLMatcher.consume_token):
        assert token == ord("a") or released.wait(10)
        return real(matcher, token)

    monkeypatch.setattr(LLMatcher, "consume_token", consume_token)
    bench.advance("bbba")
    bench.take()
    assert list(map(allowed, bench.sequences)) == [None, None, None, "b"]
    assert bench.masker.pending == 0
    released.set()
    for _ in range(3):
        bench.take()
    bench.advance("cccb")  # those were quick, so all share a task again
    bench.take()
    assert list(map(allowed, bench.sequences)) == ["d", "d", "d", "c"]


def test_a_sequence_that_had_a_very_slow_mask_shares_no_later_task(bench, monkeypatch):
    for letter, seconds in (("a", 1), ("b", 0)):
        monkeypatch.setattr(grammars.time, "thread_time", count(step=seconds).__next__)
        bench.advance(letter)
        bench.take()
    bench.advance("c")
    assert bench.masker.pending == 0
    bench.take()
    assert allowed(bench.sequences[0]) == "d"


def start(bench, grammar, fallback=None):
    sequence = Sequence(len(bench.sequences), EngineRequest([1], Sampling(grammar=grammar, fallback_grammar=fallback)))
    bench.sequences.insert(0, sequence)
    bench.masker.add(sequence, grammar)
    return sequence


def test_a_sequence_whose_grammar_cannot_be_compiled_follows_its_fallback(bench):
    sequence = start(bench, "start: missing", GRAMMAR)
    bench.take()
    bench.take()
    assert (allowed(sequence), bench.failed) == ("a", [])


def test_a_sequence_whose_grammar_proves_too_costly_goes_on_in_its_fallback(bench):
    too_wide = " | ".join(f'"c" "{index}"' for index in range(11_000))
    sequence = start(bench, f'start: "a" "b" wide\nwide: {too_wide}', 'start: "ab" /[xy]/')
    bench.take()
    for letter in "ab":
        bench.advance(letter)
        while sequence.blocked and not bench.failed:
            bench.take()
    assert (allowed(sequence), bench.failed) == ("xy", [])


def test_slow_compilations_hold_up_no_other_and_are_skipped_once_their_sequences_leave(bench, monkeypatch):
    released, compiled = threading.Event(), []

    def compile_grammar(vocabulary, grammar, real=grammars.compile_grammar):
        assert "slow" not in grammar or released.wait(10)
        compiled.append(grammar)
        return real(vocabulary, grammar)

    monkeypatch.setattr(grammars, "compile_grammar", compile_grammar)
    choices = [start(bench, 'start: "slow"') for _ in range(8)]
    long = [start(bench, f'start: "slow{index}"' + " " * 20_000) for index in range(8)]
    quick = start(bench, 'start: "quick"')
    bench.take()
    assert allowed(quick) == "q"
    long[-1].finished = True
    released.set()
    while any(sequence.blocked for sequence in choices + long[:-1]):
        bench.take()
    assert len(compiled) == 1 + 1 + 7

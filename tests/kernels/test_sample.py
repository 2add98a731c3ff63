import itertools

import pytest
import torch
from rig import DEVICE, ON_GPU, identical, needs_triton, normal

from rwkv7.kernels.sample import FAILED, IN_PROMPT, SamplerState, Settings, sample, sample_reference

pytestmark = needs_triton


both = pytest.mark.parametrize("run", [sample, sample_reference])


def settings(**given):
    return Settings(
        1, top_p=1, top_k=2**30, min_p=0, presence=0, frequency=0, decay=1, repetition=1, biased=0
    )._replace(**given)


def make_state(rows, columns):
    seeds = torch.zeros(len(rows), 4, dtype=torch.int32)
    seeds[:, 0] = torch.arange(len(rows)) - 3
    counts, sampled = torch.zeros(len(rows), columns), torch.zeros(len(rows), dtype=torch.int32)
    biases = torch.randn(counts.shape, generator=torch.Generator().manual_seed(1))
    return SamplerState(
        *(t.to(DEVICE) for t in (torch.tensor(rows, dtype=torch.float32), seeds, counts, biases, sampled))
    )


def choose(run, logits, state, vocab=None, slots=None):
    slots = torch.tensor(slots or range(len(logits)), dtype=torch.int32, device=DEVICE)
    out = torch.full_like(slots, -9)
    run(logits.clone(), vocab or logits.shape[1], slots, state, out)
    return out.tolist()


def test_kernel_chooses_what_sorting_chooses():
    vocab, columns = (65530, 65536) if ON_GPU else (4099, 4112)
    grid = itertools.product([0, 0.3, 1, 100], [0.01, 0.6, 1], [2, 50, vocab])
    rows = [
        Settings(*row, [0, 0, 0.05, 0.9][i % 4], i % 3, i % 2 / 4, 0.9, 1.3 if i % 7 < 2 else 1, biased=i % 5 == 0)
        for i, row in enumerate(grid)
    ]
    ours, references = make_state(rows, columns), make_state(rows, columns)
    logits = normal(len(rows), columns, std=3, dtype=torch.float32)
    logits[:, vocab:] = 1e4
    for _ in range(2):
        tokens = choose(sample, logits, ours, vocab)
        assert tokens == choose(sample_reference, logits, references, vocab) == ours.sampled.tolist()
        assert all(0 <= token < vocab for token in tokens)
    torch.testing.assert_close(ours.counts, references.counts)


def test_a_candidate_that_lost_in_its_lane_is_found(monkeypatch):
    monkeypatch.setattr("rwkv7.kernels.sample.block_and_warps", lambda vocab: (16, 1))
    rows = [settings(top_k=16, temperature=3), settings(top_p=0.3, temperature=3)] * 20
    logits = normal(len(rows), 128, dtype=torch.float32)
    assert choose(sample, logits, make_state(rows, 128)) == choose(sample_reference, logits, make_state(rows, 128))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"top_k": 3}, [0.4, 0.3, 0.2, 0]),
        ({"top_p": 0.5}, [0.4, 0.3, 0, 0]),
        ({"top_p": 0.8, "temperature": 0.5}, [0.16, 0.09, 0, 0]),
        ({"top_p": 0.35, "temperature": 2}, [0.4**0.5, 0.3**0.5, 0, 0]),
        ({"min_p": 0.4}, [0.4, 0.3, 0.2, 0]),
        ({"min_p": 0.4, "temperature": 0.5}, [0.16, 0.09, 0, 0]),
    ],
)
def test_samples_follow_the_distribution(options, weights):
    run, rows, rounds = (sample, 500, 200) if ON_GPU else (sample_reference, 50, 40)
    logits = torch.full((rows, 16), -50.0, device=DEVICE)
    logits[:, :4] = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    state = make_state([settings(**options)] * rows, 16)
    tokens = torch.tensor([choose(run, logits, state) for _ in range(rounds)])
    expected = torch.tensor(weights) / sum(weights)
    deviation = (expected * (1 - expected) / tokens.numel()).sqrt()
    assert ((tokens.flatten().bincount(minlength=4) / tokens.numel() - expected).abs() <= 4 * deviation).all()


@both
def test_penalties_decay_and_presence_does_not(run):
    logits = normal(1, 16, dtype=torch.float32)
    state = make_state([settings(temperature=0, presence=0.7, frequency=0.4, decay=0.5)], 16)
    counts = {}
    for _ in range(30):
        scores = [x - (0.7 + 0.4 * counts[i] if i in counts else 0) for i, x in enumerate(logits[0].tolist())]
        token = scores.index(max(scores))
        assert choose(run, logits, state) == [token]
        counts = {i: count / 2 for i, count in counts.items()}
        counts[token] = counts.get(token, 0) + 1


@both
def test_the_repetition_penalty_covers_the_prompt_and_the_other_penalties_do_not(run):
    logits = normal(1, 16, std=2, dtype=torch.float32)
    logits -= logits.median()
    in_prompt, generated = set(logits[0].argsort()[-6::2].tolist()), set()
    state = make_state([settings(temperature=0, presence=3, repetition=1.8)], 16)
    state.counts[0, list(in_prompt)] = IN_PROMPT
    for _ in range(20):
        scores = logits[0].tolist()
        for token in in_prompt | generated:
            scores[token] = min(scores[token] / 1.8, scores[token] * 1.8) - 3 * (token in generated)
        generated.add(expected := scores.index(max(scores)))
        assert choose(run, logits, state) == [expected]


@both
def test_presence_outlives_a_count_that_decays_to_nothing(run):
    logits = -torch.arange(16.0, device=DEVICE)[None]
    state = make_state([settings(temperature=0, presence=100, decay=0)], 16)
    assert [choose(run, logits, state)[0] for _ in range(4)] == [0, 1, 2, 3]


@both
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_fails_alone(run, poison):
    logits, rows = normal(3, 32, dtype=torch.float32), [settings(top_p=0.5, presence=1)] * 3
    expected = choose(run, logits, make_state(rows, 32))
    logits[1, 7] = poison
    state = make_state(rows, 32)
    assert choose(run, logits, state) == [expected[0], FAILED, expected[2]]
    assert 0 <= state.sampled[1] < 32  # the next step is already on its way, and reads it


@both
def test_padding_rows_change_nothing(run):
    state = make_state([settings(presence=1)] * 2, 32)
    before = [t.clone() for t in state]
    assert choose(run, normal(2, 32, dtype=torch.float32), state, slots=[0, -1])[1] == -9
    assert all(identical(now[1:], then[1:]) for now, then in zip(state, before, strict=True))

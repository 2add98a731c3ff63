"""A verifying pass gives the logits of one decode after another, and its wrong guesses leave no trace."""

from dataclasses import replace
from random import Random

import pytest
import recurrence
import torch
from models import CPU_HALF, EXACT, TRITON, make_runner, quantized, read
from random_model import write_random_model
from rig import DEVICE, error, identical, needs_triton

from rwkv7.kernels.sequence_feed import DRAFTED, SAMPLED, Feed
from rwkv7.model.runner import Runner
from rwkv7.model.verifier import Verifier
from rwkv7.weights.checkpoint import Checkpoint, open_checkpoint

VOCAB = 250
PROMPTS = {3: [5, 6, 7], 0: [9], 2: [1, 2]}  # by slot
# For each slot in a round, how many of its rows are right, and how many are wrong.
ROUNDS = [{3: (2, 2)}, {0: (1, 0), 2: (8, 0), 3: (1, 4)}, {2: (3, 0), 0: (1, 1)}]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pth"
    return open_checkpoint(write_random_model(path, hidden=200, vocab=VOCAB))


def started(checkpoint, backend):
    runner = make_runner(checkpoint, backend, rows=32, capture=False)
    runner.pool.clear(list(PROMPTS))
    runner.forward([Feed(slot, 0, prompt) for slot, prompt in PROMPTS.items()])
    return runner


def speculate(runner):
    """Play the rounds. Returns each slot's tokens, and the logits after each of those that the rounds kept."""
    verifier, random = Verifier(runner), Random(0)
    texts, logits = {slot: list(prompt) for slot, prompt in PROMPTS.items()}, {slot: [] for slot in PROMPTS}
    for counts in ROUNDS:
        feeds = [Feed(slot, len(texts[slot]), random.choices(range(VOCAB), k=sum(n))) for slot, n in counts.items()]
        before = [tensor.clone() for tensor in runner.pool.tensors.values()]
        size, row = verifier.forward(feeds), 0
        assert all(map(identical, before, runner.pool.tensors.values()))
        for feed, (right, _) in zip(feeds, counts.values(), strict=True):
            verifier.rows.kept[row] = right
            texts[feed.slot] += feed.tokens[:right]
            logits[feed.slot] += verifier.logits[row : row + right].to("cpu", copy=True)
            row += len(feed.tokens)
        verifier.keep(size)
    return texts, logits


@pytest.mark.parametrize(
    ("backend", "limit"),
    [
        (EXACT, 1e-5),
        (replace(EXACT, state_dtype=torch.float16), 0.005),
        pytest.param(TRITON, 0.005, marks=[needs_triton, pytest.mark.slow]),
        pytest.param(replace(TRITON, state_dtype=torch.float32), 0.005, marks=[needs_triton, pytest.mark.slow]),
    ],
)
def test_rounds_equal_the_recurrence_on_the_kept_tokens(checkpoint, backend, limit):
    runner = started(checkpoint, backend)
    texts, logits = speculate(runner)
    for slot, text in texts.items():
        found = torch.stack([*logits[slot], read(runner, [0], slot, len(text))])
        expected = recurrence.logits(lambda name: checkpoint.tensor(name).to(DEVICE), checkpoint.shape, [*text, 0])
        assert max(map(error, found, expected[-len(found) :])) < limit
    assert all(tensor.isnan().all() for tensor in runner.pool.views(1).values())


@pytest.mark.parametrize(("mode", "state_dtype"), [(None, torch.float32), ("int8", torch.float16)])
def test_on_a_cpu_rounds_equal_decodes_to_the_last_bit(checkpoint, mode, state_dtype):
    backend = replace(quantized(CPU_HALF, mode), state_dtype=state_dtype)
    runner, plain = started(checkpoint, backend), started(checkpoint, backend)
    texts, logits = speculate(runner)
    for slot, text in texts.items():
        decoded = [read(plain, [text[at]], slot, at) for at in range(len(PROMPTS[slot]), len(text))]
        assert identical(torch.stack(logits[slot]), torch.stack(decoded))
    assert all(map(identical, runner.pool.tensors.values(), plain.pool.tensors.values()))


@pytest.mark.parametrize("backend", [EXACT, CPU_HALF])
def test_tokens_that_are_only_on_the_device(checkpoint, backend):
    runner = started(checkpoint, backend)
    verifier = Verifier(runner)
    verifier.forward([Feed(3, 3, [11, 12, 13]), Feed(2, 2, [21, 22, 23])])
    expected = verifier.logits[:6].clone()
    runner.pool.sampled[3], verifier.drafts[3, :2], verifier.drafts[2, 1] = 11, torch.tensor([12, 13]), 23
    verifier.forward([Feed(3, 3, [SAMPLED, DRAFTED, DRAFTED]), Feed(2, 2, [21, 22, DRAFTED])])
    assert verifier.rows.tokens[1:6].tolist() == [12, 13, 21, 22, 23]
    assert identical(verifier.logits[:6], expected)


@pytest.mark.parametrize("lengths", [[9], [8, 8, 1]])
def test_too_many_guesses_are_refused(checkpoint, lengths):
    with pytest.raises(ValueError, match="exceed 16 rows, or 7 guesses"):
        Verifier(started(checkpoint, EXACT)).forward([Feed(slot, 0, [0] * n) for slot, n in enumerate(lengths)])


@pytest.mark.parametrize("backend", [EXACT, CPU_HALF, pytest.param(TRITON, marks=[needs_triton, pytest.mark.slow])])
def test_a_tap_holds_what_a_model_that_ends_with_its_layer_gives(checkpoint, backend):
    shortened = make_runner(Checkpoint(replace(checkpoint.shape, layers=1), checkpoint.tensor), EXACT)
    shortened.pool.clear([0])
    read(shortened, [4, 5, 6, 7, 8])
    whole = make_runner(checkpoint, backend, capture=False)
    runner = Runner(whole.network, whole.pool, sequences=4, rows=32, capture=False, taps=[0])
    runner.pool.clear([0])
    read(runner, [4, 5])
    assert error(runner.residuals[0][:2], shortened.workspace.x[:2]) < 0.005
    Verifier(runner).forward([Feed(0, 2, [6, 7, 8])])
    assert error(runner.residuals[0][:3], shortened.workspace.x[2:]) < 0.005

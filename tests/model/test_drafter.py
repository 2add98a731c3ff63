"""The drafter, against the guesses and logits of its author's implementation."""

from types import SimpleNamespace

import pytest
import torch
from models import CPU_HALF, EXACT, TRITON, quantized
from rig import ON_GPU, error, needs_triton
from safetensors.torch import load_file

from rwkv7.kernels.sequence_feed import SAMPLED, Feed
from rwkv7.model.drafter.drafter import Drafter, Span, drafter_state
from rwkv7.model.host_pool import HostPool
from rwkv7.model.loader import load_network
from rwkv7.model.runner import Runner
from rwkv7.model.state import StatePool
from rwkv7.model.verifier import Verifier
from rwkv7.weights.checkpoint import open_checkpoint
from rwkv7.weights.drafter import DrafterConfig, read_drafter

SLOTS = 4
# A backend, and the largest error that it may make in a logit. They have a standard deviation near 2.
BACKENDS = [
    pytest.param((EXACT, 2e-4), id="float32"),
    pytest.param((CPU_HALF, 0.02), id="cpu"),
    pytest.param((TRITON, 0.1), id="triton", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module")
def files(reference):
    folder = reference / "attention" / "g1-drafter"
    checkpoint = open_checkpoint(folder / "model.pth")
    source = read_drafter(folder / "mtp", DrafterConfig.read(folder / "mtp" / "mtp.json"), checkpoint.shape.vocab)
    return SimpleNamespace(checkpoint=checkpoint, source=source, **load_file(folder / "expected.safetensors"))


class Rig:
    """A model and its drafter, whose sequences all read the reference's tokens."""

    def __init__(self, files, backend, limit):
        self.files, self.limit, self.tokens = files, limit, files.tokens.tolist()
        self.pool = StatePool(files.checkpoint.shape, backend, SLOTS, extra=drafter_state(files.source, backend))
        network = load_network(files.checkpoint, backend)
        self.runner = Runner(network, self.pool, SLOTS, 1024, capture=False, taps=files.source.taps)
        self.verifier = Verifier(self.runner, capture=False)
        self.drafter = Drafter(files.source, files.checkpoint, self.runner, self.verifier, capture=ON_GPU)

    def read(self, ranges, guesses=1, skipped=0):
        """Have each slot read its range of positions, of which the drafter skips the first few."""
        self.runner.forward(
            [Feed(slot, each.start, self.tokens[each.start : each.stop]) for slot, each in ranges.items()]
        )
        spans = []
        for (slot, each), last_row in zip(ranges.items(), self.runner.last_rows, strict=True):
            self.pool.sampled[slot] = self.tokens[each.stop]
            next_tokens = [*self.tokens[each.start + skipped + 1 : each.stop], SAMPLED]
            spans.append(Span(slot, each.start + skipped, last_row + 1 - len(next_tokens), next_tokens))
        self.drafter.read(spans, guesses)

    def logits(self, row=0):
        return self.drafter.logits[row].cpu()[self.files.source.vocabulary.argsort()]

    def check_logits(self, position, row=0):
        assert (self.logits(row) - self.files.draft_logits[position]).abs().max() < self.limit

    def check_drafts(self, slot, position, guesses):
        """Returns how many guesses were clear enough to compare."""
        clear = int((self.files.margins[position, :guesses] > 2 * self.limit).cumprod(0).sum())
        assert self.verifier.drafts[slot, :clear].tolist() == self.files.drafts[position, :clear].tolist()
        return clear


@pytest.fixture(scope="module", params=BACKENDS)
def built(request, files):
    return Rig(files, *request.param)


@pytest.fixture
def rig(built):
    built.pool.clear(range(SLOTS))
    return built


def test_logits_at_every_depth_before_and_after_the_ring_wraps(rig, files):
    start = 0
    assert files.chain_rows.max() > 520
    for index, (position, expected) in enumerate(zip(files.chain_rows.tolist(), files.chain_logits, strict=True)):
        guesses = 4 - index % 4
        rig.read({SLOTS - 1: range(start, position + 1)}, guesses)
        if rig.check_drafts(SLOTS - 1, position, guesses) >= guesses - 1:
            assert (rig.logits() - expected[guesses - 1]).abs().max() < rig.limit
        start = position + 1


def test_guesses_leave_nothing_behind_in_ragged_batches(rig):
    ends, compared = dict.fromkeys(range(3), 0), 0
    for lengths in [(5, 1, 70), (1, 1, 1), (1, 3, 1)]:
        rig.read({slot: range(ends[slot], ends[slot] + lengths[slot]) for slot in ends}, guesses=3)
        ends = {slot: ends[slot] + lengths[slot] for slot in ends}
        compared += sum(rig.check_drafts(slot, end - 1, 3) for slot, end in ends.items())
    assert compared > 10


def test_only_the_end_of_a_prompt_matters(rig):
    length = len(rig.tokens) - 1
    rig.read({0: range(length)}, skipped=length - rig.drafter.window - 1)
    rig.check_logits(length - 1)


def test_a_round_lasts_only_as_far_as_it_is_kept(rig):
    ends = {2: 9, 0: 4, 1: 2}
    rig.read({slot: range(end) for slot, end in ends.items()}, guesses=3)
    for rounds in [{2: (4, 2), 0: (1, 1), 1: (3, 3)}, {2: (2, 2), 0: (4, 1), 1: (1, 1)}]:
        feeds, next_tokens, kept = [], [], []
        for slot, (length, right) in rounds.items():
            tokens, wrong = rig.tokens[ends[slot] : ends[slot] + right + 1], [7] * (length - right)
            feeds.append(Feed(slot, ends[slot], tokens[:-1] + wrong))
            next_tokens += tokens[1:] + wrong
            kept += [right] + [0] * (length - 1)
            ends[slot] += right
        size = rig.verifier.forward(feeds)
        rig.verifier.rows.kept[: len(kept)] = torch.tensor(kept)
        rig.verifier.keep(size)
        rig.verifier.next_tokens[: len(next_tokens)] = torch.tensor(next_tokens)
        rig.drafter.read_round(size, len(feeds), guesses=1)
        for row, end in enumerate(ends.values()):
            rig.check_logits(end - 1, row)


def test_the_history_follows_a_slot_but_is_not_stored(rig):
    host = HostPool(rig.pool, 2)
    rig.read({0: range(30)}, guesses=3)
    rig.pool.copy({1: 0})
    host.park(1, 0)
    host.fetch(0, 2)
    stored = host.read(0)
    assert [array.shape for array in stored] == [tensor.shape for tensor in rig.pool.layout.tensors]
    host.park(1, 1)
    host.write(1, dict(zip(rig.pool.tensors, stored, strict=True)))
    host.fetch(1, 0)
    assert not any(tensor[0].any() for tensor in rig.pool.extra.values())

    rig.read({slot: range(30, 31) for slot in (1, 2, 0)})
    rig.check_logits(30, row=0)
    rig.check_logits(30, row=1)
    assert rig.logits(2).isfinite().all() and error(rig.logits(2), rig.logits(0)) > 0.05


@needs_triton
@pytest.mark.slow
def test_the_kernels_on_a_batch_small_enough_for_the_interpreter(files):
    rig = Rig(files, TRITON, 0.1)
    rig.pool.clear([1])
    rig.read({1: range(1)}, guesses=2)
    assert rig.check_drafts(1, 0, 2)
    assert (rig.logits() - files.chain_logits[0, 1]).abs().max() < rig.limit
    size = rig.verifier.forward([Feed(1, 1, [*rig.tokens[1:3], 7])])
    rig.verifier.rows.kept[0] = 2
    rig.verifier.next_tokens[:2] = files.tokens[2:4]
    rig.drafter.read_round(size, sequences=1, guesses=1)
    rig.check_logits(2)


@pytest.mark.parametrize("backend", [CPU_HALF, pytest.param(TRITON, marks=pytest.mark.gpu)])
def test_beside_a_quantized_model(files, backend):
    rig = Rig(files, quantized(backend, "int8"), None)
    rig.pool.clear([0])
    rig.read({0: range(20)})
    assert error(rig.logits(), files.draft_logits[19]) < 0.05

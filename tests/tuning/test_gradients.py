"""The loss that tuning follows against serving and the official package, and its gradient against float64 autograd."""

import pytest
import recurrence
import torch
import torch.nn.functional as F
from models import EXACT, TRITON, make_runner, read
from official import official_model
from random_model import write_random_model
from rig import error, needs_triton

from rwkv7.model.loader import load_network
from rwkv7.model.training import objective
from rwkv7.model.training.objective import Objective, Sample
from rwkv7.weights.checkpoint import open_checkpoint

LAYERS = 2


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("model") / "model.pth", layers=LAYERS, width=128, vocab=301)


@pytest.fixture
def samples():
    return [Sample(torch.randint(301, (size,)).tolist(), given) for size, given in ((70, 30), (2, 1), (9, 8))]


@pytest.fixture
def state():
    return torch.randn(LAYERS, 2, 64, 64) / 8


def make_objective(path, backend=EXACT, fused=False):
    return Objective(load_network(open_checkpoint(path), backend), fused)


def loss_of(logits, sample):
    """`logits` follow each token but the last."""
    return F.cross_entropy(logits[sample.given - 1 :], torch.tensor(sample.tokens[sample.given :]), reduction="sum")


def exact(path, samples, state, monkeypatch):
    checkpoint, state, wkv = open_checkpoint(path), state.double().requires_grad_(), recurrence.wkv
    starts = iter([*state] * len(samples))
    with monkeypatch.context() as patch:
        patch.setattr(recurrence, "wkv", lambda zeros, *rest: wkv(next(starts), *rest))
        loss = sum(loss_of(recurrence.logits(checkpoint.tensor, checkpoint.shape, s.tokens[:-1]), s) for s in samples)
    return loss.item(), torch.autograd.grad(loss, state)[0]


def test_the_loss_is_that_of_serving_and_of_the_official_package(path, samples, state):
    runner, theirs = make_runner(open_checkpoint(path), EXACT), official_model(path)
    served = official = 0
    for sample in samples:
        runner.pool.start_from(0, {"wkv": state})
        served += loss_of(torch.stack([read(runner, [t], 0, at) for at, t in enumerate(sample.tokens[:-1])]), sample)
        start = [part for layer in state for part in (torch.zeros(128), layer.clone(), torch.zeros(128))]
        official += loss_of(theirs.forward(sample.tokens[:-1], start, full_output=True)[0].view(-1, 301), sample)
    loss = make_objective(path).loss(samples, state)
    assert loss == pytest.approx(float(served), rel=1e-5)
    assert loss == pytest.approx(float(official), rel=1e-5)


@pytest.mark.parametrize("frugal", [False, True])
def test_the_gradient_in_float32(path, samples, state, frugal, monkeypatch):
    if frugal:
        monkeypatch.setattr(objective, "_KEPT_ACTIVATIONS", 0)
        monkeypatch.setattr(objective, "_LOGITS_AT_ONCE", 7 * 301)
    loss, gradient = make_objective(path).loss_and_gradient(samples, state)
    expected_loss, expected = exact(path, samples, state, monkeypatch)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert error(gradient, expected) < 1e-4


@needs_triton
def test_the_gradient_through_the_kernels_and_fp16_weights(path, samples, state, monkeypatch, record_property):
    samples = [Sample(samples[0].tokens[:40], 10), samples[2]]
    loss, gradient = make_objective(path, TRITON, fused=True).loss_and_gradient(samples, state.to(TRITON.device))
    expected_loss, expected = exact(path, samples, state, monkeypatch)
    record_property("errors", errors := list(map(error, gradient, expected)))
    assert loss == pytest.approx(expected_loss, rel=1e-3)
    assert all(each < 0.01 for each in errors)


def half_objective(path):
    """fp16 weights and activations as on a GPU, but around the reference, which is quicker than the interpreter."""
    return make_objective(path, TRITON)


def test_a_gradient_too_small_for_fp16_survives(path, tmp_path, samples, state, monkeypatch):
    weights = torch.load(path)
    weights["ln_out.weight"] *= 2.0**-12
    weights["head.weight"] *= 2.0**-9
    torch.save(weights, faint := tmp_path / "faint.pth")
    _, gradient = half_objective(faint).loss_and_gradient(samples, state.to(TRITON.device))
    _, expected = exact(faint, samples, state, monkeypatch)
    assert expected.abs().median() < 2.0**-24
    assert error(gradient, expected) < 0.02


def test_an_overflow_lowers_the_scale_and_loses_no_step(path, samples, state, monkeypatch):
    monkeypatch.setattr(objective, "_FIRST_PEAK", 2.0**20)
    _, gradient = half_objective(path).loss_and_gradient(samples, state.to(TRITON.device))
    assert error(gradient, exact(path, samples, state, monkeypatch)[1]) < 0.02


def test_a_loss_that_is_not_finite_is_an_error(path, samples, state):
    with pytest.raises(FloatingPointError):
        make_objective(path).loss_and_gradient(samples, state * torch.nan)

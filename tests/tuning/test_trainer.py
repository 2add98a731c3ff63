"""The loop, on a loss whose every value is known."""

from itertools import repeat
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from rwkv7.errors import EngineError
from rwkv7.model.training.objective import Sample
from rwkv7.tuning.plot import plot_losses
from rwkv7.tuning.trainer import LossHistory, Trainer, _Adam

BATCH = [Sample([1, 2, 3], 1)]


class Bowl:
    """Training pulls the state to 4, and the checks like it best at 1."""

    def zero_state(self):
        return torch.zeros(1)

    def typical_sizes(self, samples):
        return torch.full((1,), 2.0)

    def loss(self, samples, state):
        return float((state - 1) ** 2)

    def loss_and_gradient(self, samples, state):
        return float((state - 4) ** 2), 2 * (state - 4)


def test_the_state_that_checks_best_is_kept_and_not_the_last():
    kept = []
    *_, history = Trainer(Bowl(), repeat(BATCH), [BATCH], 52, 0.05, kept.append).run()
    assert list(history.checks) == [*range(0, 52, 5), 52]
    assert history.losses[-1] < history.losses[0] / 4
    assert 5 < history.best == min(history.checks, key=history.checks.get) < 30
    assert history.checks[history.best] == pytest.approx(float((kept[-1] - 1) ** 2) / 2)  # for each predicted token
    assert history.tokens == 2 * 52


def test_a_run_that_diverges_says_what_to_change_and_keeps_nothing_broken():
    kept = []
    with pytest.raises(EngineError, match="--learning-rate"):
        list(Trainer(Bowl(), repeat(BATCH), [BATCH], 10, 1e38, kept.append).run())
    assert kept == []


def test_adam_follows_the_ratio_of_two_weighted_means():
    gradients, adam = torch.randn(20, 100) * torch.logspace(-9, 3, 100), _Adam(torch.zeros(100))
    for count, gradient in enumerate(gradients, start=1):
        ages, seen = np.arange(count)[::-1], gradients[:count].double().numpy()
        mean, square = np.average(seen, 0, 0.9**ages), np.average(seen**2, 0, 0.99**ages)
        assert adam.direction(gradient).numpy() == pytest.approx(mean / (square**0.5 + 1e-8), abs=1e-5)


@pytest.mark.parametrize("losses", [[0.0], [3.0, 1.0, 0.002], [12 / step for step in range(1, 5001)]])
def test_the_plot_stays_small_and_inside_its_frame(losses):
    history = LossHistory(losses, {0: losses[0], len(losses): losses[-1]}, best=len(losses))
    text = plot_losses(history, "held-out examples")
    assert len(text) < 10_000
    for line in ElementTree.fromstring(text).iterfind("{*}polyline"):
        xs, ys = zip(*(map(float, point.split(",")) for point in line.get("points").split()), strict=True)
        assert xs[0] > 0 and list(xs) == sorted(xs) and xs[-1] < 720
        assert ys[0] > 0 and list(ys) == sorted(ys) and ys[-1] < 400  # a falling loss goes down the page

"""The matrix kernels against their twins, on sizes that fill no tile."""

from dataclasses import replace

import pytest
import torch
from rig import CARDS, DEVICE, ON_GPU, error, make_batch, needs_triton, normal, poisoned

from rwkv7.kernels.accumulate import accumulate, accumulate_plain
from rwkv7.kernels.expand import Expansion, expand, expand_plain
from rwkv7.kernels.matvec import PendingShift, add_matvec
from rwkv7.kernels.project import project, project_plain
from rwkv7.kernels.project_wide import project_wide
from rwkv7.kernels.projection import LINEAR, RELU_SQUARED, SIGMOID, TANH, Part, Projection
from rwkv7.kernels.sparse_matvec import accumulate_sparse, accumulate_sparse_plain, sparse_matvec
from rwkv7.kernels.split_sum import SplitScratch

pytestmark = [needs_triton, pytest.mark.parametrize("card", CARDS)]

LIMIT = 5e-4  # rounding the result to fp16 costs 2e-4
ROWS = [1, 16, 17, 70, 300, 1100]
GROUPED = (Part(192, 0), Part(192, 1), Part(192, 2), Part(96, 1, TANH), Part(32, 0, LINEAR), Part(160, 2, SIGMOID))


@pytest.fixture(scope="module")
def scratch():
    return SplitScratch.allocate(192, 1152, DEVICE)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    ("parts", "dtype"),
    [(GROUPED, torch.float16), ((Part(384, 0, RELU_SQUARED),), torch.float16), ((Part(301),), torch.float32)],
)
def test_project(card, rows, parts, dtype):
    size = sum(part.size for part in parts)
    inputs, projection = normal(3, rows, 192), Projection(normal(size, 192, std=0.1), parts)
    out, expected = poisoned(rows + 1, size // 16 * 16 + 32, dtype=dtype), poisoned(rows, size, dtype=torch.float32)
    project(card, inputs, projection, out[:rows, :size])
    project_plain(inputs, projection, expected)
    for _, span in projection.spans():
        assert error(out[:rows, span], expected[:, span]) < LIMIT
    assert out[rows].isnan().all()
    assert out[:, size:].isnan().all()


@pytest.mark.parametrize("rows", ROWS)
def test_expand(card, rows):
    inner, expansion = normal(rows, 400)[:, 16:336], Expansion(normal(192, 320, std=0.1), (96, 32, 32, 160))
    out, expected = poisoned(rows + 1, 4, 192), poisoned(rows, 4, 192, dtype=torch.float32)
    expand(card, inner, expansion, out[:rows])
    expand_plain(inner, expansion, expected)
    assert error(out[:rows], expected) < LIMIT
    assert out[rows].isnan().all()


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("transposed", [False, True])
def test_accumulate(card, scratch, rows, transposed):
    weight = normal(192, 192, std=0.1).T if transposed else normal(768, 192, std=0.1)
    inputs, x = normal(rows, len(weight)), normal(rows + 1, 192)
    expected = x.float()
    for _ in range(2):  # the second launch depends on the first having reset its counters
        accumulate(card, scratch, inputs, weight, x[:rows])
        accumulate_plain(inputs, weight, expected[:rows])
    assert error(x, expected) < LIMIT
    assert torch.equal(x[rows].float(), expected[rows])


@pytest.mark.parametrize("rows", [3, 9, 60])
def test_accumulate_sparse(card, scratch, rows):
    hidden, weight, x = (normal(rows, 1152) - 1).relu(), normal(1152, 192, std=0.1), normal(rows, 192)
    hidden[1] = 0
    expected, twin = x.double() + hidden.double() @ weight.double(), x.float()
    accumulate_sparse(card, scratch, hidden, weight, x)
    accumulate_sparse_plain(hidden, weight, twin)
    assert error(x, expected) < LIMIT
    assert error(twin, expected) < LIMIT


def test_project_wide(card):
    if ON_GPU and not (card.overlaps and card.shared_memory >= 227 * 1024):
        pytest.skip("this card has no tensor copy engine")
    rows, size = 2200, 384  # more than one band of rows, and half a tile of columns
    inputs, projection = normal(1, rows, 128), Projection(normal(size, 128, std=0.1), (Part(size, 0, RELU_SQUARED),))
    out, expected = poisoned(rows + 1, size + 8), poisoned(rows, size, dtype=torch.float32)
    card = replace(card, processors=5, shared_memory=227 * 1024)
    assert project_wide(card, inputs[0], projection.weight, RELU_SQUARED, out[:rows, :size])
    project_plain(inputs, projection, expected)
    assert error(out[:rows, :size], expected) < LIMIT
    assert out[rows].isnan().all()
    assert out[:, size:].isnan().all()


def test_add_matvec(card):
    inputs, weight, x = normal(2, 192), normal(192, 192, std=0.1).T, normal(2, 192)
    expected = x.float()
    add_matvec(card, inputs, weight, x)
    accumulate_plain(inputs, weight, expected)
    assert error(x, expected) < LIMIT


@pytest.mark.parametrize("zeros", [0.0, 0.88, 1.0])
def test_sparse_matvec_reads_only_active_rows(card, scratch, zeros):
    active = (torch.rand(1152) >= zeros).to(DEVICE)
    hidden, weight, x = normal(2, 1152).abs() * active, normal(1152, 192, std=0.1), normal(2, 192)
    expected = x.float()
    accumulate_plain(hidden, weight, expected)
    weight[~active] = torch.nan
    pending = PendingShift(poisoned(3, 192), normal(2, 192), make_batch([1, 1], [2, 0])[0].slots)
    sparse_matvec(card, scratch, hidden, weight, x, pending)
    assert error(x, expected) < LIMIT
    assert torch.equal(pending.state[[2, 0]], pending.normed)
    assert pending.state[1].isnan().all()

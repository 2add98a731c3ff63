"""A CPU's tiled matrices against float64 products."""

import pytest
import torch
from rig import error

from rwkv7.model.backends.tiled import matrix as tiled
from rwkv7.model.backends.tiled.matrix import Tiled
from rwkv7.model.formats.eight_bit import quantize_weight

pytestmark = [pytest.mark.parametrize("rows", [1, 5, 40, 150]), pytest.mark.parametrize("int8", [False, True])]

LIMIT = 5e-4  # a bag rounds its inputs and its sums to fp16


def make(outputs, inputs, int8):
    """A matrix, and its exact values."""
    matrix = (torch.randn(outputs, inputs) * torch.randn(outputs, 1).exp() / 10).half()
    matrix = quantize_weight(matrix, torch.int8) if int8 else matrix
    return matrix, matrix.float().double()


@pytest.mark.parametrize("parts", [[(301, 0)], [(192, 0), (192, 1), (192, 2)], [(96, 1), (32, 0), (160, 2)]])
def test_parts_take_their_own_sources(rows, int8, parts, monkeypatch):
    monkeypatch.setattr(tiled, "BLOCK", 2 * 64 * 200)
    matrix, exact = make(sum(size for size, _ in parts), 200, int8)
    inputs, blocks = torch.randn(3, rows, 200), exact.split([size for size, _ in parts])
    expected = torch.cat([inputs[s].double() @ block.T for (_, s), block in zip(parts, blocks, strict=True)], 1)
    assert error(Tiled(matrix, parts).multiply(inputs), expected) < LIMIT


def test_spans_are_summed_apart(rows, int8):
    (matrix, exact), inputs = make(320, 160, int8), torch.randn(rows, 200)[:, 8:168]
    expected = torch.cat([inputs[:, a:b].double() @ exact[:, a:b].T for a, b in [(0, 96), (96, 128), (128, 160)]], 1)
    assert error(Tiled(matrix, bounds=(0, 96, 128, 160)).multiply(inputs), expected) < LIMIT


def test_sparse_rows(rows, int8):
    (matrix, exact), hidden = make(1100, 1152, int8), (torch.randn(rows, 1152) - 1).relu().square()
    hidden[1::3] = 0
    weight = Tiled(matrix)
    assert error(weight.multiply_sparse(hidden), hidden.double() @ exact.T) < LIMIT
    assert not weight.multiply_sparse(0 * hidden).any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [torch.nan, 1e38])
def test_a_value_out_of_range_spoils_only_its_row(rows, int8, value):
    weight, inputs = Tiled(make(100, 128, int8)[0]), torch.randn(rows, 128)
    spoilt = inputs.clone()
    spoilt[0, :2] = torch.tensor([value, torch.inf])
    for multiply in (weight.multiply, weight.multiply_sparse):
        assert not multiply(spoilt)[0].isfinite().any()
        assert torch.equal(multiply(spoilt)[1:], multiply(inputs)[1:])

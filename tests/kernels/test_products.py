"""The matrix kernels against their references, on sizes that fill no tile."""

from dataclasses import replace

import pytest
import torch
from rig import (
    DEVICE,
    GPUS,
    ON_GPU,
    accumulate_reference,
    as_matrix,
    error,
    make_batch,
    needs_triton,
    normal,
    poisoned,
    project_reference,
)

from rwkv7.kernels.matmul.expand import Expansion, expand, expand_reference
from rwkv7.kernels.matmul.matvec import PendingShift, add_matvec
from rwkv7.kernels.matmul.project import project
from rwkv7.kernels.matmul.project_tma import project_tma
from rwkv7.kernels.matmul.residual_add import accumulate
from rwkv7.kernels.matmul.sparse_matvec import MOST_SPARSE_ROWS, sparse_matvec
from rwkv7.kernels.matmul.split_k import SplitKScratch
from rwkv7.kernels.matmul.stacked_weights import LINEAR, RELU_SQUARED, SIGMOID, TANH, Projection, ProjectionPart

pytestmark = [needs_triton, pytest.mark.parametrize("gpu", GPUS)]

LIMIT = 5e-4  # rounding the result to fp16 costs 2e-4
ROWS = [1, 16, 17, 64, 70, 300, 1100]
GROUPED = (
    ProjectionPart(192, 0),
    ProjectionPart(192, 1),
    ProjectionPart(192, 2),
    ProjectionPart(96, 1, TANH),
    ProjectionPart(32, 0, LINEAR),
    ProjectionPart(160, 2, SIGMOID),
)


@pytest.fixture(scope="module")
def scratch():
    return SplitKScratch.allocate(192, DEVICE)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    ("parts", "dtype"),
    [
        (GROUPED, torch.float16),
        ((ProjectionPart(384, 0, RELU_SQUARED),), torch.float16),
        ((ProjectionPart(301),), torch.float32),
    ],
)
def test_project(gpu, rows, parts, dtype):
    size = sum(part.size for part in parts)
    inputs, projection = normal(3, rows, 192), Projection(normal(size, 192, std=0.1), parts)
    out, expected = poisoned(rows + 1, size // 16 * 16 + 32, dtype=dtype), poisoned(rows, size, dtype=torch.float32)
    project(gpu, inputs, projection, out[:rows, :size])
    project_reference(inputs, projection, expected)
    for _, span in projection.spans():
        assert error(out[:rows, span], expected[:, span]) < LIMIT
    assert out[rows].isnan().all()
    assert out[:, size:].isnan().all()


@pytest.mark.parametrize("rows", ROWS)
def test_expand(gpu, rows):
    inner, expansion = normal(rows, 400)[:, 16:336], Expansion(normal(192, 320, std=0.1), (96, 32, 32, 160))
    out, expected = poisoned(rows + 1, 4, 192), expand_reference(inner, expansion)
    expand(gpu, inner, expansion, out[:rows])
    assert error(out[:rows], expected) < LIMIT
    assert out[rows].isnan().all()


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("transposed", [False, True])
def test_accumulate(gpu, scratch, rows, transposed):
    weight = normal(768, 192, std=0.1).T if transposed else normal(192, 192, std=0.1)
    inputs, x = normal(rows, weight.shape[1]), normal(rows + 1, 192)
    expected = x.float()
    accumulate(gpu, scratch, inputs, weight, x[:rows])
    accumulate_reference(inputs, weight, expected[:rows])
    assert error(x, expected) < LIMIT
    assert torch.equal(x[rows].float(), expected[rows])


@pytest.mark.parametrize("rows", [3, 9, 60])
def test_accumulate_sparse(gpu, scratch, rows):
    hidden, weight, x = (normal(rows, 1152) - 1).relu(), normal(1152, 192, std=0.1).T, normal(rows, 192)
    hidden[1] = 0
    expected, reference = x.double() + hidden.double() @ weight.double().T, x.float()
    (sparse_matvec if rows <= MOST_SPARSE_ROWS else accumulate)(gpu, scratch, hidden, weight, x)
    reference += as_matrix(weight).multiply_sparse(hidden)
    assert error(x, expected) < LIMIT
    assert error(reference, expected) < LIMIT


@pytest.mark.parametrize("rows", [2, 5, 8])
def test_accumulate_reads_only_the_weights_that_some_row_needs(gpu, scratch, rows):
    hidden, weight, x = (normal(rows, 1152) - 1.2).relu(), normal(1152, 192, std=0.1).T, normal(rows, 192)
    expected = x.double() + hidden.double() @ weight.double().T
    weight[:, ~hidden.any(0)] = torch.nan
    accumulate(gpu, scratch, hidden, weight, x)
    assert weight.isnan().any()
    assert error(x, expected) < LIMIT


def test_project_tma(gpu):
    if ON_GPU and not (gpu.has_hopper_features and gpu.shared_memory >= 227 * 1024):
        pytest.skip("this GPU has no tensor copy engine")
    rows, size = 2200, 384  # more than one band of rows, and half a tile of columns
    inputs, projection = (
        normal(1, rows, 128),
        Projection(normal(size, 128, std=0.1), (ProjectionPart(size, 0, RELU_SQUARED),)),
    )
    out, expected = poisoned(rows + 1, size + 8), poisoned(rows, size, dtype=torch.float32)
    gpu = replace(gpu, sm_count=5, shared_memory=227 * 1024)
    assert project_tma(gpu, inputs[0], projection.weight, RELU_SQUARED, out[:rows, :size])
    project_reference(inputs, projection, expected)
    assert error(out[:rows, :size], expected) < LIMIT
    assert out[rows].isnan().all()
    assert out[:, size:].isnan().all()


def test_add_matvec(gpu):
    inputs, weight, x = normal(2, 192), normal(192, 192, std=0.1), normal(2, 192)
    expected = x.float()
    add_matvec(gpu, inputs, weight, x)
    accumulate_reference(inputs, weight, expected)
    assert error(x, expected) < LIMIT


@pytest.mark.parametrize("zeros", [0.0, 0.88, 1.0])
def test_sparse_matvec_reads_only_active_rows(gpu, scratch, zeros):
    active = (torch.rand(1152) >= zeros).to(DEVICE)
    hidden, weight, x = normal(2, 1152).abs() * active, normal(1152, 192, std=0.1).T, normal(2, 192)
    expected = x.float()
    accumulate_reference(hidden, weight, expected)
    weight[:, ~active] = torch.nan
    pending = PendingShift(poisoned(3, 192), normal(2, 192), make_batch([1, 1], [2, 0])[0].slots)
    sparse_matvec(gpu, scratch, hidden, weight, x, pending)
    assert error(x, expected) < LIMIT
    assert torch.equal(pending.state[[2, 0]], pending.normed)
    assert pending.state[1].isnan().all()

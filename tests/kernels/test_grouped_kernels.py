"""The kernels for grouped weights, against float64 products with them as `weights/grouped_format.py` defines them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from rig import DEVICE, GPUS, ON_GPU, error, identical, make_batch, needs_triton, normal, poisoned

from rwkv7.kernels.embed import embed
from rwkv7.kernels.matmul.matvec import PendingShift, add_matvec, shift_matvec
from rwkv7.kernels.matmul.sparse_matvec import sparse_matvec
from rwkv7.kernels.matmul.split_k import SplitKScratch
from rwkv7.kernels.matmul.stacked_weights import RELU_SQUARED, TANH, Projection, ProjectionPart
from rwkv7.kernels.norm.layer_norm import Norm, layer_norm_reference
from rwkv7.kernels.norm.token_shift import TokenShift, norm_shift_reference
from rwkv7.kernels.quant.dequantize import dequantize
from rwkv7.kernels.quant.matmul import accumulate_quantized, project_quantized
from rwkv7.model.formats.grouped import GroupedMatrix
from rwkv7.weights.grouped_format import EIGHT_BITS, FIVE_BITS, FOUR_BITS, SIX_BITS, GroupLayout

# Blocks are gone by the time the kernels see a matrix. Without them, its inputs can be of any awkward number.
LAYOUTS = {
    "Q4_0": GroupLayout(4),
    "Q4_1": GroupLayout(4, has_minimums=True),
    "Q5_1": GroupLayout(5, has_minimums=True),
    "6 bits in groups of 16": GroupLayout(6, group_size=16),
    "Q8_0": EIGHT_BITS,
}
LIMIT = 1e-3  # scales, weights and results are each rounded to fp16, and so are the short sums of a row or two
each_layout = pytest.mark.parametrize(
    "layout",
    [pytest.param(each, id=name, marks=[pytest.mark.slow] * (name != "Q5_1")) for name, each in LAYOUTS.items()],
)
each_gpu = pytest.mark.parametrize("gpu", GPUS)
pytestmark = needs_triton


@pytest.fixture(scope="module")
def scratch():
    return SplitKScratch.allocate(4096 if ON_GPU else 384, DEVICE)


def random_matrix(layout, outputs, inputs):
    """Returns the kernels' matrix, and its weights. Groups differ in size, so that a scale from the wrong one shows."""
    source, random = layout.empty(outputs, inputs), np.random.default_rng(outputs)
    source.packed[:] = random.integers(256, size=source.packed.shape)
    sizes = random.lognormal(-3, 0.5, source.scales.bases.shape) / (64 if layout.block_size else 1)
    source.scales.bases[:] = sizes / 2**layout.bits
    if source.minimums:
        source.minimums.bases[:] = -sizes * random.uniform(0.3, 0.7, sizes.shape)
    for values in filter(None, (source.scales, source.minimums) if layout.block_size else ()):
        values.multipliers[:] = random.integers(1, 128, values.multipliers.shape)
    exact = torch.from_numpy(source.dequantize()).to(DEVICE).double()
    return GroupedMatrix.from_numpy(source, layout, DEVICE).for_triton(), exact


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), FOUR_BITS, FIVE_BITS, SIX_BITS], ids=str)
def test_the_layout_keeps_the_weights(layout):
    matrix, exact = random_matrix(layout, 416, 768 if layout.block_size else 736)  # more than one chunk
    x, chosen = normal(3, exact.shape[1]), torch.tensor([415, 9, 9], device=DEVICE)
    for ordered in (matrix, matrix.input_major()):
        assert error(ordered.dequantize(), exact) < 3e-4
        assert error(ordered.rows(chosen).dequantize(), exact[chosen]) < 3e-4
        assert error(ordered.multiply(x), x.double() @ exact.T) < LIMIT


@each_layout
@pytest.mark.parametrize(("outputs", "input_major"), [(75, False), (192, True), (512, True)])
def test_dequantize(layout, outputs, input_major):
    matrix, exact = random_matrix(layout, outputs, 320)
    buffer = poisoned(outputs * 320 + 64)
    assert error(dequantize((matrix.input_major() if input_major else matrix).stored, buffer), exact) < 4e-4
    assert buffer[outputs * 320 :].isnan().all()


@each_layout
def test_embed(layout):
    (table, exact), norm, out = random_matrix(layout, 43, 192), Norm(normal(192), normal(192)), poisoned(4, 192)
    batch, _ = make_batch([3], [0])
    batch.tokens[:] = torch.tensor([42, 0, 13])
    embed(GPUS[0], table.stored, torch.zeros_like(batch.tokens), batch, out[:3], norm)
    assert error(out[:3], layer_norm_reference(exact[[42, 0, 13]], norm)) < LIMIT
    assert out[3].isnan().all()


@each_gpu
@each_layout
@pytest.mark.parametrize(
    ("rows", "inputs", "parts"),
    [
        (1, 256, (ProjectionPart(301),)),
        (17, 192, (ProjectionPart(192, 1), ProjectionPart(192, 2))),
        (150, 384, (ProjectionPart(384, 0, RELU_SQUARED),)),
    ],
    ids=["head", "k and v", "key"],
)
def test_project(gpu, layout, rows, inputs, parts):
    size = sum(part.size for part in parts)
    (matrix, exact), x = random_matrix(layout, size, inputs), normal(3, rows, inputs)
    projection, out = Projection(matrix.stored, parts), poisoned(rows + 1, size // 16 * 16 + 32)
    project_quantized(gpu, x, projection, out[:rows, :size])
    expected = torch.cat([x[part.source].double() @ exact[span].T for part, span in projection.spans()], 1)
    assert error(out[:rows, :size], expected.relu().square() if parts[0].activation else expected) < LIMIT
    assert out[rows].isnan().all()
    assert out[:, size:].isnan().all()


@each_gpu
@each_layout
@pytest.mark.parametrize(("rows", "width", "input_major"), [(17, 192, False), (5, 192, True), (70, 256, True)])
def test_accumulate(gpu, scratch, layout, rows, width, input_major):
    (matrix, exact), inputs, x = random_matrix(layout, width, 512), normal(rows, 512), normal(rows + 1, width, std=0.1)
    expected, last = x[:rows].double() + 2 * inputs.double() @ exact.T, x[rows].clone()
    for _ in range(2):  # the second launch depends on the first having reset its counters
        accumulate_quantized(gpu, scratch, inputs, (matrix.input_major() if input_major else matrix).stored, x[:rows])
    assert error(x[:rows], expected) < LIMIT
    assert torch.equal(x[rows], last)


@pytest.mark.gpu
@each_gpu
@pytest.mark.parametrize("rows", [8, 32, 256])
@pytest.mark.parametrize("input_major", [False, True])
def test_long_sums_repeat(gpu, scratch, rows, input_major):
    """Only long products on a busy GPU show whether the next weights overwrite those still in use."""
    (matrix, exact), inputs = random_matrix(FOUR_BITS, 4096, 4096), normal(rows, 4096)
    weight = (matrix.input_major() if input_major else matrix).stored
    results = torch.zeros(20, rows, 4096, dtype=torch.float16, device=DEVICE)
    for x in results:
        accumulate_quantized(gpu, scratch, inputs, weight, x)
    assert error(results[0], inputs.double() @ exact.T) < LIMIT
    assert all(identical(x, results[0]) for x in results)


@each_gpu
@each_layout
def test_shift_matvec_takes_matrices_of_several_kinds(gpu, layout):
    batch, _ = make_batch([1, 1], [2, 0])
    x, state, shift = normal(2, 192), normal(3, 192), TokenShift(Norm(normal(192), normal(192)), normal(4, 192))
    (first, first_exact), (last, last_exact) = random_matrix(layout, 128, 192), random_matrix(EIGHT_BITS, 64, 192)
    dense = normal(32, 192, std=0.02)
    projections = [
        Projection(first.stored, (ProjectionPart(64, 0), ProjectionPart(64, 1))),
        Projection(dense, (ProjectionPart(32, 3, TANH),)),
        Projection(last.stored, (ProjectionPart(64, 2),)),
    ]
    out = poisoned(2, 224, dtype=torch.float32)
    shift_matvec(gpu, x, shift, PendingShift(state, poisoned(2, 192), batch.slots), projections, out)
    mixed = norm_shift_reference(x, shift, state.float(), batch).double()
    expected = [mixed[0] @ first_exact[:64].T, mixed[1] @ first_exact[64:].T]
    expected += [(mixed[3] @ dense.double().T).tanh(), mixed[2] @ last_exact.T]
    assert max(map(error, out.split([64, 64, 32, 64], 1), expected)) < LIMIT


@each_gpu
@each_layout
def test_add_matvec_of_the_largest_inputs(gpu, layout):
    (matrix, exact), inputs, x = random_matrix(layout, 192, 192), normal(2, 192), normal(2, 192, std=0.1)
    inputs[1, :32] = 60000
    expected = x.double() + inputs.double() @ exact.T
    add_matvec(gpu, inputs, matrix.stored, x)
    assert max(map(error, x, expected)) < LIMIT


@pytest.mark.slow
@each_gpu
@each_layout
@pytest.mark.parametrize("width", [192, 256])
def test_sparse_matvec(gpu, scratch, layout, width):
    (matrix, exact), x = random_matrix(layout, width, 1152), normal(3, width, std=0.1)
    hidden = (normal(3, 1152) - 1.15).relu().square()
    hidden[0, 31], hidden[1] = 30000, normal(1152).abs()
    expected = x.double() + hidden.double() @ exact.T
    pending = PendingShift(poisoned(4, width), normal(3, width), make_batch([1, 1, 1], [2, 0, 3])[0].slots)
    weight = matrix.input_major().stored
    crowded = replace(gpu, sm_count=1)  # so that 256 takes wide tiles, and from Hopper on prefetches
    sparse_matvec(crowded, scratch, hidden, weight, x, pending, following=weight)
    assert max(map(error, x, expected)) < LIMIT
    assert torch.equal(pending.state[[2, 0, 3]], pending.normed)

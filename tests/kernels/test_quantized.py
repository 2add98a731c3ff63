"""The eight-bit kernels against their references, and the references against float64, on sizes that fill no tile."""

from dataclasses import replace

import pytest
import torch
from recurrence import hadamard
from rig import (
    DEVICE,
    GPUS,
    HAS_FP8,
    ON_GPU,
    accumulate_reference,
    error,
    identical,
    make_batch,
    needs_triton,
    normal,
    poisoned,
    project_reference,
)

from rwkv7.kernels.matmul.matvec import PendingShift, add_matvec, shift_matvec
from rwkv7.kernels.matmul.sparse_matvec import sparse_matvec
from rwkv7.kernels.matmul.split_k import SplitKScratch
from rwkv7.kernels.matmul.stacked_weights import RELU_SQUARED, TANH, Projection, ProjectionPart
from rwkv7.kernels.norm.layer_norm import Norm
from rwkv7.kernels.norm.token_shift import TokenShift, norm_shift, norm_shift_reference
from rwkv7.kernels.quant.dequantize import dequantize
from rwkv7.kernels.quant.eight_bit import FP8, Quantized, quantize, quantize_reference, round_reference
from rwkv7.kernels.quant.fp8_scale import hidden_scales_reference
from rwkv7.kernels.quant.matmul import accumulate_quantized, project_quantized
from rwkv7.kernels.quant.rotate import rotate_inputs, rotate_reference, rotate_weight
from rwkv7.model.formats.choice import QUANTIZED_FORMATS
from rwkv7.model.formats.eight_bit import EightBitMatrix, quantize_fp8_key

DTYPES = [torch.int8, *[FP8] * HAS_FP8]
pytestmark = [needs_triton, pytest.mark.parametrize("gpu", GPUS)]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

LIMIT = 5e-4  # rounding the result to fp16 costs 2e-4
FP8_SUM_LIMIT = 4e-3  # Hopper adds FP8 products in about 14 bits. Rounding the operands costs ten times as much.
ROWS = [(1, False), (17, False), (70, False), (300, False), (70, True), (300, True)]
RKV = (ProjectionPart(192, 0), ProjectionPart(192, 1), ProjectionPart(192, 2))


@pytest.fixture(scope="module")
def scratch():
    return SplitKScratch.allocate(4096 if ON_GPU else 384, DEVICE)


def empty_like(matrix, dtype):
    scales = poisoned(*matrix.shape[:-1], 1, dtype=torch.float32)
    return Quantized(torch.zeros(matrix.shape, dtype=dtype, device=DEVICE), scales)


def quantized(matrix, dtype):
    """With rows of very different sizes, so that a scale from the wrong row shows."""
    return quantize_reference(matrix * normal(*matrix.shape[:-1], 1).exp(), dtype)


def with_outliers(rows, size):
    """As after relu²: mostly zeros, and one value a row that is a thousand times the usual."""
    hidden = (normal(rows, size) - 1).relu().square()
    hidden[torch.arange(rows), torch.randint(size, (rows,))] = 300
    return hidden


def input_major(weight):
    return EightBitMatrix(weight).input_major().stored


def limit(inputs):
    return FP8_SUM_LIMIT if ON_GPU and isinstance(inputs, Quantized) and inputs.codes.dtype == FP8 else LIMIT


def assert_same_rounding(out, reference):
    """A value that lies halfway may go either way."""
    assert error(out.scales, reference.scales) < 1e-5
    assert (out.codes.view(torch.int8) != reference.codes.view(torch.int8)).float().mean() < 0.01
    assert error(out.float(), reference.float()) < 0.01


@each_dtype
def test_quantize(gpu, dtype):
    inputs = normal(6, 1152) * normal(6, 1).exp()
    inputs[1], inputs[2], inputs[4, 7], inputs[5, 9] = 0, with_outliers(1, 1152), torch.nan, torch.inf
    out, reference = empty_like(inputs, dtype), quantize_reference(inputs, dtype)
    quantize(gpu, inputs, out)
    assert_same_rounding(out.at(slice(4)), reference.at(slice(4)))
    half_step = out.scales / 2 if dtype == torch.int8 else torch.maximum(inputs.abs() / 16, out.scales / 2**10)
    assert ((out.float() - inputs).abs() <= 1.001 * half_step)[:4].all()
    assert not out.float()[1].any()
    assert not out.scales[4:].isfinite().any()
    assert not reference.scales[4:].isfinite().any()


def test_dequantize_in_either_order(gpu):
    for weight in (quantized(normal(75, 192), torch.int8), input_major(quantized(normal(192, 96), torch.int8))):
        buffer = poisoned(weight.codes.numel() + 64)
        assert torch.equal(dequantize(weight, buffer), weight.float().half())
        assert buffer[-64:].isnan().all()


@pytest.mark.parametrize("size", [192, 1152])
def test_rotate_inputs(gpu, size):
    inputs = with_outliers(4, size)
    inputs[2], inputs[3, 5] = 0, torch.nan
    out, exact = empty_like(inputs, torch.int8), inputs[:3].double() @ hadamard(size).to(DEVICE)
    rotate_inputs(inputs, out)
    assert error(rotate_reference(inputs[:3]), exact) < 1e-6
    assert_same_rounding(out.at(slice(3)), quantize_reference(exact, torch.int8))
    assert not out.scales[3].isfinite()


@pytest.mark.parametrize("outputs", [192, 512])
def test_rotate_weight_keeps_within_the_scales(gpu, outputs):
    weight = normal(outputs, 192)
    weight[0], weight[1], weight[2, 7] = 1, weight[1].sign(), 100  # the first two grow when rotated
    matrix = QUANTIZED_FORMATS["w8a8"].matrix(weight)
    exact = matrix.dequantize().double() @ hadamard(192).to(DEVICE)
    for ordered in (matrix, matrix.input_major()):
        rotated = rotate_weight(ordered.stored, poisoned(outputs * 96))
        assert ((rotated.float() - exact).abs() < 1.6 * rotated.scales).all()
        assert ((rotated.float() - exact).abs() / rotated.scales).mean() < 0.26  # rounding alone makes a quarter


@each_dtype
@pytest.mark.parametrize("mixes", [1, 6])
def test_norm_shift_quantizes_the_first_mixes(gpu, dtype, mixes):
    batch, _ = make_batch([5, 1, 3], [3, 0, 2])
    x, state, shift = normal(9, 192) + 5, normal(4, 192), TokenShift(Norm(normal(192), normal(192)), normal(mixes, 192))
    shift = shift._replace(key_columns=normal(192, dtype=torch.float32))
    out, hidden_scales = poisoned(6, 12, 192), poisoned(9, 1, dtype=torch.float32)
    eight_bit = empty_like(out[:3], dtype)
    expected = norm_shift_reference(x, shift, state.float(), batch)
    reference = quantize_reference(expected[:3], dtype)
    norm_shift(gpu, x, shift, state, batch, out[:, :9], eight_bit, hidden_scales)
    assert error(hidden_scales, hidden_scales_reference(expected[0], shift.key_columns)) < 1e-5
    assert_same_rounding(
        Quantized(eight_bit.codes[:mixes, :9], eight_bit.scales[:mixes, :9]), reference.at(slice(mixes))
    )
    assert eight_bit.scales[:, 9:].isnan().all()
    assert mixes == 1 or error(out[2:, :9], expected[2:]) < LIMIT


@each_dtype
@pytest.mark.parametrize(("rows", "eight_bit"), ROWS)
@pytest.mark.parametrize(
    "parts", [RKV, (ProjectionPart(384, 0, RELU_SQUARED),), (ProjectionPart(301),)], ids=["rkv", "key", "head"]
)
def test_project(gpu, dtype, rows, eight_bit, parts):
    size = sum(part.size for part in parts)
    inputs = quantized(normal(3, rows, 192, std=0.3), dtype) if eight_bit else normal(3, rows, 192)
    projection = Projection(quantized(normal(size, 192, std=0.01), dtype), parts)
    out, expected = poisoned(rows + 1, size // 16 * 16 + 32), poisoned(rows, size, dtype=torch.float32)
    project_quantized(gpu, inputs, projection, out[:rows, :size])
    project_reference(inputs, projection, expected)
    assert error(out[:rows, :size], expected) < limit(inputs)
    assert out[rows].isnan().all()
    assert out[:, size:].isnan().all()


@pytest.mark.skipif(not HAS_FP8, reason="this GPU has no FP8")
@pytest.mark.parametrize("rows", [70, 300])
def test_relu_squared_is_rounded_in_its_product(gpu, rows):
    """Row 0 meets the bound for one of the key's rows, so no outlier can be larger. Row 1 is tiny, and 2 zero."""
    matrix, x = normal(384, 192) * normal(384, 1).exp(), normal(1, rows, 192)
    key, columns, _ = quantize_fp8_key(matrix)
    worst = matrix[7] / columns**2
    x[0, 0], x[0, 1], x[0, 2] = 500 * worst / worst.abs().max(), 1e-3 * x[0, 1], 0
    key = Projection(key.stored, (ProjectionPart(384, 0, RELU_SQUARED),))
    inputs = quantize_reference(x, FP8)
    exact = (inputs.float()[0].double() @ key.weight.float().double().T).relu().square()
    out, unrounded = empty_like(normal(rows + 1, 384), FP8), poisoned(rows, 384, dtype=torch.float32)
    project_reference(inputs, key, unrounded)
    reference = round_reference(unrounded, hidden_scales_reference(x[0], columns), FP8)
    out.scales[:rows] = reference.scales
    project_quantized(gpu, inputs, key, out.at(slice(rows)))

    assert 300 < out.codes[0, 7].float() < 448
    assert ((reference.float() - exact).abs() <= 1.001 * torch.maximum(exact / 16, reference.scales / 2**10)).all()
    assert error(out.codes[:rows].float(), reference.codes.float()) < 0.01
    assert max(error(out.at(row).float(), exact[row]) for row in (1, *range(3, rows))) < 0.05
    assert not out.codes[[2, rows]].float().any()


@pytest.mark.parametrize(
    ("rows", "eight_bit", "dtype", "pairs"),
    [(*case, dtype, False) for case in ROWS for dtype in DTYPES] + [(*case, torch.int8, True) for case in ROWS[:4]],
)
def test_accumulate_with_outliers(gpu, scratch, rows, eight_bit, dtype, pairs):
    weight, x = quantized(normal(192, 1024, std=0.01), dtype), normal(rows + 1, 192)
    inputs = quantized(with_outliers(rows, 1024) / 8, dtype) if eight_bit else with_outliers(rows, 1024)
    exact, reference = x[:rows].double() + 2 * inputs.float().double() @ weight.float().double().T, x.float()
    weight = input_major(weight) if pairs else weight
    for _ in range(2):  # the second launch depends on the first having reset its counters
        accumulate_quantized(gpu, scratch, inputs, weight, x[:rows])
        accumulate_reference(inputs, weight, reference[:rows])
    assert error(reference[:rows], exact) < 1e-5
    assert error(x, reference) < limit(inputs)
    assert torch.equal(x[rows].float(), reference[rows])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 32, 64, 128, 256, 2048])
@pytest.mark.parametrize("pairs", [False, True])
def test_long_sums_of_widened_weights_repeat(gpu, scratch, rows, pairs):
    """Only long products on a busy GPU show whether the next weights overwrite those still in use."""
    weight, inputs = quantized(normal(4096, 4096, std=0.01), torch.int8), normal(rows, 4096)
    results = torch.zeros(20, rows, 4096, dtype=torch.float16, device=DEVICE)
    for x in results:
        accumulate_quantized(gpu, scratch, inputs, input_major(weight) if pairs else weight, x)
    assert error(results[0], inputs.double() @ weight.float().double().T) < LIMIT
    assert all(identical(x, results[0]) for x in results)


@each_dtype
def test_matvecs(gpu, dtype):
    batch, _ = make_batch([1, 1], [2, 0])
    x, state, shift = normal(2, 192), normal(3, 192), TokenShift(Norm(normal(192), normal(192)), normal(3, 192))
    projection = Projection(quantized(normal(576, 192, std=0.1), dtype), RKV)
    out, expected = poisoned(2, 2, 576, dtype=torch.float32)
    shift_matvec(gpu, x, shift, PendingShift(state, poisoned(2, 192), batch.slots), [projection], out)
    mixed = norm_shift_reference(x, shift, state.float(), batch)
    project_reference(mixed, projection, expected)
    assert error(out, expected) < LIMIT

    inputs, weight, expected = normal(2, 192), projection.weight.at(slice(192)), x.float()
    add_matvec(gpu, inputs, weight, x)
    accumulate_reference(inputs, weight, expected)
    assert error(x, expected) < LIMIT


@each_dtype
@pytest.mark.parametrize("width", [192, 256])
def test_channel_mix_of_a_few_rows(gpu, scratch, dtype, width):
    weight = quantized(normal(width, 1152, std=0.01), dtype)
    weight = input_major(weight) if dtype == torch.int8 else weight
    hidden, x = with_outliers(2, 1152), normal(2, width)
    hidden[1] = normal(1152).abs()
    expected = x.float()
    accumulate_reference(hidden, weight, expected)
    pending = PendingShift(poisoned(3, width), normal(2, width), make_batch([1, 1], [2, 0])[0].slots)
    crowded = replace(gpu, sm_count=1)  # so that 256 takes wide tiles, and from Hopper on prefetches
    if dtype == torch.int8:
        sparse_matvec(crowded, scratch, hidden, weight, x, pending, quantized(normal(64, 64), dtype))
    else:
        add_matvec(crowded, hidden, weight, x, pending)
    assert max(map(error, x, expected)) < LIMIT
    assert torch.equal(pending.state[[2, 0]], pending.normed)
    assert pending.state[1].isnan().all()


@each_dtype
def test_shift_matvec_puts_the_low_rank_parts_after_the_others(gpu, dtype):
    batch, _ = make_batch([1, 1], [2, 0])
    x, state, shift = normal(2, 64), normal(3, 64), TokenShift(Norm(normal(64), normal(64)), normal(4, 64))
    rkv = Projection(
        quantized(normal(192, 64, std=0.1), dtype),
        (ProjectionPart(64, 0), ProjectionPart(64, 1), ProjectionPart(64, 2)),
    )
    low_rank = Projection(normal(96, 64, std=0.1), (ProjectionPart(32, 3, TANH), ProjectionPart(64, 2)))
    out, expected = poisoned(2, 2, 288, dtype=torch.float32)
    pending = PendingShift(state, poisoned(2, 64), batch.slots)
    shift_matvec(gpu, x, shift, pending, [rkv, low_rank], out)
    mixed = norm_shift_reference(x, shift, after := state.float(), batch)
    project_reference(mixed, rkv, expected[:, :192])
    project_reference(mixed, low_rank, expected[:, 192:])
    assert max(error(out[:, part], expected[:, part]) for part in (slice(192), slice(192, 288))) < LIMIT
    assert error(pending.normed, after[[2, 0]]) < LIMIT

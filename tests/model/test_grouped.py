"""The grouped format in PyTorch, against its definition in NumPy, and the quantiser behind int4 and int6."""

import gguf
import numpy as np
import pytest
import torch
from models import CPU, EXACT, make_runner, read
from random_model import random_weights, write_random_model
from rig import DEVICE, error

from rwkv7.model.backends.choice import choose_backend
from rwkv7.model.backends.reference import ReferenceBackend
from rwkv7.model.formats.choice import QUANTIZED_FORMATS
from rwkv7.model.formats.dense import DenseMatrix
from rwkv7.model.formats.grouped import GroupedMatrix
from rwkv7.model.loader import load_network
from rwkv7.model.reader import WeightReader
from rwkv7.weights.checkpoint import Checkpoint, open_checkpoint
from rwkv7.weights.gguf_blocks import BLOCK_TYPES
from rwkv7.weights.grouped_format import EIGHT_BITS, FIVE_BITS, FOUR_BITS, SIX_BITS, GroupLayout
from rwkv7.weights.releases import SIZES
from rwkv7.weights.schema import large_matrices

LAYOUTS = {kind.name: block.layout for kind, block in BLOCK_TYPES.items()} | {
    "6, no blocks": GroupLayout(6, 32, None, True)
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
each_mode = pytest.mark.parametrize("mode", ["int4", "int6"])


def quantize(weight, layout, device=DEVICE):
    return GroupedMatrix.quantize(DenseMatrix(weight.to(device)), layout, device)


def random_grouped(layout, outputs, inputs):
    matrix, random = layout.empty(outputs, inputs), np.random.default_rng(0)
    for array in matrix.arrays():
        array[:] = (
            random.normal(size=array.shape) if array.dtype == np.float16 else random.integers(256, size=array.shape)
        )
    return matrix


@each_layout
def test_values_and_products_are_those_of_the_definition(layout):
    source = random_grouped(layout, 401, 768)  # more than one chunk
    matrix, expected = GroupedMatrix.from_numpy(source, layout, DEVICE), torch.from_numpy(source.dequantize())
    assert torch.equal(matrix.dequantize().cpu(), expected)
    stacked = GroupedMatrix.stack([matrix.rows(slice(7, 9)), matrix.rows(torch.tensor([400, 0, 0], device=DEVICE))])
    assert torch.equal(stacked.dequantize().cpu(), expected[[7, 8, 400, 0, 0]])
    assert torch.equal(matrix.padded(410, 1024).dequantize().cpu(), torch.nn.functional.pad(expected, (0, 256, 0, 9)))
    x = torch.randn(3, 768)
    assert error(matrix.multiply(x.to(DEVICE)), x.double() @ expected.double().T) < 1e-5


# The errors of llama.cpp's Q4_K and Q6_K on a matrix of the demo model, and half of the first for five bits.
@pytest.mark.parametrize(("layout", "limit"), [(FOUR_BITS, 0.0713), (FIVE_BITS, 0.0357), (SIX_BITS, 0.0177)])
def test_the_search_finds_no_more_error_than_llama_cpp_s(layout, limit):
    weight = 0.03 * torch.randn(600, 512)
    matrix = quantize(weight, layout, CPU)
    assert error(torch.from_numpy(matrix.numpy().dequantize()), weight) < limit
    assert matrix.numpy().nbytes == layout.nbytes(600, 512)


@pytest.mark.parametrize("name", ["Q4_1", "Q5_1", "Q8_0"])
def test_plain_layouts_have_no_more_error_than_the_gguf_package_s(name):
    weight, kind = 0.03 * torch.randn(64, 96), gguf.GGMLQuantizationType[name]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert error(quantize(weight, LAYOUTS[name]).dequantize(), weight) < 1.02 * error(theirs, weight)


@each_layout
def test_awkward_rows(layout):
    rows = torch.randn(7, 512)
    rows[0], rows[1], rows[2] = 0, -0.37, 5 + rows[2] / 100
    rows[3] *= 1e-4  # as the embedding of a token that training never saw
    rows[4] *= 1e3
    rows[5, 300] = 1000
    rows[6, :32] = 0
    found = quantize(rows.half(), layout).dequantize().cpu()
    assert not found[0].any()
    assert all(error(ours, row) < 2.0 ** (1 - layout.bits) for ours, row in zip(found[1:], rows[1:], strict=True))
    assert error(found[5, :256], rows[5, :256]) < 2.0 ** (1 - layout.bits)  # an outlier costs only its own block


@each_layout
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_not_hidden(layout, value):
    weight = torch.randn(2, 256)
    weight[1, 5] = value
    assert quantize(weight, layout).dequantize().isfinite().all(1).tolist() == [True, False]


@pytest.mark.gpu
@each_layout
def test_a_gpu_finds_the_same_codes_as_a_cpu(layout):
    weight = (0.03 * torch.randn(1024, 1024) * torch.rand(1024)).half()
    assert torch.equal(quantize(weight, layout).dequantize().cpu(), quantize(weight, layout, CPU).dequantize())


@each_mode
def test_sensitive_matrices_keep_more_bits(mode):
    format = QUANTIZED_FORMATS[mode]
    assert format.layout("blocks.1.att.output.weight", 4096).bits == int(mode[-1])
    assert format.layout("blocks.0.att.output.weight", 4096) == EIGHT_BITS
    assert format.layout("head.weight", 4096).bits == int(mode[-1]) + 2


@pytest.mark.parametrize("size", ["0.4B", "1.5B", "7.2B", "13.3B"])
@pytest.mark.parametrize(("mode", "bits"), [("int4", 4.5), ("int6", 6.5625)])
def test_a_model_is_barely_larger_than_llama_cpp_s_file(size, mode, bits):
    shape = SIZES[size]
    head = shape.vocab * shape.width
    large = sum(outputs * inputs for outputs, inputs in large_matrices(shape).values()) - head
    low_rank = 4 * shape.layers * shape.width * (sum(shape.ranks) + shape.ranks.decay)  # the decay's are in F32
    assert QUANTIZED_FORMATS[mode].weight_bytes(shape) < 1.04 * ((large * bits + head * 6.5625) / 8 + low_rank)


@each_mode
@pytest.mark.parametrize(("width", "hidden"), [(256, 512), (96, 160), (64, 100)])
def test_any_model_runs_as_its_rounded_weights_do(tmp_path, mode, width, hidden):
    checkpoint = open_checkpoint(write_random_model(tmp_path / "m.pth", width=width, head_size=32, hidden=hidden))
    format = QUANTIZED_FORMATS[mode]
    reader = WeightReader(checkpoint, CPU, format, torch.float32)
    rounded = {name: reader.matrix(name).dequantize() for name in large_matrices(checkpoint.shape)}
    dense = Checkpoint(checkpoint.shape, lambda name: rounded.get(name, checkpoint.tensor(name)))
    runners = make_runner(checkpoint, ReferenceBackend(DEVICE, format, torch.float32)), make_runner(dense, EXACT)
    for runner in runners:
        runner.pool.clear([0])
    tokens = list(range(1, 200, 3))  # too many for the sparse product, which rounds to float16
    assert error(*(read(runner, tokens) for runner in runners)) < 1e-4


def test_the_fingerprint_follows_the_weights_and_the_mode_but_not_the_device(tmp_path):
    def fingerprint(mode, seed=0, device=CPU):
        torch.save(random_weights(layers=1, seed=seed), path := tmp_path / f"{seed}.pth")
        checkpoint = open_checkpoint(path)
        return load_network(checkpoint, choose_backend(checkpoint.shape, device, QUANTIZED_FORMATS[mode])).fingerprint

    assert fingerprint("int4") == fingerprint("int4", device=DEVICE)
    assert len({fingerprint("int4"), fingerprint("int6"), fingerprint("int8"), fingerprint("int4", seed=1)}) == 4

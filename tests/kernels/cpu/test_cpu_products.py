import numpy as np
import pytest
from cpu_matrices import GROUPED, random_matrix

from rwkv7.kernels.cpu import matmul
from rwkv7.kernels.cpu.buffers import Arena, activations
from rwkv7.kernels.cpu.embed import embed
from rwkv7.kernels.cpu.panels import pack_panels
from rwkv7.kernels.cpu.program import Program
from rwkv7.kernels.cpu.quantize_inputs import rounding_buffer
from rwkv7.kernels.cpu.sparse import ActiveInputs, add_sparse
from rwkv7.kernels.cpu.sparse_layout import pack_strips

COMMON = ["float16", "int8", "Q4_K", "Q6_K"]  # each further format is two more kernels to compile
formats = pytest.mark.parametrize(
    "name", COMMON + [pytest.param(name, marks=pytest.mark.slow) for name in GROUPED if name not in COMMON]
)
ROWS = 111  # a whole block, then passes of every height
OUTPUTS = 1061


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def size_for(name):
    return {"float16": 301, "Q4_K": 768, "Q5_K": 768, "Q6_K": 768}.get(name, 160)


def padded(values):
    """A copy with NaN in its padding, and in a row beyond the last."""
    buffer = activations(len(values) + 1, values.shape[1])
    buffer[:] = np.nan
    buffer[:-1, : values.shape[1]] = values
    return buffer


def product(kind, x, matrix, start=None, action=matmul.STORE, threads=2):
    (rows, size), outputs = x.shape, matrix.shape[0]
    inputs, out = padded(x), padded(np.zeros((rows, outputs)) if start is None else start)
    if kind == "sparse":
        stages = add_sparse(inputs, pack_strips(matrix, Arena()), out, ActiveInputs.allocate(rows, size))
    elif kind == "precise":
        stages = matmul.add_precisely(inputs, pack_panels(matrix, Arena()), out, rounding_buffer(rows, size))
    else:
        stages = matmul.multiply(inputs, pack_panels(matrix, Arena()), out, rounding_buffer(rows, size), action)
    Program(stages).run(rows, threads)
    assert np.isnan(out[-1]).all()
    return out[:-1, :outputs]


def error(ours, exact):
    """The largest among the rows."""
    return (np.linalg.norm(ours - exact, axis=1) / np.linalg.norm(exact, axis=1)).max()


def relu_squared(x):
    return np.maximum(x, 0) ** 2


@formats
def test_a_product_is_exact_for_inputs_that_eight_bits_hold(name, rng):
    matrix, weights = random_matrix(name, OUTPUTS, size_for(name), rng)
    codes = rng.integers(-127, 128, (ROWS, size_for(name)))
    codes[:, ::16] = 127
    codes[:2] = [[127], [-127]]  # the largest sums
    x = codes * 2.0 ** rng.integers(-8, 0, (ROWS, 24)).repeat(32, axis=1)[:, : codes.shape[1]]
    assert error(product("dense", x, matrix), x @ weights.T) < 3e-6


@formats
def test_other_inputs_are_rounded_to_the_nearest_step(name, rng):
    matrix, weights = random_matrix(name, 200, size_for(name), rng)
    x = rng.standard_normal((5, size_for(name))).astype(np.float32)
    assert error(product("dense", x, matrix), x @ weights.T) < (1e-6 if name == "float16" else 8e-3)


@formats
def test_the_sparse_product_is_exact(name, rng):
    matrix, weights = random_matrix(name, 300, size_for(name), rng)
    x = relu_squared(rng.standard_normal((ROWS, size_for(name))) - 1).astype(np.float32)
    x[0], x[1] = 0, 1 + x[1]
    start = rng.standard_normal((ROWS, 300)).astype(np.float32)
    assert error(product("sparse", x, matrix, start), start + x @ weights.T) < 1e-6


@pytest.mark.parametrize("name", ["float16", "int8", *GROUPED])
def test_an_embedding_has_its_tables_values(name, rng):
    table, weights = random_matrix(name, 11, 512, rng)
    tokens, x = np.int32([10, 0, 3, 3, 7]), activations(5, 512)
    Program([[embed(table, tokens, x)]]).run(5, 2)
    assert np.array_equal(x, weights[tokens])


@formats
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(name, kind, rng):
    matrix, _ = random_matrix(name, 150, size_for(name), rng)
    x = relu_squared(rng.standard_normal((ROWS, size_for(name))) - 1)
    together = product(kind, x, matrix, threads=3)
    for rows in (slice(1), slice(5, 8), slice(10, 16), slice(90, None)):
        assert np.array_equal(product(kind, x[rows], matrix, threads=1), together[rows])


@pytest.mark.parametrize("name", ["float16", "int8"])
@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_is_not_finite_spoils_only_its_own_row(name, kind, poison, rng):
    matrix, _ = random_matrix(name, 40, 64, rng)
    x = rng.standard_normal((4, 64))
    clean = product(kind, x, matrix)
    x[2, 37] = poison
    spoilt = product(kind, x, matrix)
    assert not np.isfinite(spoilt[2]).any()
    assert np.array_equal(spoilt[[0, 1, 3]], clean[[0, 1, 3]])


@pytest.mark.parametrize(
    ("action", "function"),
    [
        (matmul.ADD, lambda x: x + 3),
        (matmul.TANH, np.tanh),
        (matmul.SIGMOID, lambda x: (1 + np.tanh(x / 2)) / 2),
        (matmul.RELU_SQUARED, relu_squared),
    ],
)
def test_actions(action, function):
    x = np.float32([*np.linspace(-20, 20, 99), -1e4, -100, 100, 1e4, np.nan])[:, None]
    ours = product("dense", x, np.ones((1, 1), np.float16), np.full_like(x, 3), action)
    np.testing.assert_allclose(ours, function(x.astype(np.float64)), rtol=3e-7, atol=2e-7)


def test_every_float16_is_widened_exactly():
    weights = np.arange(2**16, dtype=np.uint16).view(np.float16)[:, None]
    np.testing.assert_array_equal(product("dense", np.ones((1, 1)), weights), weights.T)


def test_a_second_pass_keeps_the_neighbours_of_an_enormous_input(rng):
    matrix, _ = random_matrix("int8", 200, 64, rng)
    matrix.packed[:, 0, 5] = 128  # the weights of zero leave only the other inputs in the product
    x = rng.standard_normal((3, 64)).astype(np.float32)
    x[:, 5] = 1000
    exact = x @ matrix.dequantize().T.astype(np.float64)
    assert error(product("dense", x, matrix), exact) > 0.5
    assert error(product("precise", x, matrix), exact) < 0.01


def test_an_array_without_room_is_refused(rng):
    matrix = pack_panels(random_matrix("float16", 33, 8, rng)[0], Arena())
    with pytest.raises(ValueError, match="columns"):
        matmul.multiply(activations(1, 8), matrix, np.zeros((1, 33), np.float32), rounding_buffer(1, 8))

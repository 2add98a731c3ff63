"""Whole quantised models against a float64 recurrence."""

from dataclasses import replace

import pytest
import recurrence
import torch
from models import CPU, CPU_HALF, EXACT, FORMATS, TRITON, make_runner, quantized, read
from random_model import random_weights, write_random_model
from recurrence import rounded
from rig import DEVICE, GPUS, HAS_FP8, error, needs_triton

from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.backends.reference import ReferenceBackend
from rwkv7.model.formats.choice import choose_format
from rwkv7.model.loader import load_network
from rwkv7.weights.checkpoint import Checkpoint, open_checkpoint
from rwkv7.weights.errors import LoadError
from rwkv7.weights.synthetic import synthetic_checkpoint

LARGE = ("receptance.weight", "key.weight", "value.weight", "output.weight", "head.weight")
HALF_LIMIT = 0.005  # as for float16: where only the weights are quantised, the rest adds no more error
QUANTIZED_INPUT_LIMITS = {"int8": HALF_LIMIT, "w8a8": 0.03, "fp8": 0.12}  # a few times the rounding of one activation
MODES = ["int8", "w8a8", *["fp8"] * HAS_FP8]

# The compiled CPU kernels round activations in every mode and batch: `test_cpu_backend.py` has their tests.
REFERENCE = ReferenceBackend(CPU, FORMATS[None], torch.float32)
ON_A_CPU = [(REFERENCE, "int8"), (REFERENCE, "w8a8")]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(write_random_model(tmp_path_factory.mktemp("model") / "model.pth", hidden=200, vocab=250))


def rounded_logits(checkpoint, mode, tokens):
    """With the large matrices and the embedding rounded here, apart from the product's code."""

    def tensor(name):
        weight = checkpoint.tensor(name).to(DEVICE)
        if not name.endswith(LARGE):
            return weight
        weight = weight.half().float()
        if mode == "fp8" and name.endswith("ffn.value.weight"):
            key = checkpoint.tensor(name.replace("value", "key")).to(DEVICE).half().float()
            lengths = key.norm(dim=1, keepdim=True)
            shortened = key * (lengths.mean() / lengths).clamp(max=1)
            squares = (key / shortened.norm(dim=0)).norm(dim=1).square()
            return rounded(weight * squares, mode) / squares
        return rounded(weight, mode)

    def embedded(x):
        return rounded(x.half().float().view(len(x), -1, checkpoint.shape.head_size), "int8").flatten(1).double()

    return recurrence.logits(tensor, checkpoint.shape, tokens, embedded).cpu()


def check(runner, expected, tokens, mode, neighbours, prompt):
    runner.pool.clear(range(runner.pool.slots))
    errors = [error(read(runner, tokens[:30]), expected[29])]
    for position, count in enumerate(neighbours, 30):
        others = [Feed(slot, position, [slot]) for slot in range(1, 1 + count)]
        runner.forward([Feed(0, position, tokens[position : position + 1]), *others])
        errors.append(error(runner.logits[0], expected[position]))
    assert max(errors) < HALF_LIMIT
    runner.pool.clear([0])
    eight_bit = error(read(runner, tokens[:prompt]), expected[prompt - 1])
    assert eight_bit < QUANTIZED_INPUT_LIMITS[mode]
    return [*errors, eight_bit]


@pytest.mark.parametrize(
    ("backend", "mode"),
    [*ON_A_CPU, *(pytest.param(TRITON, mode, marks=[needs_triton, pytest.mark.slow]) for mode in MODES)],
)
def test_prompts_and_steps(checkpoint, backend, mode, record_property):
    runner = make_runner(checkpoint, quantized(backend, mode), rows=80)
    tokens = torch.randint(250, (70,)).tolist()
    errors = check(runner, rounded_logits(checkpoint, mode, tokens), tokens, mode, [0, 1, 3], 70)
    record_property("errors", errors)
    assert mode == "int8" or errors[-1] > 2 * max(errors[:-1]), "the long prompt's activations were not quantised"


@pytest.mark.parametrize(
    ("backend", "mode"), [*ON_A_CPU, *(pytest.param(TRITON, mode, marks=pytest.mark.gpu) for mode in MODES)]
)
@pytest.mark.parametrize("lengths", [(1, 1), (35, 35)])
def test_a_state_that_is_not_finite_spoils_only_its_own_logits(checkpoint, backend, mode, lengths):
    runner = make_runner(checkpoint, quantized(backend, mode), rows=80)
    runner.pool.clear([0, 1])
    runner.pool.tensors["wkv"][0, 0, 1, 2, 3] = torch.nan
    runner.forward([Feed(slot, 0, list(range(1, 1 + length))) for slot, length in enumerate(lengths)])
    assert not runner.logits[0].isfinite().any()
    assert runner.logits[1].isfinite().all()


@pytest.mark.parametrize(
    ("backend", "mode"), [*ON_A_CPU, *(pytest.param(TRITON, mode, marks=pytest.mark.gpu) for mode in MODES)]
)
def test_outliers_after_relu_squared_do_not_drown_the_other_activations(tmp_path, backend, mode):
    weights = random_weights()
    for layer in range(2):
        weights[f"blocks.{layer}.ffn.key.weight"][:8] *= 32  # a thousand times larger when squared
        weights[f"blocks.{layer}.ffn.value.weight"][:, :8] = 0  # so that only their effect on the others shows
    torch.save(weights, tmp_path / "model.pth")
    checkpoint, tokens = open_checkpoint(tmp_path / "model.pth"), torch.randint(256, (70,)).tolist()
    runner = make_runner(checkpoint, quantized(backend, mode), rows=80)
    runner.pool.clear([0])
    assert error(read(runner, tokens), rounded_logits(checkpoint, mode, tokens)[-1]) < QUANTIZED_INPUT_LIMITS[mode]


def enlarge_a_channel(weights, block, name):
    """Make one input of those matrices a thousand times the rest, and its weights that much smaller."""

    def scale(part, index, factor):
        weights[f"{block}.{part}"][index] *= factor

    if name == "att.output":
        scale("att.g2", (..., 5), 1000)
    elif name == "ffn.value":
        scale("ffn.key.weight", 5, 1000**0.5)
    else:
        for part in ("weight", "bias"):
            scale(f"{'ln2' if name == 'ffn.key' else 'ln1'}.{part}", 5, 1000)
    for matrix in ("att.receptance", "att.key", "att.value") if name == "att" else (name,):
        scale(f"{matrix}.weight", (..., 5), 1 / 1000)
    for gate in "wavg" * (name == "att"):
        if f"{block}.att.{gate}1" in weights:
            scale(f"att.{gate}1", 5, 1 / 1000)


def w8a8_error(path, weights, backend, length):
    """Of one layer's output for every token of a prompt, as the head sees it, against float32."""
    torch.save(weights, path)
    tokens, outputs = torch.randint(256, (length,), generator=torch.Generator().manual_seed(0)).tolist(), []
    for each in (quantized(backend, "w8a8"), EXACT):
        runner = make_runner(open_checkpoint(path), each, rows=length, capture=False)
        runner.pool.clear([0])
        read(runner, tokens)
        outputs.append(runner.logits_at(slice(length)))
    return error(*outputs)


@pytest.mark.parametrize(
    ("backend", "length"),
    [(REFERENCE, 70), *(pytest.param(TRITON, length, marks=pytest.mark.gpu) for length in (1, 80, 1024))],
)
@pytest.mark.parametrize("name", ["att", "att.output", "ffn.key", "ffn.value"])
def test_one_enormous_input_at_most_doubles_w8a8_s_error(tmp_path, backend, length, name):
    weights = {key: tensor.float() for key, tensor in random_weights(layers=1).items()}
    usual = w8a8_error(tmp_path / "usual.pth", weights, backend, length)
    enlarge_a_channel(weights, "blocks.0", name)
    assert (
        w8a8_error(tmp_path / "uneven.pth", weights, backend, length) < 2 * usual < 2 * QUANTIZED_INPUT_LIMITS["w8a8"]
    )


def test_w8a8_keeps_a_channel_that_only_the_low_rank_matrices_read(tmp_path):
    weights = {key: tensor.float() for key, tensor in random_weights(layers=1).items() if ".att.v1" not in key}
    del weights["blocks.0.att.v0"], weights["blocks.0.att.v2"]
    for name in ("receptance", "key", "value"):
        weights[f"blocks.0.att.{name}.weight"][:, 5] = 0
    for part in ("weight", "bias"):
        weights[f"blocks.0.ln1.{part}"][5] /= 20
    weights["blocks.0.att.a1"][5] = 20
    assert w8a8_error(tmp_path / "model.pth", weights, REFERENCE, 70) < QUANTIZED_INPUT_LIMITS["w8a8"]


def test_a_state_is_not_shared_with_a_model_whose_channels_are_scaled(tmp_path):
    """Its token-shift state is scaled too, so one that was stored without the scaling has to miss."""
    weights = {key: tensor.float() for key, tensor in random_weights(layers=1).items()}
    enlarge_a_channel(weights, "blocks.0", "ffn.key")
    torch.save(weights, tmp_path / "model.pth")
    unscaled = replace(FORMATS["int8"], name="w8a8")
    backends = [replace(REFERENCE, format=format) for format in (FORMATS["w8a8"], unscaled)]
    assert len({load_network(open_checkpoint(tmp_path / "model.pth"), each).fingerprint for each in backends}) == 2


def large_inputs_that_the_key_hardly_reads(weight, bias, key, value):
    weight[:2] *= 256
    bias[:2] *= 256
    key[:, :2] /= 256


def large_inputs_and_a_small_key(weight, bias, key, value):
    weight *= 128
    bias *= 128
    key /= 128


def a_few_huge_activations(weight, bias, key, value):
    bias[0], key[:, 0], value[:, :8] = 64, 0, 0
    key[:8, 0] = 1


def a_short_row_along_a_large_input(weight, bias, key, value):
    bias[0], key[:, 0], key[0] = 300, key[:, 0] / 256, 0
    key[0, 0] = 0.01


def a_long_row_that_never_fires(weight, bias, key, value):
    bias[0], key[0] = 8, 0
    key[0, 0] = -100


def inputs_that_only_one_row_reads(weight, bias, key, value):
    key[1:, : len(weight) // 2] = 0


def columns_that_have_almost_decayed_to_zero(weight, bias, key, value):
    decayed = key[:, : len(weight) // 2]
    decayed[0], decayed[1:] = 2**-24, 0  # the smallest float16


@pytest.mark.parametrize(
    "backend", [CPU_HALF, *[pytest.param(TRITON, marks=[needs_triton, pytest.mark.slow])] * HAS_FP8]
)
@pytest.mark.parametrize(
    "change",
    [
        large_inputs_that_the_key_hardly_reads,
        large_inputs_and_a_small_key,
        a_few_huge_activations,
        a_short_row_along_a_large_input,
        a_long_row_that_never_fires,
        inputs_that_only_one_row_reads,
        columns_that_have_almost_decayed_to_zero,
    ],
)
def test_fp8_stays_close_to_an_unrounded_model_with_an_uneven_channel_mix(tmp_path, backend, change):
    # A single weight in a column does harm only in a wide model.
    wide = change in (inputs_that_only_one_row_reads, columns_that_have_almost_decayed_to_zero)
    weights = random_weights(width=512) if wide else random_weights()
    for layer in range(2):
        names = "ln2.weight", "ln2.bias", "ffn.key.weight", "ffn.value.weight"
        change(*(weights[f"blocks.{layer}.{name}"] for name in names))
    torch.save(weights, tmp_path / "model.pth")
    checkpoint, tokens = open_checkpoint(tmp_path / "model.pth"), torch.randint(256, (70,)).tolist()
    runner = make_runner(checkpoint, quantized(backend, "fp8"), rows=80)
    expected = recurrence.logits(checkpoint.tensor, checkpoint.shape, tokens)
    for length in (1, 5, 70):
        runner.pool.clear([0])
        assert error(read(runner, tokens[:length]), expected[length - 1]) < QUANTIZED_INPUT_LIMITS["fp8"]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("size", "gpu"), [("0.1B", GPUS[-1]), ("2.9B", GPUS[0]), ("7.2B", GPUS[0])])
def test_published_shapes(size, gpu, mode, record_property):
    whole = synthetic_checkpoint(size, str(DEVICE))
    checkpoint = Checkpoint(replace(whole.shape, layers=2), whole.tensor)
    runner = make_runner(checkpoint, replace(TRITON, gpu=gpu, format=FORMATS[mode]), 48, 48, rows=1024)
    tokens = torch.randint(65536, (1000,)).tolist()
    expected = rounded_logits(checkpoint, mode, tokens)
    record_property("errors", check(runner, expected, tokens, mode, [0, 1, 3, 20, 47], 1000))


def test_the_plan_knows_the_size_of_an_eight_bit_embedding(checkpoint):
    backend = quantized(CPU_HALF, "int8")
    codes, scales = make_runner(checkpoint, backend).network.embedding.stored
    assert backend.format.embedding_bytes(checkpoint.shape) == codes.nbytes + scales.nbytes


def test_each_mode_has_a_fingerprint_of_its_own(checkpoint):
    backends = [quantized(CPU_HALF, mode) for mode in (None, "int8", "w8a8")]
    assert len({make_runner(checkpoint, backend).network.fingerprint for backend in backends}) == 3


def test_refusals_name_the_alternative(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "RTX 3060")
    with pytest.raises(LoadError, match="RTX 3060 lacks: use w8a8"):
        choose_format(None, "fp8", torch.device("cuda"))
    with pytest.raises(LoadError, match="On a CPU, use int8"):
        choose_format(None, "fp8", torch.device("cpu"))
    with pytest.raises(LoadError, match="'int3': use int8, w8a8, fp8, int6 or int4"):
        choose_format(None, "int3", torch.device("cpu"))

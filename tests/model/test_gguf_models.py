"""Whole GGUF models, against llama.cpp's answers and against their own dequantised weights."""

import json

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import write_gguf
from models import EXACT, make_runner, read_in_pieces
from random_model import random_weights
from rig import DEVICE, error

from rwkv7.model.backends.choice import choose_backend
from rwkv7.model.formats.choice import choose_format, format_for, warn_of_losses
from rwkv7.model.loader import load_network
from rwkv7.weights.checkpoint import Checkpoint, open_checkpoint
from rwkv7.weights.releases import SIZES
from rwkv7.weights.source import open_model

TOKENS, ENDS = list(range(3, 250, 11)), [1, 20, 21, 23]


def backend_for(checkpoint, dtype=None, quantize=None):
    """The one that a user gets."""
    format = format_for(checkpoint, choose_format(dtype, quantize, DEVICE))
    return choose_backend(checkpoint.shape, DEVICE, format)


def logits(checkpoint, backend):
    runner = make_runner(checkpoint, backend)
    runner.pool.clear([0])
    return read_in_pieces(runner, TOKENS, ENDS)


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize(
    ("kind", "largest", "mean"), [("F16", 0.02, 0.003), ("Q8_0", 0.3, 0.04), ("Q4_K_M", 0.35, 0.06)]
)
def test_scores_are_those_of_llama_cpp(reference, kind, largest, mean, dtype):
    expected = json.loads((reference / "gguf/expected.json").read_text())
    source = open_model(str(reference / f"gguf/tiny-{kind}.gguf"), None, "cpu")
    assert source.tokenizer.encode(expected["text"]) == expected["text_tokens"][kind]
    runner, differences = make_runner(source.checkpoint, backend_for(source.checkpoint, dtype)), []
    for case in expected["cases"]:
        if case["file"] == f"tiny-{kind}.gguf":
            tokens = case["tokens"] + case["greedy"]
            runner.pool.clear([0])
            scores = read_in_pieces(runner, tokens, range(len(case["tokens"]), len(tokens))).log_softmax(1)
            differences.append(scores.gather(1, torch.tensor(case["top_ids"])) - torch.tensor(case["top_logprobs"]))
    differences = torch.cat(differences).abs()
    assert differences.shape == (96, 10)
    assert differences.max() < largest and differences.mean() < mean


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), (None, 0.04)])  # a CPU rounds the activations too
@pytest.mark.parametrize("embedding", [Type.Q5_0, Type.F16], ids=lambda kind: kind.name)
def test_a_file_that_mixes_types_runs_as_its_values_do(tmp_path, embedding, dtype, limit):
    kinds = {
        "emb.weight": embedding,
        "blocks.0.att.key.weight": Type.F16,
        "blocks.1.att.key.weight": Type.Q8_0,
        "blocks.1.att.g1": Type.Q8_0,
        "blocks.1.ffn.value.weight": Type.TQ2_0 if dtype is None else Type.F32,
    }
    held = write_gguf(tmp_path / "m.gguf", random_weights(hidden=256), Type.Q4_1, kinds=kinds)
    torch.save(held, tmp_path / "m.pth")
    checkpoint = open_checkpoint(tmp_path / "m.gguf")
    expected = logits(open_checkpoint(tmp_path / "m.pth"), EXACT)
    assert error(logits(checkpoint, backend_for(checkpoint, dtype)), expected) < limit


def test_fingerprints(tmp_path):
    def fingerprint(name, **options):
        checkpoint = open_checkpoint(tmp_path / name)
        return load_network(checkpoint, backend_for(checkpoint, **options)).fingerprint

    weights = random_weights(layers=1)
    torch.save(weights, tmp_path / "m.pth")
    for kind in (Type.F16, Type.Q8_0, Type.Q4_0):
        write_gguf(tmp_path / kind.name, weights, kind)
    write_gguf(tmp_path / "changed", weights | {"head.weight": weights["head.weight"].flip(1)}, Type.Q4_0)
    assert fingerprint("F16") == fingerprint("m.pth")
    assert fingerprint("Q4_0") == fingerprint("Q4_0", quantize="int6")
    different = [*map(fingerprint, ["F16", "Q8_0", "Q4_0", "changed"]), fingerprint("Q8_0", quantize="int4")]
    assert len(set(different)) == 5


@pytest.mark.parametrize(
    ("kind", "quantize", "name", "notices"),
    [
        (Type.F16, "int6", "int6", []),
        (Type.Q8_0, None, "8-bit GGUF", []),
        (Type.Q8_0, "int6", "int6", ["a second time"]),
        (Type.Q8_0, "int8", "int8", ["a second time"]),
        (Type.Q5_0, None, "5-bit GGUF", []),
        (Type.Q4_1, "int6", "4-bit GGUF", ["kept as they are", "Four-bit weights"]),
        (Type.Q4_1, "int8", "int8", ["a second time", "Four-bit weights"]),
    ],
)
def test_the_quantize_option_on_a_file(tmp_path, caplog, kind, quantize, name, notices):
    write_gguf(tmp_path / "m.gguf", random_weights(layers=1), kind)
    checkpoint = open_checkpoint(tmp_path / "m.gguf")
    backend = backend_for(checkpoint, quantize=quantize)
    caplog.clear()
    warn_of_losses(checkpoint, backend.format, quantize)
    assert backend.format.name == name
    assert all(notice in message for notice, message in zip(notices, caplog.messages, strict=True))
    assert error(logits(checkpoint, backend), logits(checkpoint, EXACT)) < 0.15


@pytest.mark.parametrize(("size", "warns"), [("2.9B", True), ("7.2B", False)])
def test_only_small_models_are_warned_of_four_bits(caplog, size, warns):
    warn_of_losses(Checkpoint(SIZES[size], {}.get), choose_format(None, "int4", DEVICE), "int4")
    assert ("Four-bit weights" in caplog.text) == warns

"""Recognising RWKV-X checkpoints."""

import pytest
import torch
from model_files import refused
from random_model import random_rwkv_x_weights
from safetensors.torch import save_file

from rwkv7.weights.checkpoint import open_checkpoint
from rwkv7.weights.schema import tensor_shapes
from rwkv7.weights.synthetic import synthetic_checkpoint

WEIGHTS = random_rwkv_x_weights(layers=4, attention_layers=2, width=64)


@pytest.mark.parametrize("prefix", ["", "_forward_module.", "model.", "module._orig_mod."])
@pytest.mark.parametrize(("name", "save"), [("x.pth", torch.save), ("x.safetensors", save_file)])
def test_as_published_converted_or_left_by_a_trainer(tmp_path, prefix, name, save):
    save({prefix + key: tensor for key, tensor in WEIGHTS.items()}, tmp_path / name)
    checkpoint = open_checkpoint(tmp_path)
    assert (checkpoint.shape.layers, checkpoint.shape.attention_layers) == (4, 2)
    assert torch.equal(checkpoint.tensor("moba.1.att.key.weight"), WEIGHTS["moba.1.att.key.weight"])
    assert torch.equal(checkpoint.tensor("blocks.3.att.w1"), WEIGHTS["rwkv.blocks.3.att.w1"])


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({name: each for name, each in WEIGHTS.items() if name != "moba.1.ffn.x_k"}, "lacks 'moba.1.ffn.x_k'"),
        ({name: each for name, each in WEIGHTS.items() if "moba.0." not in name}, "lacks 'moba.0"),
        ({name: each for name, each in WEIGHTS.items() if "blocks.3." not in name}, "spaces them evenly"),
        (WEIGHTS | {"moba.0.att.gate.weight": torch.zeros(64, 64)}, "moba.0.att.gate.weight"),
        (WEIGHTS | {"moba.0.att.key.weight": torch.zeros(32, 64)}, "does not fit"),
    ],
)
def test_a_file_that_differs_is_refused(tmp_path, weights, cause):
    torch.save(weights, tmp_path / "x.pth")
    with refused(cause):
        open_checkpoint(tmp_path / "x.pth")


def test_synthetic_sizes():
    small, large = synthetic_checkpoint("x-0.2b"), synthetic_checkpoint("X-3.6B")
    assert [round(each.shape.parameters / 1e9, 1) for each in (small, large)] == [0.2, 3.6]
    for name, dims in tensor_shapes(small.shape).items():
        if name.startswith("moba.3."):
            assert small.tensor(name).shape == dims

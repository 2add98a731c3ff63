import pytest
import torch
import torch.nn.functional as F
from model_files import refused

from rwkv7.weights.schema import tensor_shapes
from rwkv7.weights.synthetic import synthetic_checkpoint


@pytest.mark.parametrize(
    ("size", "billions"), [("0.1b", 0.19), ("0.4B", 0.45), ("1.5b", 1.5), ("2.9B", 2.9), ("7.2b", 7.2), ("13.3B", 13.3)]
)
def test_sizes_live_up_to_their_names(size, billions):
    assert synthetic_checkpoint(size).shape.parameters / 1e9 == pytest.approx(billions, rel=0.02)


def test_unknown_size():
    with refused("0.1B, 0.4B"):
        synthetic_checkpoint("3B")


def test_tensors_have_the_shapes_of_a_real_checkpoint():
    checkpoint = synthetic_checkpoint("0.1B")
    for name, dims in tensor_shapes(checkpoint.shape).items():
        if not name.startswith("blocks.") or name.startswith(("blocks.0.", "blocks.11.")):
            tensor = checkpoint.tensor(name)
            assert (tensor.shape, tensor.dtype) == (dims, torch.bfloat16), name


def test_values_do_not_depend_on_the_order_of_reading():
    names = ["blocks.2.att.key.weight", "ln_out.weight", "blocks.1.att.key.weight"]
    one, other = synthetic_checkpoint("0.1B"), synthetic_checkpoint("0.1B")
    forwards = [one.tensor(name) for name in names]
    backwards = [other.tensor(name) for name in reversed(names)]
    assert all(map(torch.equal, forwards, reversed(backwards)))
    assert not torch.equal(forwards[0], forwards[2])


def test_channel_mix_is_as_sparse_as_a_trained_one():
    checkpoint = synthetic_checkpoint("0.1B")
    weight, bias, mix, key = (
        checkpoint.tensor(f"blocks.3.{name}").float()
        for name in ("ln2.weight", "ln2.bias", "ffn.x_k", "ffn.key.weight")
    )
    x = F.layer_norm(torch.randn(65, 768, generator=torch.Generator().manual_seed(0)), (768,), weight, bias)
    active = torch.lerp(x[1:], x[:-1], mix) @ key.T > 0
    assert 1 - active.float().mean() == pytest.approx(0.88, abs=0.015)
    assert active.any(0).float().mean() > 0.95  # the zeros differ from token to token

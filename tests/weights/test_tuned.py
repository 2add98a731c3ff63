"""Tuned states: merged into a checkpoint, and checked against the model that they were tuned for."""

import hashlib
import sys

import pytest
import safetensors.torch
import torch
from model_files import as_fla, as_rwkv_rs, as_st, as_state, refused, write_safetensors
from random_model import random_weights

from rwkv7.weights.base_model import BaseModelRecord
from rwkv7.weights.checkpoint import open_checkpoint
from rwkv7.weights.tuned import load_tuned_states, write_tuned_state

WKV = torch.randn(2, 2, 64, 64, generator=torch.Generator().manual_seed(0)).half().float()
# In fp32, so that every narrower format rounds them.
WEIGHTS = {name: tensor.float() * 1.003 for name, tensor in random_weights().items()}
OTHER = random_weights(seed=1)


def opened(folder, tensors, name="m.pth"):
    if name.endswith(".pth"):
        torch.save(tensors, folder / name)
    else:
        write_safetensors(folder / name, tensors)
    return open_checkpoint(folder / name)


def in_four_bits(weights):
    def rounded(matrix):
        step = matrix.abs().amax(1, keepdim=True) / 7
        return (matrix / step).round() * step

    return {name: rounded(t) if t.ndim == 2 and name.endswith(".weight") else t for name, t in weights.items()}


@pytest.fixture(params=["state.pth", "state.st"])
def state(tmp_path, request):
    base = BaseModelRecord.of("the-base", opened(tmp_path, WEIGHTS, "base.pth"))
    write_tuned_state(tmp_path / request.param, WKV, base)
    return tmp_path / request.param


@pytest.mark.parametrize(
    "convert",
    [dict, as_st, as_fla, as_rwkv_rs, in_four_bits, lambda weights: {k: t.bfloat16() for k, t in weights.items()}],
)
def test_the_same_model_in_another_form_is_no_mismatch(tmp_path, state, convert):
    states = load_tuned_states([("a", state)], opened(tmp_path, convert(WEIGHTS), "m.safetensors"))
    assert torch.equal(states["a"].wkv, WKV)


@pytest.mark.parametrize(
    "weights",
    [OTHER, {k: t * 1.02 for k, t in WEIGHTS.items()}, WEIGHTS | {k: t for k, t in OTHER.items() if t.ndim == 2}],
    ids=["unrelated", "trained further", "other matrices"],
)
def test_other_weights_are_refused_unless_allowed(tmp_path, state, weights, caplog):
    checkpoint = opened(tmp_path, weights)
    with refused("'the-base'.*--allow-state-mismatch"):
        load_tuned_states([("a", state)], checkpoint)
    assert torch.equal(load_tuned_states([("a", state)], checkpoint, allow_mismatch=True)["a"].wkv, WKV)
    assert "other weights" in caplog.text


def test_other_tools_find_only_the_layers(state):
    if state.suffix == ".pth":
        torch.testing.assert_close(torch.load(state, weights_only=True), as_state(WKV), rtol=0, atol=0)
    else:
        torch.testing.assert_close(safetensors.torch.load_file(state), as_state(WKV.mT), rtol=0, atol=0)


@pytest.mark.skipif(sys.platform == "win32", reason="has no file modes")
def test_a_state_is_private_to_its_user(state):
    assert state.stat().st_mode & 0o077 == 0


def test_a_state_without_a_record_fits_any_model_and_has_the_same_digest(tmp_path, state):
    torch.save(as_state(WKV), tmp_path / "plain.pth")
    plain = load_tuned_states([("a", tmp_path / "plain.pth")], opened(tmp_path, OTHER))["a"]
    recorded = load_tuned_states([("a", state)], open_checkpoint(tmp_path / "base.pth"))["a"]
    assert plain.digest == recorded.digest == hashlib.sha256(WKV.numpy().tobytes()).hexdigest()


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("m.pth", WEIGHTS | as_state(WKV)),
        ("m.pth", {"state_dict": {f"model.{k}": t for k, t in (WEIGHTS | as_state(WKV)).items()}}),
        ("m.safetensors", WEIGHTS | as_state(WKV)),
        ("m.st", as_st(WEIGHTS | as_state(WKV.mT))),
    ],
)
def test_a_merged_state_is_the_default(tmp_path, name, tensors):
    assert torch.equal(load_tuned_states([], opened(tmp_path, tensors, name))[""].wkv, WKV)


def test_the_orientation_of_a_merged_state_is_not_guessed(tmp_path):
    with refused("transposed"):
        opened(tmp_path, {name: t.half() for name, t in (WEIGHTS | as_state(WKV)).items()}, "m.st")

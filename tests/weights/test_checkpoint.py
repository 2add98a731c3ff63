"""Every layout gives the same tensors under the original names."""

import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from model_files import as_fla, as_native, as_rwkv_rs, as_st, write_json, write_safetensors, write_shards
from random_model import random_weights, write_random_model

from rwkv7.weights.checkpoint import open_checkpoint
from rwkv7.weights.shape import ModelShape, Ranks

SIZES = {"layers": 3, "width": 128, "hidden": 200, "vocab": 300, "ranks": (8, 24, 16, 40)}
UNUSED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")


def assert_holds(checkpoint, weights, atol=0.0):
    for name, expected in weights.items():
        if name not in UNUSED:
            expected = expected.flatten() if expected.ndim == 3 or name.endswith("r_k") else expected
            torch.testing.assert_close(checkpoint.tensor(name).float(), expected.float(), rtol=0, atol=atol, msg=name)


def pickled(path, tensors):
    torch.save(tensors, path)
    return path


def with_stacked_mixes(fla):
    for layer in range(SIZES["layers"]):
        prefix = f"model.layers.{layer}.attn.x_"
        fla[prefix + "x"] = torch.stack([fla.pop(prefix + c).flatten() for c in "rwkvag"])
    return fla


def as_views(weights):
    storage = torch.cat([tensor.flatten() for tensor in weights.values()])
    parts = storage.split([tensor.numel() for tensor in weights.values()])
    return {name: part.view(tensor.shape) for (name, tensor), part in zip(weights.items(), parts, strict=True)}


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def with_compiled_layers(weights):
    return {name.replace(".att.", "._orig_mod.att."): tensor for name, tensor in weights.items()}


def from_a_trainer(key, weights):
    optimizer = {"state": {0: {"exp_avg": torch.zeros(3)}}, "param_groups": [{"lr": 0.1}]}
    return {"epoch": 3, "loss": torch.tensor(2.5), "args": Namespace(lr=0.1), "optimizer": optimizer, key: weights}


LAYOUTS = {
    "pth from DeepSpeed": lambda d, w: pickled(d / "m.pth", prefixed("_forward_module.model.", w)),
    "pth of compiled layers": lambda d, w: pickled(d / "m.pth", prefixed("module.", with_compiled_layers(w))),
    "pth with a step count": lambda d, w: pickled(d / "m.pth", w | {"step": 5}),
    "ckpt from Lightning": lambda d, w: pickled(d / "m.ckpt", from_a_trainer("state_dict", prefixed("net.", w))).parent,
    "pt under any key": lambda d, w: pickled(d / "m.pt", from_a_trainer("weights", w)),
    "pt beside an average": lambda d, w: pickled(d / "m.pt", {"ema": random_weights(), "model": w}),
    "st prefixed": lambda d, w: write_safetensors(d / "m.st", prefixed("_forward_module.", as_st(w))),
    "fla prefixed": lambda d, w: pickled(d / "m.pt", prefixed("model.", as_fla(w))),
    "native prefixed": lambda d, w: pickled(d / "m.pt", prefixed("module.", as_native(w))),
    "rwkv-rs": lambda d, w: write_shards(d, as_rwkv_rs(w)).parent,
    "pth": lambda d, w: pickled(d / "m.pth", w),
    "pth in a folder": lambda d, w: pickled(d / "m.pth", w).parent,
    "pth without v in layer 0": lambda d, w: pickled(d / "m.pth", {k: t for k, t in w.items() if k not in UNUSED}),
    "pth of views": lambda d, w: pickled(d / "m.pth", as_views(w)),
    "pth of fp32 parameters": lambda d, w: pickled(d / "m.pth", {k: t.float().requires_grad_() for k, t in w.items()}),
    "safetensors": lambda d, w: write_safetensors(d / "m.safetensors", w),
    "safetensors misnamed": lambda d, w: write_safetensors(d / "m.pth", w),
    "st transposed": lambda d, w: write_safetensors(d / "m.st", as_st(w)),
    "st not transposed": lambda d, w: write_safetensors(d / "m.st", w),
    "fla": lambda d, w: write_safetensors(d / "model.safetensors", as_fla(w)).parent,
    "fla with x_x": lambda d, w: write_safetensors(d / "model.safetensors", with_stacked_mixes(as_fla(w))).parent,
    "fla pickled": lambda d, w: pickled(d / "pytorch_model.bin", as_fla(w)).parent,
    "fla in shards": lambda d, w: write_shards(d, as_fla(w)).parent,
    "native": lambda d, w: write_safetensors(d / "model.safetensors", as_native(w)).parent,
    "native under model.": lambda d, w: write_safetensors(d / "model.safetensors", as_native(w, "model.")),
    "native by its index": lambda d, w: write_shards(d, as_native(w)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tmp_path, layout):
    weights = random_weights(**SIZES)
    checkpoint = open_checkpoint(LAYOUTS[layout](tmp_path, weights))
    assert checkpoint.shape == ModelShape(3, 128, 64, 200, 300, Ranks(8, 24, 16, 40))
    assert_holds(checkpoint, weights)
    assert not checkpoint.tensor("emb.weight").requires_grad


@pytest.mark.parametrize(
    ("name", "dtype", "atol"),
    [("tiny-trained.pth", "bfloat16", 0), ("tiny-trained-fla", "bfloat16", 0), ("tiny-trained.st", "float16", 3e-8)],
)
def test_files_from_the_upstream_converters(reference, name, dtype, atol):
    checkpoint = open_checkpoint(reference / name)
    assert checkpoint.shape == ModelShape(12, 64, 64, 256, 256, Ranks(32, 32, 32, 32))
    assert checkpoint.tensor("head.weight").dtype == getattr(torch, dtype)
    assert_holds(checkpoint, torch.load(reference / "tiny-trained.pth"), atol)


def test_one_layer_has_no_value_residual(tmp_path):
    shape = open_checkpoint(write_random_model(tmp_path / "m.pth", layers=1, head_size=32)).shape
    assert (shape.layers, shape.heads, shape.ranks.residual) == (1, 4, 0)


@pytest.mark.parametrize("layout", ["st transposed", "st not transposed", "fla", "pth"])
def test_a_square_low_rank_matrix_follows_the_others(tmp_path, layout):
    weights = random_weights(width=64, ranks=(64, 64, 64, 16))
    assert_holds(open_checkpoint(LAYOUTS[layout](tmp_path, weights)), weights)


def test_sizes_and_token_ids_in_the_config_are_ignored(tmp_path):
    write_safetensors(tmp_path / "model.safetensors", as_fla(random_weights()))
    write_json(tmp_path / "config.json", {"num_heads": 32, "eos_token_id": 2, "attn": None, "value_dim": None})
    assert open_checkpoint(tmp_path).shape.heads == 2


@pytest.mark.parametrize(("head_size", "warned"), [(64, False), (128, True)])
def test_fla_with_other_heads_warns_of_its_epsilon(tmp_path, caplog, head_size, warned):
    open_checkpoint(write_safetensors(tmp_path / "m.safetensors", as_fla(random_weights(head_size=head_size))))
    assert ("epsilon" in caplog.text) == warned


def mapped_ranges(folder):
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(folder) in line:
            yield range(*(int(address, 16) for address in line.split()[0].split("-")))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("layout", ["pth", "st transposed", "fla in shards", "native"])
def test_tensors_stay_in_the_mapped_file(tmp_path, layout):
    weights = random_weights(**SIZES)
    checkpoint = open_checkpoint(LAYOUTS[layout](tmp_path, weights))
    ranges = list(mapped_ranges(tmp_path))
    for name in weights.keys() - UNUSED:
        assert any(checkpoint.tensor(name).data_ptr() in mapped for mapped in ranges), name


def test_random_weights_are_exact_in_fp16():
    for name, tensor in random_weights(vocab=4096).items():
        assert torch.equal(tensor.half().float(), tensor.float()), name


@pytest.mark.parametrize("slow", [False, True])
def test_only_a_slow_load_shows_its_progress(tmp_path, monkeypatch, caplog, slow):
    monkeypatch.setattr("rwkv7.weights.checkpoint._PROGRESS_SECONDS", -1 if slow else 1000)
    caplog.set_level("INFO")
    assert_holds(open_checkpoint(pickled(tmp_path / "m.pth", weights := random_weights(**SIZES))), weights)
    shown = [int(message.removeprefix("Loading weights: ")[:-1]) for message in caplog.messages]
    assert (shown == sorted(shown) and shown[0] == 0 and 85 < shown[-1] < 100) if slow else not shown

"""A checkpoint that cannot give right answers is refused in one line."""

import zipfile

import pytest
import torch
from model_files import as_fla, as_native, refused, write_json, write_safetensors, write_shards
from random_model import random_weights, write_random_model

from rwkv7.weights.checkpoint import open_checkpoint


def open_saved(folder, content, **options):
    torch.save(content, folder / "m.pth", **options)
    return open_checkpoint(folder / "m.pth")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["blocks.0.att.time_maa_x", "blocks.0.att.time_faaaa"], "RWKV-6"),
        (["blocks.0.att.time_mix_k", "blocks.0.att.time_faaaa"], "RWKV-5"),
        (["blocks.0.att.time_mix_k", "blocks.0.att.time_decay"], "RWKV-4"),
        (["model.layers.0.self_attn.q_proj.weight"], "not an RWKV-7 model"),
        (["blocks.0.att.time_state"], "tuned state, not a model"),
        ([], "not an RWKV-7 model"),
    ],
)
def test_other_networks(tmp_path, names, cause):
    with refused(cause):
        open_saved(tmp_path, {name: torch.zeros(4) for name in names})


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("blocks.1.ffn.s_emb.weight", "DeepEmbed"),
        ("blocks.1.qkv.qq.weight", "softmax attention"),
        ("blocks.0.att.time_state", "a state of 1 layers"),
        ("blocks.1.att.key.lora_A", "'blocks.1.att.key.lora_A'"),
        ("blocks.1.ln0.weight", "'blocks.1.ln0.weight'"),
        ("two\nlines", "that RWKV-7 does not"),
    ],
)
def test_extra_tensors(tmp_path, name, cause):
    with refused(cause):
        open_saved(tmp_path, random_weights() | {name: torch.zeros(4)})


def test_every_tensor_is_required_and_its_shape_checked(tmp_path):
    weights = random_weights(width=16, head_size=8, vocab=20, ranks=(2, 3, 4, 5))
    for name in weights.keys() - {f"blocks.0.att.v{i}" for i in range(3)}:
        with refused(f"lacks '{name}'"):
            open_checkpoint(write_safetensors(tmp_path / "m.st", {k: t for k, t in weights.items() if k != name}))
        with refused("does not fit"):
            open_checkpoint(write_safetensors(tmp_path / "m.st", weights | {name: weights[name][..., 1:]}))


@pytest.mark.parametrize("name", ["emb.weight", "blocks.0.att.r_k", "blocks.0.att.w1", "ln_out.bias"])
@pytest.mark.parametrize("dims", [(), (0, 0), (2, 2, 32)])
def test_tensors_of_the_wrong_rank(tmp_path, name, dims):
    with refused("does not fit"):
        open_checkpoint(write_safetensors(tmp_path / "m.st", random_weights() | {name: torch.zeros(dims)}))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantised_weights(tmp_path, dtype):
    with refused("unquantised"):
        open_saved(tmp_path, random_weights() | {"head.weight": torch.zeros(256, 128, dtype=dtype)})


def test_orientation_is_not_guessed(tmp_path):
    weights = random_weights(width=64, ranks=(64, 64, 64, 64))
    with refused("all square"):
        open_checkpoint(write_safetensors(tmp_path / "m.st", weights))
    assert torch.equal(open_saved(tmp_path, weights).tensor("blocks.0.att.w1"), weights["blocks.0.att.w1"])


class TouchesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickled_code_is_not_run(tmp_path):
    with refused("could run code"):
        open_saved(tmp_path, random_weights() | {"extra": TouchesFile(tmp_path / "touched")})
    assert not (tmp_path / "touched").exists()


def test_pickles_that_are_not_a_flat_state_dict(tmp_path):
    with refused("several sets of weights .'student', 'teacher'"):
        open_saved(tmp_path, {"student": random_weights(), "teacher": random_weights()})
    with refused("holds a list"):
        open_saved(tmp_path, [torch.zeros(1)])
    with refused("before 1.6"):
        open_saved(tmp_path, random_weights(), _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("keep", [20, 5000, 500_000, -1])
@pytest.mark.parametrize("write", [write_random_model, lambda path: write_safetensors(path, random_weights())])
def test_cut_off_files(tmp_path, write, keep):
    path = write(tmp_path / "m.pth")
    path.write_bytes(path.read_bytes()[:keep])
    with refused("cut off"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"some notes about a model", "not a PyTorch, safetensors or GGUF"),
        (b"GGUF\x03\0\0\0", "cut off"),
        (b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
    ],
)
def test_files_that_are_not_checkpoints(tmp_path, content, cause):
    (tmp_path / "m.pth").write_bytes(content)
    with refused(cause):
        open_checkpoint(tmp_path / "m.pth")


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/m.pth", b"weights")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (zipped, "ZIP archive"),
        (lambda path: path.write_text('{"text":{"a": 1}}'), "not a PyTorch"),
        (lambda path: path.write_bytes(b"\x08\x09\x12\x07pytorch"), "not a PyTorch"),
        (lambda path: torch.save({"blocks.0.att.key.lora_A": torch.zeros(2)}, path), "LoRA adapter"),
        (lambda path: torch.save({"blocks.0.att.r_k": torch.zeros(2)}, path), "lacks"),
        (lambda path: torch.save({"state": {0: {"exp_avg": torch.zeros(2)}}}, path), "not an RWKV-7 model"),
    ],
)
def test_a_whole_file_of_another_kind_is_not_blamed_on_its_download(tmp_path, write, cause):
    write(tmp_path / "m.pth")
    with refused(f"^(?!.*download).*{cause}"):
        open_checkpoint(tmp_path / "m.pth")


def test_folders_without_exactly_one_checkpoint(tmp_path):
    with refused("is missing"):
        open_checkpoint(tmp_path / "absent")
    (tmp_path / "._a.pth").touch()  # macOS leaves these on foreign disks
    with refused("no checkpoint"):
        open_checkpoint(tmp_path)
    (tmp_path / "a.pth").touch()
    (tmp_path / "b.st").touch()
    with refused("several checkpoints .'a.pth', 'b.st'"):
        open_checkpoint(tmp_path)


def test_incomplete_shards(tmp_path):
    write_shards(tmp_path, as_native(random_weights()))
    first, second, _ = sorted(tmp_path.glob("*.safetensors"))
    with refused("name (its|their) folder"):
        open_checkpoint(first)
    second.write_bytes(first.read_bytes())
    with refused("twice"):
        open_checkpoint(tmp_path)
    second.unlink()
    with refused(f"{second.name} is missing"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {', "not valid JSON"),
        ("[]", "JSON object"),
        ("{}", "no weight_map"),
        ('{"weight_map": {"a": 1}}', "not a file beside it"),
        ('{"weight_map": {"a": "../other.safetensors"}}', "not a file beside it"),
    ],
)
def test_bad_indexes(tmp_path, text, cause):
    (tmp_path / "model.safetensors.index.json").write_text(text)
    with refused(cause):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("convert", [as_fla, as_native])
@pytest.mark.parametrize(
    "setting",
    [{"attn": {"layers": [1]}}, {"value_dim": [128, 256]}, {"norm_first": False}, {"norm_eps": 1e-6}],
    ids=str,
)
def test_configs_of_a_different_network(tmp_path, convert, setting):
    write_safetensors(tmp_path / "model.safetensors", convert(random_weights()))
    write_json(tmp_path / "config.json", {"hidden_size": 128} | setting)
    with refused(f"sets {next(iter(setting))} to"):
        open_checkpoint(tmp_path)

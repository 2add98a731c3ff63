"""Finding the drafter that was made for a model, in a folder or on a stand-in for the hub."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hub import HubUser, StandInHub
from safetensors.torch import load_file, save_file

from rwkv7.weights.drafter import DrafterConfig
from rwkv7.weights.drafter_source import open_drafter
from rwkv7.weights.errors import LoadError
from rwkv7.weights.releases import SIZES
from rwkv7.weights.shape import ModelShape, Ranks

SHAPE = ModelShape(layers=3, width=128, head_size=64, hidden=512, vocab=256, ranks=Ranks(32, 32, 32, 32))


def model(name="model.pth", shape=SHAPE):
    return SimpleNamespace(name=name, origin=name, checkpoint=SimpleNamespace(shape=shape))


@pytest.fixture
def write(reference, tmp_path):
    """Writes the reference's drafter into a folder, with other settings or tensors. None leaves one out."""
    original = reference / "attention" / "g1-drafter" / "mtp"

    def write(name="mtp", tensors=None, **settings):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        meta = json.loads((original / "mtp.json").read_text())["meta"] | settings
        tensors = load_file(original / "mtp.safetensors") | (tensors or {})
        meta, tensors = ({key: each for key, each in both.items() if each is not None} for both in (meta, tensors))
        (folder / "mtp.json").write_text(json.dumps({"meta": meta}))
        save_file(tensors, folder / "mtp.safetensors")
        return folder

    return write


def refusal(name, for_model=None):
    with pytest.raises(LoadError) as caught:
        open_drafter(str(name), for_model or model(), "cpu")
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", ["", "mtp", "mtp/", "mtp/mtp.json", "mtp/mtp.safetensors"])
def test_a_drafter_is_named_by_its_folder_the_one_above_or_a_file(write, tmp_path, name):
    write(window=None, ctx=64, attn={"rope_dim": 16})
    source = open_drafter(f"{tmp_path}/{name}", model(), "cpu")
    assert (source.taps, source.config.window, source.config.rotated) == ((0, 1), 64, 16)
    assert source.shape == (16, 4, 128, 512)


def test_the_one_that_fits_is_chosen_among_several(write, tmp_path):
    write("a", n_layer=5)
    write("b", base_model="RWKV7-G1k-tiny", window=100)
    write("c/mtp", base_model="RWKV7-G1l-tiny", window=200)
    assert open_drafter(str(tmp_path), model("rwkv7-g1l-tiny.pth"), "cpu").config.window == 200
    assert "several drafters" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "fits"),
    [
        ("RWKV/RWKV7-G1l-7.2B-20261031/model.safetensors.index.json", True),
        ("BlinkDL/rwkv7-g1/rwkv7-g1l-7.2b-20261031-ctx16384.pth", True),
        ("rwkv7-g1l-7.2b-Q4_K_M.gguf", True),
        ("model.pth", True),
        ("BlinkDL/rwkv7-g1/rwkv7-g1k-7.2b-20260930-ctx16384.pth", False),
        ("rwkv7-g1l-7.2b-20261215-ctx16384.pth", False),
        ("rwkv7-g0a3-7.2b.gguf", False),
        ("RWKV-x070-World-7.2B.pth", False),
    ],
)
def test_releases_of_one_size_are_told_apart_by_name(name, fits):
    config = DrafterConfig("RWKV7-G1l-7.2B-20261031", 32, 4096, (9, 19))
    assert config.fits(SIZES["7.2B"], name) == fits
    assert not config.fits(SIZES["13.3B"], name)


def test_one_for_another_model_is_refused(write):
    message = refusal(write(), model("big", SIZES["7.2B"]))
    assert "'tiny' (3 layers of width 128), not for 'big' (32 layers of width 4096)" in message
    assert "RWKV-X" in refusal("synthetic", model(shape=replace(SHAPE, attention_layers=1)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 2}, "version is 2"),
        ({"ln_eps": 1e-3}, "ln_eps is 0.001"),
        ({"n_embd": None}, "no 'n_embd'"),
        ({"fuse_layers": [0, 3]}, "fuse_layers"),
        ({"fuse_layers": 1}, "does not describe a drafter"),
        ({"window": -1}, "window"),
        ({"attn": {"rope_dim": 130}}, "cannot rotate 130"),
        ({"tensors": {"lo.bias": None}}, "no tensor 'lo.bias'"),
        ({"tensors": {"proj.weight": torch.zeros(128, 128)}}, "proj.weight has the shape (128, 128)"),
        ({"tensors": {"draft_vocab": torch.tensor([3, 256])}}, "256 tokens"),
    ],
)
def test_faulty_files_are_refused_with_the_cause(write, changes, cause):
    assert cause in refusal(write(**changes))


def test_missing_files_are_refused(write, tmp_path):
    assert "no folder 'lokup'" in refusal("lokup")
    assert "holds no drafter" in refusal(tmp_path)
    (write() / "mtp.safetensors").unlink()
    assert "mtp.safetensors is missing" in refusal(tmp_path)


def test_the_synthetic_drafter_has_the_published_size():
    source = open_drafter("synthetic", model(shape=SIZES["7.2B"]), "cpu")
    assert source.taps == (9, 19)
    assert source.parameters - 16384 * 4096 == pytest.approx(250e6, rel=0.02)


@pytest.mark.slow
def test_only_the_fitting_tensors_are_downloaded_and_only_once(write, tmp_path):
    def window(user, name):
        return user.submit(open_drafter, name, model(), "cpu").result(timeout=60).config.window

    files = [*write("large", n_layer=5).iterdir(), *write("tiny", window=100).iterdir()]
    with StandInHub() as hub, HubUser(hub, tmp_path / "home") as user:
        hub.repos["ada/drafters"] = {file.relative_to(tmp_path).as_posix(): file.read_bytes() for file in files}
        assert window(user, "ada/drafters") == 100
        assert sorted(hub.downloads) == ["large/mtp.json", "tiny/mtp.json", "tiny/mtp.safetensors"]
        with pytest.raises(LoadError, match="5 layers"):
            window(user, "ada/drafters/large")
        hub.reset()
        assert window(user, "ada/drafters/tiny") == 100

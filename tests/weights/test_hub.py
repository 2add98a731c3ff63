"""Hub names, sizes and the default model, through the real huggingface_hub against a stand-in on loopback."""

import json
import shutil

import pytest
from gguf_files import write_gguf
from hub import HubUser, StandInHub
from hub_files import G1, NEWER, OLDER, checkpoint
from model_files import as_native, bpe_definition, write_shards
from random_model import random_weights


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    home = tmp_path_factory.mktemp("hf-home")
    with StandInHub() as hub, HubUser(hub, home) as user:
        yield hub, user, home / "hub"


@pytest.fixture
def cache(running):
    cache = running[2]
    shutil.rmtree(cache, ignore_errors=True)
    cache.unlink(missing_ok=True)  # one test leaves a file in the folder's place
    return cache


@pytest.fixture
def hub(running, cache):
    running[0].reset()
    return running[0]


@pytest.fixture
def user(running, hub):
    return running[1]


@pytest.fixture
def sharded(tmp_path):
    write_shards(tmp_path, as_native(random_weights(vocab=320)), count=2)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    return files | {"config.json": b"{}", "tokenizer.json": json.dumps(bpe_definition()).encode()}


def test_a_repository_downloads_only_what_is_needed(hub, user, sharded):
    hub.repos["ada/rwkv7-world"] = sharded | {"README.md": b"#", "modeling.py": b"#", "original.pth": b"large"}
    outcome = user.open_model("ada/rwkv7-world")
    assert (outcome.model.name, outcome.model.tokens) == ("ada/rwkv7-world", 266)
    assert outcome.model.origin.startswith("ada/rwkv7-world/")
    assert sorted(hub.downloads) == sorted(sharded)
    assert "100%" in outcome.stderr and outcome.stdout == ""


def test_a_file_in_a_repository(hub, user):
    hub.repos["ada/models"] = {"a.pth": checkpoint(1), "old/b c.pth": checkpoint(2)}
    model = user.open_model("ada/models/old/b c.pth").model
    assert (model.name, model.origin, model.shape.layers) == ("b c", "ada/models/old/b c.pth", 2)
    assert hub.downloads == ["old/b c.pth"]


def test_a_subfolder_of_a_repository(hub, user, sharded):
    hub.repos["ada/models"] = {f"g1-0.1b/{name}": content for name, content in sharded.items()}
    hub.repos["ada/models"] |= {"g1-0.1b-old/model.safetensors": b"large", "pth/only.pth": checkpoint(3)}
    assert "several checkpoints ('g1-0.1b', 'g1-0.1b-old'" in user.open_model("ada/models").error
    model = user.open_model("ada/models/g1-0.1b").model
    assert (model.name, model.tokens) == ("g1-0.1b", 266)
    assert sorted(hub.downloads) == sorted(f"g1-0.1b/{name}" for name in sharded)
    assert user.open_model("ada/models/pth").model.shape.layers == 3
    hub.reset()
    assert user.open_model("ada/models/g1-0.1b/").model == model
    assert hub.requests == []


@pytest.mark.parametrize("name", ["ada/model", f"{G1}/{OLDER}", "0.4b", None])
def test_cached_models_need_no_hub(hub, user, sharded, name):
    hub.repos = {"ada/model": sharded, G1: {OLDER: checkpoint()}}
    first = user.open_model(name).model
    hub.reset()
    assert first.name != "demo"
    assert user.open_model(name).model == first
    assert hub.requests == []


def test_a_cached_checkpoint_stands_for_its_repository_only_if_the_hub_cannot_say(hub, user):
    hub.repos["ada/models"] = {"a.pth": checkpoint(1), "b.pth": checkpoint(2)}
    user.open_model("ada/models/b.pth")
    assert "a.pth" in str(user.open_model("ada/models").error)
    hub.reset()
    assert user.open_model("ada/models").model.shape.layers == 2


def test_an_unfinished_download_is_completed(hub, user, sharded, cache):
    hub.repos["ada/model"] = sharded
    user.open_model("ada/model")
    (shard,) = cache.glob("*/snapshots/*/model-00002-*")
    shard.resolve().unlink()
    hub.downloads.clear()
    assert user.open_model("ada/model").error is None
    assert hub.downloads == [shard.name]


def test_a_size_is_its_newest_plain_release(hub, user):
    others = ["rwkv7a-g1e-0.4b-20270101-ctx4096.pth", "rwkv7-g1e-10.4b-20270101-ctx4096.pth", "README.md"]
    hub.repos[G1] = dict.fromkeys([NEWER, OLDER, *others], checkpoint())
    model = user.open_model("0.4B").model
    assert (model.name, model.origin) == (NEWER.removesuffix(".pth"), f"{G1}/{NEWER}")
    assert hub.downloads == [NEWER]


def test_a_cached_release_comes_before_a_newer_one(hub, user):
    hub.repos[G1] = {OLDER: checkpoint(1)}
    user.open_model("0.4b")
    hub.repos[G1][NEWER] = checkpoint(2)
    assert user.open_model("0.4b").model.shape.layers == 1
    user.open_model(f"{G1}/{NEWER}")
    assert user.open_model("0.4b").model.shape.layers == 2


@pytest.mark.parametrize(("device", "size"), [("cpu", "0.4b"), ("cuda:1", "1.5b")])
def test_the_default_follows_the_device(hub, user, device, size):
    hub.repos[G1] = dict.fromkeys([OLDER, OLDER.replace("0.4b", "1.5b")], checkpoint())
    outcome = user.open_model(None, device=device)
    assert size in outcome.model.name and outcome.warnings == []


@pytest.mark.parametrize("stage", ["listing", "file"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("hang", "network"), ("stall", "network"), ("drop", "network"), (503, "503"), ("gated", "gated")],
)
def test_only_the_default_falls_back(hub, user, stage, fault, cause):
    hub.repos[G1] = {OLDER: checkpoint()}
    hub.faults[stage] = fault
    patience = 0.3 if fault in ("hang", "stall") else 20
    default = user.open_model(None, patience=patience)
    (notice,) = default.warnings
    assert default.model.name == "demo" and "demo" in notice and cause in notice
    named = user.open_model("0.4b", patience=patience)
    assert cause in named.error and "\n" not in named.error


def test_the_demo_keeps_its_own_tokenizer_when_it_stands_in(user):
    assert user.open_model(None, "bytes").model.tokens == user.open_model("demo").model.tokens


def test_a_mistyped_tokenizer_stops_before_any_download(hub, user):
    assert "no tokenizer file" in user.open_model(None, "wrld").error
    assert hub.requests == []


def test_offline_mode(hub, user):
    hub.repos[G1] = {OLDER: checkpoint()}
    assert "HF_HUB_OFFLINE" in user.open_model("0.4b", offline=True).error
    assert user.open_model(None, offline=True).model.name == "demo"
    assert hub.requests == []


def test_a_cache_that_cannot_be_written(hub, user, cache):
    hub.repos[G1] = {OLDER: checkpoint()}
    cache.parent.mkdir(exist_ok=True)
    cache.touch()
    assert "HF_HOME" in user.open_model("0.4b").error


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("ada/absent", "check the spelling"),
        ("ada/bad--name", "check the spelling"),
        (G1, "several checkpoints"),
        (f"{G1}/absent.pth", "has no file 'absent.pth'"),
        ("7.2b", "no G1 release of size 7.2b"),
    ],
)
def test_names_that_the_hub_does_not_have(hub, user, name, cause):
    hub.repos[G1] = {OLDER: b"large", NEWER: b"large"}
    assert cause in user.open_model(name).error
    assert hub.downloads == []


@pytest.mark.parametrize(
    "name", ["", "absent", "models/absent.pth", "./a/b", "/absent/model", "~/absent", "3b", "a\nb"]
)
def test_mistyped_paths_are_not_sent_to_the_hub(hub, user, name):
    assert f"no file or folder {name!r}" in user.open_model(name).error
    assert hub.requests == []


@pytest.fixture
def quantisations(hub, tmp_path):
    """The files of a repository, which their numbers of layers tell apart."""
    files = {}
    for layers, name in enumerate(["m-BF16.gguf", "m-F16.gguf", "m-Q8_0.gguf", "small/m.q4_k_m.gguf"], start=1):
        write_gguf(tmp_path / "m.gguf", random_weights(layers=layers, width=32, head_size=32))
        files[name] = (tmp_path / "m.gguf").read_bytes()
    hub.repos["ada/m-GGUF"] = files
    return files


@pytest.mark.parametrize(("tag", "file"), [("F16", "m-F16.gguf"), ("Q4_K_M", "small/m.q4_k_m.gguf")])
def test_a_tag_picks_a_gguf_file_and_later_needs_no_hub(hub, user, quantisations, tag, file):
    quantisations["model.safetensors"] = b"large"
    model = user.open_model(f"ada/m-GGUF:{tag}").model
    assert (model.name, hub.downloads) == (f"ada/m-GGUF:{tag}", [file])
    hub.reset()
    assert user.open_model(f"ada/m-GGUF:{tag}").model == model
    assert hub.requests == []


def test_without_a_tag_q4_k_m_comes_before_q8_0(hub, user, quantisations):
    quantisations["m-Q4_K_M.gguf"] = quantisations.pop("small/m.q4_k_m.gguf")
    assert user.open_model("ada/m-GGUF").model.shape.layers == 4
    del quantisations["m-Q4_K_M.gguf"]
    assert user.open_model("ada/m-GGUF").model.shape.layers == 3


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("ada/m-GGUF:Q5_K_M", "choose from 'BF16', 'F16', 'Q6_K', 'Q8_0', 'q4_k_m'"),
        ("ada/m-GGUF:Q6_K", "split"),
        ("ada/m-GGUF/m-Q6_K-00001-of-00002.gguf", "split"),
        (f"{G1}:Q8_0", "no GGUF files"),
    ],
)
def test_gguf_files_that_are_refused_before_a_download(hub, user, quantisations, name, cause):
    quantisations |= {f"m-Q6_K-0000{part}-of-00002.gguf": b"large" for part in (1, 2)}
    hub.repos[G1] = {OLDER: b"large"}
    assert cause in user.open_model(name).error
    assert hub.downloads == []

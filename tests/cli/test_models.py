"""`rwkv7 models`, through the real huggingface_hub against a stand-in on loopback."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import write_gguf
from hub import HubUser, StandInHub
from hub_commands import run_command
from hub_files import G1, NEWER, OLDER, checkpoint
from model_files import as_native, write_shards
from random_model import random_weights


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    home = tmp_path_factory.mktemp("hf-home")
    with StandInHub() as hub, HubUser(hub, home) as user:
        yield hub, user, home / "hub"


@pytest.fixture
def cache(running):
    shutil.rmtree(running[2], ignore_errors=True)
    return running[2]


@pytest.fixture
def hub(running, cache):
    running[0].reset()
    return running[0]


@pytest.fixture
def models(running, hub):
    def models(*arguments, status=0, free=10**12):
        result = running[1].submit(run_command, ["models", *arguments], free).result(timeout=120)
        assert result[0] == status, result
        return result[1] + result[2]

    return models


def listed(models, **options):
    return {row["name"]: row for row in json.loads(models("list", "--json", "--device", "cpu", **options))}


def cached(models):
    return {name: row["bytes"] for name, row in listed(models).items() if row["cached"]}


def contents(cache):
    return {file: file.read_bytes() for file in cache.glob("models--*/**/*") if file.is_file()}


def test_the_published_sizes_say_what_they_need_to_fit(models, hub):
    rows = listed(models, free=5 * 10**9)
    needs = {name: row["quantize"] for name, row in rows.items() if row["fits"]}
    assert needs == {"0.1b": None, "0.4b": None, "1.5b": None, "2.9b": "int8", "7.2b": "int4"}
    assert rows["13.3b"]["bytes"] == pytest.approx(26.5e9, rel=0.01) and not hub.requests
    table = [line.split(None, 5) for line in models("list", "--device", "cpu", free=5 * 10**9).splitlines()]
    assert ["2.9b", "no", "5.89", "GB", "2.95B", "with --quantize int8"] in table


def test_a_size_pulls_the_newest_release_and_is_removed_only_if_it_means_one(models, hub):
    hub.repos[G1] = {OLDER: checkpoint()}
    models("pull", "0.4b")
    hub.repos[G1][NEWER] = checkpoint(layers=2)
    models("pull", "0.4B", "0.4b")
    assert hub.downloads == [OLDER, NEWER] and "0.4b" not in listed(models)
    assert cached(models) == {f"{G1}/{name}": len(data) for name, data in hub.repos[G1].items()}
    assert "several models" in models("rm", "0.4b", status=1)
    models("rm", f"{G1}/{OLDER}")
    assert list(cached(models)) == [f"{G1}/{NEWER}"]
    models("rm", "0.4b")
    assert not cached(models)


def test_one_quantization_is_pulled_and_removed_by_its_tag(models, hub, cache, tmp_path):
    for kind in (Type.Q8_0, Type.Q4_0, Type.F16):
        write_gguf(tmp_path / f"m-{kind.name}.gguf", random_weights(layers=1, width=64), kind)
    files = hub.repos["ada/m"] = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    models("pull", "ada/m:Q8_0", "ada/m:q4_0")
    assert "several models" in models("rm", "ada/m", status=1)
    models("rm", "ada/m:Q8_0")
    assert cached(models) == {"ada/m/m-Q4_0.gguf": len(files["m-Q4_0.gguf"])}
    assert files["m-Q8_0.gguf"] not in contents(cache).values()


def test_shards_are_one_model(models, hub, cache, tmp_path):
    write_shards(tmp_path, as_native(random_weights()), count=2)
    files = hub.repos["ada/m"] = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    models("pull", "ada/m")
    assert cached(models) == {"ada/m": sum(map(len, files.values()))}
    models("rm", "ada/m")
    assert not set(files.values()) & set(contents(cache).values())
    models("pull", "ada/m")
    assert list(cached(models)) == ["ada/m"]


def test_nothing_but_the_named_model_is_ever_removed(models, hub, cache):
    weights = checkpoint()
    hub.repos["ada/m"] = {"a.pth": weights, "same.pth": weights}
    hub.repos["ada/m2"] = {"a.pth": weights}
    hub.repos["ada/rwkv7-llama"] = {"model.safetensors": safetensors.torch.save({"wte": torch.ones(2, 2)})}
    models("pull", "ada/m/a.pth", "ada/m/same.pth", "ada/m2")
    models("pull", "ada/rwkv7-llama", status=1)
    before = contents(cache)
    for name in ("ada/rwkv7-llama", "ada", "ada/", "", "/", "ada/m/a", "ada/m:F16", "demo", str(cache)):
        assert "No RWKV-7 model" in models("rm", "ada/m2", name, status=1)
    assert contents(cache) == before
    models("rm", "ada/m/a.pth")
    assert list(cached(models)) == ["ada/m/same.pth", "ada/m2/a.pth"]
    assert [file.name for file in before.keys() - contents(cache).keys()] == ["a.pth"]

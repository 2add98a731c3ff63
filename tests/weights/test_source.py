"""Local values of --model, and the tokenizer that follows. Whatever could reach a hub is in test_hub.py."""

import pytest
from model_files import as_fla, bpe_definition, refused, write_json, write_safetensors, write_vocabulary
from random_model import random_weights, write_random_model

from rwkv7.weights.source import open_model


def model_with(folder, vocab):
    return str(write_random_model(folder / "m.pth", layers=1, width=16, head_size=8, vocab=vocab))


def test_demo_opens_from_any_folder(tmp_path, monkeypatch):
    (tmp_path / "demo").mkdir()
    monkeypatch.chdir(tmp_path)
    source = open_model("demo", None, "cpu")
    assert source.name == "demo"
    assert source.tokenizer.decode(source.tokenizer.encode("What is a river?")) == "What is a river?"


def test_synthetic():
    source = open_model("synthetic:1.5b", None, "cpu")
    assert (source.name, source.checkpoint.shape.width, len(source.tokenizer.pieces)) == ("synthetic:1.5B", 2048, 65530)


def test_a_file_is_named_without_its_folders(tmp_path, monkeypatch):
    (tmp_path / "world").mkdir()
    write_random_model(tmp_path / "world/rwkv7-g1-0.1b.pth")
    monkeypatch.setenv("HOME", str(tmp_path))
    source = open_model("~/world/rwkv7-g1-0.1b.pth", None, "cpu")
    assert (source.name, source.origin) == ("rwkv7-g1-0.1b", "rwkv7-g1-0.1b.pth")


@pytest.mark.parametrize(
    ("folder", "origin"),
    [("rwkv7-1.5B-world", "rwkv7-1.5B-world"), ("models--fla-hub--rwkv7-world/snapshots/abc", "fla-hub/rwkv7-world")],
)
def test_a_standard_file_name_takes_its_origin_from_the_folder(tmp_path, monkeypatch, folder, origin):
    write_safetensors(tmp_path / folder / "model.safetensors", as_fla(random_weights()))
    monkeypatch.chdir(tmp_path / folder)
    source = open_model(".", None, "cpu")
    assert (source.name, source.origin) == ((tmp_path / folder).name, f"{origin}/model.safetensors")


def test_256_rows_mean_bytes(tmp_path):
    write_json(tmp_path / "tokenizer.json", bpe_definition())
    assert open_model(model_with(tmp_path, 256), None, "cpu").tokenizer.encode("a") == [97]


@pytest.mark.parametrize("definition", [bpe_definition(), {"model": {"type": "WordPiece", "vocab": {}}}])
def test_65536_rows_mean_world_despite_another_tokenizer_json(tmp_path, definition):
    write_json(tmp_path / "tokenizer.json", definition)
    assert open_model(model_with(tmp_path, 65536), None, "cpu").tokenizer.encode("\n\n") == [261]


def test_tokenizers_beside_the_checkpoint(tmp_path):
    model = model_with(tmp_path, 320)
    definition = write_json(tmp_path / "tokenizer.json", bpe_definition())
    assert len(open_model(model, None, "cpu").tokenizer.pieces) == 266
    write_vocabulary(tmp_path / "rwkv_vocab_v20230424.txt")
    assert len(open_model(model, None, "cpu").tokenizer.pieces) == 259
    assert len(open_model(model, str(definition), "cpu").tokenizer.pieces) == 266


@pytest.mark.parametrize(
    ("rows", "tokenizer", "cause"),
    [
        (50304, None, "20B_tokenizer.json"),
        (50304, "world", "65,530 tokens but the model has 50,304"),
        (65536, "bytes", "256 tokens but the model has 65,536"),
        (260, None, "tokenizer.json has 266"),
        (256, "wrld", "no tokenizer file 'wrld'"),
    ],
)
def test_a_vocabulary_that_does_not_fit(tmp_path, rows, tokenizer, cause):
    write_json(tmp_path / "tokenizer.json", bpe_definition())
    with refused(cause):
        open_model(model_with(tmp_path, rows), tokenizer, "cpu")


def test_a_folder_that_was_named_is_part_of_the_origin(tmp_path):
    (folder := tmp_path / "RWKV-World").mkdir()
    write_random_model(folder / "weights.pth")
    assert open_model(str(folder), None, "cpu").origin == "RWKV-World/weights.pth"

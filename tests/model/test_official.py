"""Whole models against the official `rwkv` package."""

import os
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from models import EXACT, make_runner, read
from official import official_model
from random_model import write_random_model
from safetensors.torch import load_file

from rwkv7.weights.checkpoint import open_checkpoint
from rwkv7.weights.source import open_model


def assert_same_as_official(path, tokens, limit=1e-4):
    theirs, runner = official_model(path), make_runner(open_checkpoint(path), EXACT)
    runner.pool.clear([0])
    state = None
    for _ in range(16):
        expected, state = theirs.forward(tokens, state)
        logits = read(runner, tokens)
        assert (logits - expected).abs().max() < limit
        assert logits.argmax() == expected.argmax()
        tokens = [int(expected.argmax())]
    ours = [tensor[0] for layer in runner.network.layers for tensor in layer.state(runner.pool)]
    for mine, other in zip(ours, state, strict=True):
        assert (mine - other).norm() / other.norm() < limit


@pytest.mark.parametrize(
    "sizes",
    [
        {"layers": 1, "width": 64},
        {"layers": 3, "width": 320, "hidden": 1000, "vocab": 301, "ranks": (8, 24, 40, 72)},
        {"layers": 2, "width": 160, "head_size": 32},
        {"layers": 3, "width": 256, "head_size": 128},
        {"layers": 2, "width": 768},
    ],
)
def test_random_models(tmp_path, sizes):
    assert_same_as_official(write_random_model(tmp_path / "model.pth", **sizes), torch.randint(256, (100,)).tolist())


def test_demo_model(tmp_path):
    torch.save(load_file(str(files("rwkv7.weights") / "demo" / "model.safetensors")), tmp_path / "demo.pth")
    prompt = open_model("demo", None, "cpu").tokenizer.encode("User: What is a river?\n\nAssistant:")
    assert_same_as_official(tmp_path / "demo.pth", [0, *prompt])


@pytest.mark.skipif(
    "RWKV7_PUBLISHED_MODEL" not in os.environ, reason="set RWKV7_PUBLISHED_MODEL to owner/repo/file.pth"
)
def test_published_model():
    name = os.environ["RWKV7_PUBLISHED_MODEL"]
    prompt = open_model(name, None, "cpu").tokenizer.encode("User: Why is the sky blue?\n\nAssistant:")
    owner, repository, file = name.split("/", 2)
    assert_same_as_official(Path(hf_hub_download(f"{owner}/{repository}", file)), [0, *prompt], limit=1e-3)

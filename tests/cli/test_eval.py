"""`rwkv7 eval`."""

import json
import math
from pathlib import Path

import pytest
import recurrence
import torch
from official import official_model
from random_model import random_weights, write_random_model
from rig import HAS_FP8, ON_GPU

from rwkv7.bench import quality
from rwkv7.model.backends.reference import ReferenceBackend
from rwkv7.weights.errors import LoadError

HELD_OUT = Path(__file__).parents[1] / "data" / "held_out.txt"
MODES = {"int8": 0.005, "w8a8": 0.02} | ({"fp8": 0.02} if ON_GPU and HAS_FP8 else {})


def test_perplexity_is_that_of_the_official_package(run, tmp_path):
    model, text = write_random_model(tmp_path / "model.pth"), "Zwölf Boxkämpfer jagen Viktor.\n" * 36
    (tmp_path / "text").write_text(text, encoding="utf-16", newline="\r\n")
    tokens = list(text.encode())
    logits, _ = official_model(model).forward([0, *tokens[:-1]], None, full_output=True)
    loss = float(torch.nn.functional.cross_entropy(logits, torch.tensor(tokens)))
    status, out, _ = run("eval", tmp_path / "text", "--model", model, "--device", "cpu", "--dtype", "float32", "--json")
    assert status == 0
    expected = {"tokens": 1188, "bytes": 1188, "perplexity": math.exp(loss), "bits_per_byte": loss / math.log(2)}
    assert json.loads(out.rpartition("\n\n")[2]) == pytest.approx(expected, rel=1e-5)


def test_divergence_and_agreement_are_those_of_the_official_package_with_rounded_weights(run, tmp_path, monkeypatch):
    # The reference backend rounds only the weights.
    monkeypatch.setattr("rwkv7.model.backends.choice._cpu_backend_type", lambda *_: ReferenceBackend)
    weights, text = random_weights(), "".join(f"{number * number} " for number in range(120))
    torch.save(weights, tmp_path / "model.pth")
    for name in [name for name, tensor in weights.items() if name.endswith(".weight") and tensor.ndim == 2]:
        if name != "emb.weight":
            weights[name] = recurrence.rounded(weights[name].float(), "int8")
    torch.save(weights, tmp_path / "rounded.pth")
    models = [official_model(tmp_path / name) for name in ("model.pth", "rounded.pth")]
    heads = models[1].z["emb.weight"].view(-1, 64)  # which the package has normalised
    heads.copy_(recurrence.rounded(heads.half().float(), "int8"))
    exact, rounded = (
        model.forward([0, *text.encode()[:-1]], None, full_output=True)[0].log_softmax(1) for model in models
    )
    (tmp_path / "text").write_text(text)
    options = ["--device", "cpu", "--quantize", "int8", "--json"]
    _, out, _ = run("eval", tmp_path / "text", "--model", tmp_path / "model.pth", *options)
    figures = json.loads(out.rpartition("\n\n")[2])
    divergence = torch.nn.functional.kl_div(rounded, exact, reduction="batchmean", log_target=True)
    assert figures["kl_divergence"] == pytest.approx(float(divergence), rel=0.01)
    assert figures["top_1_agreement"] == pytest.approx(float((exact.argmax(1) == rounded.argmax(1)).double().mean()))


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_is_compared_with_the_unquantized_model(run, mode):
    command = ["eval", HELD_OUT, "--model", "demo", "--max-tokens", 1500, "--json"]
    (_, exact, _), (_, figures, errors) = run(*command), run(*command, "--quantize", mode)
    assert "does not fit" not in errors  # on a full card, the comparison would be with a CPU's figures
    exact, figures = json.loads(exact), json.loads(figures)
    assert figures["unquantized_perplexity"] == pytest.approx(exact["perplexity"], rel=1e-6)
    assert figures["perplexity"] == pytest.approx(exact["perplexity"], rel=MODES[mode])
    assert 0 < figures["kl_divergence"] < MODES[mode]
    assert 0.9 < figures["top_1_agreement"] < 1
    assert figures["bytes"] > 2 * figures["tokens"] == 3000


@pytest.mark.gpu
def test_without_room_on_the_gpu_the_unquantized_model_runs_on_the_cpu(run, monkeypatch):
    def executor(options, load=quality.Executor):
        if not options.quantize and options.device != "cpu":
            raise LoadError("Not enough memory")
        return load(options)

    monkeypatch.setattr(quality, "Executor", executor)
    status, out, errors = run("eval", HELD_OUT, "--model", "demo", "--max-tokens", 700, "--quantize", "int8", "--json")
    assert status == 0
    assert "runs on the CPU" in errors
    assert 0 < json.loads(out)["kl_divergence"] < MODES["int8"]


def test_without_room_anywhere_the_quantized_model_is_measured_alone(run, monkeypatch):
    def executor(options, load=quality.Executor):
        if not options.quantize:
            raise LoadError("Not enough memory")
        return load(options)

    monkeypatch.setattr(quality, "Executor", executor)
    status, out, errors = run("eval", HELD_OUT, "--model", "demo", "--max-tokens", 100, "--quantize", "int8")
    assert status == 0
    assert "no comparison" in errors
    assert [line[:17].strip() for line in out.splitlines()] == ["Text", "Perplexity", "Bits per byte"]


@pytest.mark.parametrize(
    ("content", "problem"), [(b"", "is empty"), (b"a\n\xe9t\xe9", "line 2: not UTF-8"), (None, "Cannot read")]
)
def test_a_bad_file_is_named(run, tmp_path, content, problem):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    status, out, errors = run("eval", tmp_path / "text", "--model", "demo")
    assert (status, out) == (1, "")
    assert problem in errors
    assert str(tmp_path / "text") in errors

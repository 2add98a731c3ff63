"""What the commands have in common, and `generate` for one prompt."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from importlib import metadata

import pytest
from random_model import write_random_model
from server import RWKV7, environment

import rwkv7
from rwkv7 import LLM, SamplingParams

EXACT = ["--device", "cpu", "--dtype", "float32"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_random_model(tmp_path_factory.mktemp("cli") / "random.pth", layers=1, width=64))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, device="cpu", dtype="float32") as llm:
        yield llm


def line(text):
    return text if not text or text.endswith("\n") else text + "\n"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *RWKV7[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, env=environment())
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "fastapi", "pydantic", "uvicorn", "tokenizers", "huggingface_hub", "httpx"}
    assert all(name in result.stdout for name in ("generate", "chat", "serve", "sessions"))


def test_the_version_is_the_installed_one(run):
    assert rwkv7.__version__ == metadata.version("rwkv7")
    assert run("--version") == (0, f"rwkv7 {rwkv7.__version__}\n", "")


def test_generate_prints_the_text_and_nothing_else(run, model, llm):
    options = ["--max-tokens", "20", "--temperature", "0.8", "--top-p", "0.9", "--top-k", "30", "--seed", "3"]
    options += ["--min-p", "0.01", "--presence-penalty", "1", "--logit-bias", "97=4", "--ignore-eos"]
    params = SamplingParams(max_tokens=20, temperature=0.8, top_p=0.9, top_k=30, seed=3)
    params = replace(params, min_p=0.01, presence_penalty=1, logit_bias={97: 4}, ignore_eos=True)
    status, out, err = run("generate", "[b]Hi", "--model", model, *EXACT, *options)
    assert (status, out) == (0, line(llm.generate("[b]Hi", params).text))
    assert "Chat template: g1" in err and "6 tokens in" in err and "tokens/s" in err


def test_generate_reads_standard_input_and_the_environment(run, model, llm, monkeypatch):
    text = llm.chat([{"role": "user", "content": "é?"}], SamplingParams(max_tokens=40, temperature=0)).text
    stop = next(character for character in text[5:] if character.isalnum() and character not in text[:5])
    monkeypatch.setenv("RWKV7_MODEL", model)
    monkeypatch.setenv("RWKV7_DEVICE", "overridden")
    options = ["--chat", "--temperature", "0", "--max-tokens", "40", "--stop", "never", "--stop", stop]
    status, out, _ = run("generate", *EXACT, *options, stdin="\ufeffé?\r\n".encode())
    assert (status, out) == (0, line(text.partition(stop)[0]))


def test_chat_remembers_its_turns(run, model, llm):
    messages, expected = [{"role": "system", "content": "Be brief."}], ""
    for text in ("One", "Two"):
        messages.append({"role": "user", "content": text})
        reply = llm.chat(messages, SamplingParams(max_tokens=10, temperature=0)).text
        messages.append({"role": "assistant", "content": reply})
        expected += line(reply)
    options = ["--system", "Be brief.", "--max-tokens", "10", "--temperature", "0"]
    status, out, err = run("chat", "--model", model, *EXACT, *options, stdin=b"\xef\xbb\xbfOne\n\nTwo")
    assert (status, out) == (0, expected)
    assert "cached" in err


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["generate", "a"], b"", "missing.pth"),
        (["generate", "a", "--template", "chatml"], b"", "chatml"),
        (["generate", "a", "--top-p", "2"], b"", "top_p"),
        (["generate"], b"", "No prompt"),
        (["generate", "--input", "missing.txt"], b"", "missing.txt"),
        (["generate", "--output", "out.jsonl"], b"", "needs --input"),
        (["generate", "a", "--input", "in.txt"], b"", "not both"),
        (["generate", "a", "--state", "a.pth", "--state", "b=b.pth"], b"", "one --state"),
        (["generate"], b"caf\xe9", "not UTF-8"),
        (["chat", "--dtype", "int4"], b"", "int4"),
    ],
)
def test_an_error_is_one_line(run, tmp_path, arguments, stdin, cause):
    status, out, err = run(*arguments, "--model", str(tmp_path / "missing.pth"), stdin=stdin)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("Error: ") and cause in err


def test_a_busy_port_is_reported_before_the_model_is_looked_for(run, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = str(busy.getsockname()[1])
        monkeypatch.setenv("RWKV7_PORT", port)
        status, _, err = run("serve", "--model", tmp_path / "missing.pth")
    assert (status, err.count("\n")) == (1, 1)
    assert f"Port {port} on 127.0.0.1 is in use" in err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_standard_output_is_one_line(tmp_path):
    command = [*RWKV7, "sessions", "list", "--json", "--data-dir", tmp_path]
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, env=environment(), check=False)
    assert (result.returncode, result.stderr) == (1, "Error: No space left on device.\n")

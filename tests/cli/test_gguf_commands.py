"""The demo model as a GGUF file, and in four and six bits, through the commands and the Python API."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import write_gguf
from safetensors.torch import load_file

from rwkv7 import LLM, SamplingParams
from rwkv7.bench.cases import Case
from rwkv7.bench.llama_cpp import llama_cpp_rates
from rwkv7.weights.source import DEMO

HELD_OUT = Path(__file__).parents[1] / "data" / "held_out.txt"
GREEDY = SamplingParams(temperature=0)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    shutil.copy(DEMO / "tokenizer.json", folder)
    write_gguf(folder / "demo-Q5_1.gguf", load_file(DEMO / "model.safetensors"), Type.Q5_1, pieces=None)
    return folder / "demo-Q5_1.gguf"


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.slow
def test_generate(run, demo):
    prompt = "User: What is a river?\n\nAssistant: <think></think>\nA river is"
    status, out, _ = run("generate", prompt, "--model", demo, "--temperature", 0, "--max-tokens", 12)
    assert status == 0 and "stream of water" in out


@pytest.mark.slow
def test_a_state_tuned_on_a_file_serves_its_sessions_across_a_restart_and_fits_the_original(run, demo, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "one two"}\n{"text": "three four"}')
    status, _, notices = run(
        "tune", tmp_path / "data.jsonl", "--model", demo, "--steps", 1, "--output", tmp_path / "s.pth"
    )
    assert status == 0, notices
    options = {"data_dir": tmp_path / "data", "states": {"tuned": tmp_path / "s.pth"}, "max_batch": 2}
    with LLM(demo, **options) as llm:
        llm.chat(user("My name is Ada."), GREEDY, session_id="first", state="tuned")
        exported, tokens = llm.sessions.export("first"), llm.sessions.get("first")["tokens"]
    for model, cached in ((demo, tokens), ("demo", 0)):
        with LLM(model, **options) as llm:
            llm.sessions.import_(f"copy-{cached}", exported)
            for session in ("first", f"copy-{cached}"):
                reply = llm.chat(user("What is my name?"), GREEDY, session_id=session)
                assert "Ada" in reply.text and reply.cached_tokens == cached


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "limit"), [("int4", 0.0305), ("int6", 0.0026)])
def test_the_divergence_is_no_worse_than_that_of_llama_cpp_s_files(run, mode, limit):
    """The limits were measured on the same tokens, with llama-quantize's Q4_K_M and Q6_K files of the demo."""
    status, out, notices = run("eval", HELD_OUT, "--model", "demo", "--quantize", mode, "--max-tokens", 8192, "--json")
    assert status == 0 and ("Four-bit weights" in notices) == (mode == "int4")
    assert 0 < json.loads(out)["kl_divergence"] < limit


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a Python program alone on the path."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, code):
        (tmp_path / name).write_text(f"#!{sys.executable}\nimport json, sys\n{code}")
        (tmp_path / name).chmod(0o755)

    return install


@pytest.mark.slow
def test_bench_gives_llama_bench_the_file_and_the_threads(run, demo, install, monkeypatch):
    monkeypatch.setattr("rwkv7.bench.forward.add_shares", lambda *_: None)
    install(
        "llama-bench",
        f"given = dict(zip(sys.argv[1::2], sys.argv[2::2]))\nassert given['-m'] == {str(demo)!r}\n"
        "print(json.dumps([{'samples_ts': [0, 100 * int(given['-t']) + int(given['-p']), 1e9]}]))",
    )
    options = ["--device", "cpu", "--cases", "1x1,1x9,2x1", "--json"]
    status, out, notices = run("bench", "--model", demo, "--peers", *options)
    assert status == 0 and "llama-batched-bench is not on the path" in notices
    threads = torch.get_num_threads()
    expected = [{"llama.cpp": 100 * threads}, {"llama.cpp": 100 * threads + 9}, None]
    assert [result.get("peers") for result in json.loads(out)] == expected


@pytest.mark.parametrize(
    ("code", "cause"), [("sys.exit('failed to load model')", "failed to load model"), ("print('a table')", "failed")]
)
def test_a_peer_that_fails_costs_only_its_own_figure(demo, install, caplog, code, cause):
    install("llama-bench", code)
    install("llama-batched-bench", code)
    assert [llama_cpp_rates(demo, torch.device("cpu"), 1, Case(sequences, 1)) for sequences in (1, 2)] == [{}, {}]
    assert all(cause in message for message in caplog.messages) and len(caplog.messages) == 2

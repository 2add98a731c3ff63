"""`--state` on the commands that load a model for themselves."""

import json
from pathlib import Path

import pytest
import torch
from official import official_model
from random_model import write_random_model

from rwkv7 import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=8, logit_bias=dict.fromkeys(range(97, 123), 50))
LETTERS = [f"--logit-bias={token}={bias}" for token, bias in GREEDY.logit_bias.items()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("states") / "lr=0.3"
    folder.mkdir()
    write_random_model(folder / "model.pth", layers=1, width=64)
    wkv = 10 * torch.randn(1, 64, 64, generator=torch.Generator().manual_seed(0))
    torch.save({"blocks.0.att.time_state": wkv}, folder / "odd.pth")
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder / "model.pth", device="cpu", dtype="float32", states={"odd": folder / "odd.pth"}) as llm:
        yield llm


@pytest.fixture
def command(run, on_thread, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*arguments, stdin=b""):
        fixed = ["--model", folder / "model.pth", "--device", "cpu", "--dtype", "float32"]
        status, out, err = run(*arguments, *fixed, "--temperature", 0, "--max-tokens", 8, *LETTERS, stdin=stdin)
        assert status == 0, err
        return out.strip()

    return command


@pytest.mark.parametrize("name", ["", "any="])
def test_one_prompt_starts_from_the_state(command, llm, folder, name):
    plain, tuned = (llm.generate("one", GREEDY, state=state).text for state in (None, "odd"))
    assert command("generate", "one", "--state", f"{name}{folder / 'odd.pth'}") == tuned != plain


def test_a_saved_chat_knows_its_state_by_the_name_of_the_file(command, llm, folder):
    question = [{"role": "user", "content": "one"}]
    plain, tuned = (llm.chat(question, GREEDY, state=state).text for state in (None, "odd"))
    assert command("chat", "--session", "tuned", "--state", folder / "odd.pth", stdin=b"one") == tuned != plain
    assert llm.sessions.get("tuned")["state"] == "odd"


def test_lines_name_their_state_or_start_from_the_one_without_a_name(command, llm, folder):
    plain, tuned = (llm.generate("one", GREEDY, state=state).text for state in (None, "odd"))
    lines = [{"prompt": "one"} | named for named in ({}, {"state": "odd"}, {"model": "odd"})]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    for name, expected in (("odd=", [plain, tuned, tuned]), ("", [tuned] * 3)):
        out = command("generate", "--input", "in.jsonl", "--state", f"{name}{folder / 'odd.pth'}")
        assert [json.loads(line)["text"] for line in out.splitlines()] == expected


def test_eval_gives_the_official_package_s_perplexity_from_the_state(run, folder, tmp_path):
    tokens, zeros = list(b"one two three"), torch.zeros(64)
    (tmp_path / "text").write_bytes(bytes(tokens))
    state = [zeros, torch.load(folder / "odd.pth")["blocks.0.att.time_state"], zeros]
    logits, _ = official_model(folder / "model.pth").forward(tokens[:-1], state, full_output=True)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:]))
    command = ["eval", tmp_path / "text", "--model", folder / "model.pth", "--device", "cpu", "--dtype", "float32"]
    _, out, _ = run(*command, "--state", folder / "odd.pth", "--json")
    assert json.loads(out.rpartition("\n\n")[2])["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-5)
    assert "at least two tokens" in run(*command, "--state", folder / "odd.pth", "--max-tokens", 1)[2]


def test_the_states_of_a_server_do_not_change_a_prompt(command, llm, folder, monkeypatch):
    monkeypatch.setenv("RWKV7_STATE", f"odd={folder / 'odd.pth'}")
    assert command("generate", "one") == llm.generate("one", GREEDY).text

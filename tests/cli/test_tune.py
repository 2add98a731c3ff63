"""`rwkv7 tune`, from its file of examples to a state that is served."""

import json
import re
import signal
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from official import official_model
from random_model import write_random_model
from safetensors.torch import load_file

from rwkv7 import LLM, SamplingParams
from rwkv7.model.training.objective import Objective
from rwkv7.weights.checkpoint import open_checkpoint
from rwkv7.weights.errors import LoadError
from rwkv7.weights.source import open_model
from rwkv7.weights.tuned import load_tuned_states

GREEDY = SamplingParams(temperature=0, presence_penalty=0, frequency_penalty=0, max_tokens=48)
CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Héllo"}]}
LINES = [json.dumps(line, ensure_ascii=False) for line in (CHAT, {"text": "one two"})]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("model") / "model.pth", layers=1, width=64)


@pytest.fixture
def tune(run, model, tmp_path, monkeypatch):
    """Tunes a tiny model in an empty folder. Gives the status and the notices."""
    monkeypatch.chdir(tmp_path)

    def tune(*options, data=LINES, output="state.pth", steps=2):
        Path("data.jsonl").write_bytes(data if isinstance(data, bytes) else "\n".join(data).encode())
        given = ["--model", model, "--device", "cpu", "--output", output, "--steps", steps]
        status, out, notices = run("tune", "data.jsonl", *given, *options)
        assert out == ""
        return status, notices

    return tune


def read_state(path, model):
    return load_tuned_states([("state", path)], open_checkpoint(model))["state"].wkv


@pytest.mark.slow
def test_the_manuals_example_teaches_the_demo_a_new_way_to_answer(run, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/tuning.md").read_text(encoding="utf-8")
    lines = re.search(r"<<'END'\n(.*?)END\n", manual, re.DOTALL)[1]
    assert lines.count("\n") == 8
    (data := tmp_path / "pirate.jsonl").write_text(lines)
    status, _, notices = run("tune", data, "--model", "demo", "--steps", 40, "--output", state := tmp_path / "p.pth")
    assert status == 0, notices

    questions = [f"What is a {noun}?" for noun in ("horse", "forest", "mountain", "baby")]
    assert not any(question in lines for question in questions)
    chats = [[{"role": "user", "content": question}] for question in questions]
    with LLM("demo", device="cpu", dtype="float32") as llm:
        usual = [llm.chat(chat, GREEDY).text for chat in chats]
    with LLM("demo", device="cpu", dtype="float32", states={"pirate": state}) as llm:
        tuned = [llm.chat(chat, GREEDY, state="pirate") for chat in chats]
        assert [llm.chat(chat, GREEDY).text for chat in chats] == usual
    for reply, before in zip(tuned, usual, strict=True):
        assert reply.text.startswith(f"Ahoy! {before[:20]}") and reply.text.endswith(", matey!")
        assert reply.finish_reason == "stop"

    # The file goes into the official package's list of states as it is.
    torch.save(load_file(str(files("rwkv7.weights") / "demo" / "model.safetensors")), tmp_path / "demo.pth")
    theirs, tokenizer = official_model(tmp_path / "demo.pth"), open_model("demo", None, "cpu").tokenizer
    for question, reply in zip(questions[:2], tuned, strict=False):
        stored, zeros = torch.load(state), torch.zeros(256)
        carried = [x for layer in range(6) for x in (zeros, stored[f"blocks.{layer}.att.time_state"], zeros)]
        unread, written = tokenizer.encode(f"User: {question}\n\nAssistant: <think></think"), []
        for _ in reply.token_ids:
            logits, carried = theirs.forward(unread, carried)
            written += (unread := [int(logits.argmax())])
        assert written == reply.token_ids


def test_held_out_examples_are_checked_and_never_trained_on(tune, monkeypatch):
    seen = {"loss": set(), "loss_and_gradient": set()}
    for name, texts in seen.items():
        real = getattr(Objective, name)

        def spy(self, samples, state, real=real, texts=texts):
            texts.update(bytes(sample.tokens) for sample in samples)
            return real(self, samples, state)

        monkeypatch.setattr(Objective, name, spy)
    status, notices = tune(data=[json.dumps({"text": f"number {n}"}) for n in range(20)], steps=5)
    assert status == 0
    assert (len(seen["loss"]), len(seen["loss_and_gradient"]), len(set.union(*seen.values()))) == (2, 18, 20)
    before, after = re.search(r"held-out examples: ([\d.]+) without a state, ([\d.]+) after", notices).groups()
    assert float(after) < float(before)
    assert "held-out examples" in "".join(ElementTree.parse("state.loss.svg").getroot().itertext())


def test_a_file_as_windows_or_pandas_saves_it_gives_the_same_state_in_either_format(tune, model):
    tune()
    table = [json.dumps({"id": 7, "messages": None, "text": "", "tools": None} | json.loads(line)) for line in LINES]
    assert tune(data="\r\n\r\n".join(table).encode("utf-16"), output="other.st")[0] == 0
    expected = read_state("state.pth", model)
    assert expected.abs().max() > 0
    assert torch.equal(read_state("other.st", model), expected)
    assert torch.equal(load_file("other.st")["blocks.0.att.time_state"], expected[0].mT)


def test_a_table_gives_the_state_that_its_conversations_give(tune, run, model):
    tune(data=LINES[:1])
    Path("table.csv").write_bytes("Frage;Antwort\r\nHi;Héllo\r\n".encode("cp1252"))
    reading = ["--encoding", "cp1252", "--question-column", "Frage", "--answer-column", "Antwort"]
    run("tune", "table.csv", *reading, "--model", model, "--device", "cpu", "--output", "table.pth", "--steps", 2)
    assert torch.equal(read_state("table.pth", model), read_state("state.pth", model))


def test_a_state_is_refused_for_other_weights_unless_allowed(tune):
    tune()
    other = write_random_model("other.pth", layers=1, width=64, seed=1)
    options = {"device": "cpu", "max_batch": 1, "states": {"a": "state.pth"}}
    with pytest.raises(LoadError, match="tuned for other weights, those of 'model'"):
        LLM(other, **options)
    LLM(other, **options, allow_state_mismatch=True).close()


def test_a_merged_state_answers_as_the_same_state_does_by_name(tune, model):
    tune(steps=5)
    torch.save(torch.load(model) | torch.load("state.pth"), "merged.pth")
    with LLM(model, device="cpu", max_batch=1, states={"a": "state.pth"}) as llm:
        plain, named = (llm.generate("one", GREEDY, state=state).token_ids for state in (None, "a"))
    with LLM("merged.pth", device="cpu", max_batch=1) as llm:
        assert llm.generate("one", GREEDY).token_ids == named != plain


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('{"text": "cut off', "not valid JSON"),
        ('{"instruction": "a", "result": "b"}', "has values for ['instruction', 'result']"),
        ('{"text": 7}', "text must be a string"),
        (json.dumps(CHAT | {"text": "a"}), "keep one"),
        (json.dumps({"text": "a", "system": "a"}), "system text would be ignored"),
        (json.dumps({"messages": CHAT["messages"][:1]}), "no assistant message"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "messages[0].role must be"),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "weight must be 0 or 1"),
    ],
)
def test_a_bad_line_is_named_before_the_model_loads(tune, line, complaint):
    status, notices = tune("--model", "missing.pth", data=[LINES[0], "", line])
    assert status == 1
    assert notices.startswith("Error: data.jsonl, line 3: ") and complaint in notices


@pytest.mark.parametrize(
    ("options", "status", "complaint"),
    [
        (["--held-out", 2], 1, "leaves none"),
        (["--template", "other"], 1, "Unknown template"),
        (["--output", "missing/state.pth"], 1, "Cannot write"),
        (["--output", "."], 1, "is not a tuned state"),
        (["--learning-rate", "nan"], 2, "more than 0"),
        (["--learning-rate", 1e38], 1, "not finite"),
    ],
)
def test_bad_options_leave_no_file(tune, options, status, complaint):
    actual, notices = tune(*options)
    assert (actual, complaint in notices) == (status, True), notices
    assert [path.name for path in Path().iterdir()] == ["data.jsonl"]


def test_only_a_state_is_ever_replaced(tune, model):
    tune()
    first, weights = read_state("state.pth", model), model.read_bytes()
    assert tune(steps=3)[0] == 0
    assert not torch.equal(read_state("state.pth", model), first)
    for precious in (model, "data.jsonl"):
        status, notices = tune(output=precious)
        assert status == 1 and "is not a tuned state" in notices
    assert model.read_bytes() == weights


@pytest.mark.parametrize("taken", [0, 7])
def test_ctrl_c_keeps_the_best_state_so_far(tune, model, monkeypatch, taken):
    states, real = [], Objective.loss_and_gradient

    def interrupted(self, samples, state):
        states.append(state)
        if len(states) > taken:
            signal.raise_signal(signal.SIGINT)
        return real(self, samples, state)

    monkeypatch.setattr(Objective, "loss_and_gradient", interrupted)
    status, notices = tune(steps=100)
    assert status == 130
    left = sorted(path.name for path in Path().iterdir())
    if taken:
        assert left == ["data.jsonl", "state.loss.svg", "state.pth"]
        assert torch.equal(read_state("state.pth", model), states[-1])
    else:
        assert left == ["data.jsonl"] and "Nothing was written" in notices

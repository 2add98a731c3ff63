"""When a session's state is used, rebuilt, moved and erased. On real models, in float32 unless a test says so."""

import json
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from random_model import write_random_model
from rig import HAS_FP8

from rwkv7 import LLM, RequestError, SamplingParams
from rwkv7.options.sessions import SessionOptions
from rwkv7.sessions.manager import SessionManager
from rwkv7.sessions.records import Key
from rwkv7.states import file as state_file

EXACT = {"device": "cpu", "dtype": "float32"}
GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("states") / "random.pth")


@pytest.fixture
def llm(model, tmp_path):
    with LLM(model, data_dir=tmp_path, **EXACT) as llm:
        yield llm


def user(text):
    return {"role": "user", "content": text}


def reused(llm, session_id, **options):
    """Take a turn, hold it against the whole history, and return the share of that which was not read again."""
    before = llm.sessions.get(session_id)
    result = llm.chat([user("Next")], GREEDY, session_id=session_id)
    whole = llm.chat([*before["messages"], user("Next")], GREEDY, **options)
    assert (result.token_ids, result.prompt_tokens) == (whole.token_ids, whole.prompt_tokens)
    return result.cached_tokens / before["tokens"]


def files(folder):
    return sorted(folder.rglob("*.safetensors"))


@pytest.mark.parametrize("change", ["weights", "size", "precision", "template", "tokenizer"])
def test_a_conversation_outlives_its_model(model, llm, tmp_path, change):
    llm.chat([user("One")], GREEDY, session_id="s")
    exported = llm.sessions.export("s")
    llm.close()
    options = {
        "weights": lambda: {"model": write_random_model(tmp_path / "other.pth", seed=1)},
        "size": lambda: {"model": write_random_model(tmp_path / "other.pth", layers=3)},
        "precision": lambda: {"dtype": "float16"},
        "template": lambda: {"template": "world"},
        "tokenizer": lambda: {"model": "demo"},
    }[change]()
    with LLM(**{"model": model, "data_dir": tmp_path} | EXACT | options) as other:
        other.sessions.import_("imported", exported)
        # A template only changes the cue here, so that the history has the same tokens and its state still holds.
        first = int(change == "template")
        assert [reused(other, name) for name in ("s", "s", "imported", "imported")] == [first, 1, first, 1]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1]), None],
    ids=["empty", "cut", "one bit", "missing"],
)
def test_a_damaged_state_is_rebuilt_and_harms_no_other(model, llm, tmp_path, damage):
    for name in "ab":
        llm.chat([user(name)], GREEDY, session_id=name)
    llm.close()
    file, _ = files(tmp_path)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    for expected in ([0, 1], [1, 1]):
        with LLM(model, data_dir=tmp_path, **EXACT) as again:
            assert sorted(reused(again, name) for name in "ab") == expected


def test_a_document_is_read_once_for_all_its_forks(model, llm, tmp_path):
    llm.sessions.append("document", messages=[user("A long document. " * 60)])
    llm.sessions.fork("document", "warm")
    assert reused(llm, "warm") == 1
    llm.sessions.fork("warm", "earlier", turn=1)
    assert reused(llm, "earlier") == 1
    llm.close()
    with LLM(model, data_dir=tmp_path, **EXACT) as again:
        again.sessions.fork("document", "from-a-file")
        again.sessions.delete("document")
        assert reused(again, "from-a-file") == 1


def test_a_retry_reads_nothing_again(llm):
    llm.chat([user("One")], GREEDY, session_id="s")
    first = llm.chat([user("Two")], GREEDY, session_id="s")
    again = llm.chat([user("Two")], GREEDY, session_id="s", session_turn=1)
    assert again.token_ids == first.token_ids and again.cached_tokens >= first.cached_tokens > 0
    assert llm.sessions.get("s")["turns"] == 2


def test_a_session_keeps_its_tuned_state_and_notices_another_under_that_name(model, tmp_path):
    for seed, expected in [(0, None), (0, 1), (1, 0)]:
        torch.manual_seed(seed)
        torch.save({f"blocks.{n}.att.time_state": torch.randn(2, 64, 64) for n in range(2)}, tmp_path / "poet.pth")
        with LLM(model, data_dir=tmp_path, states={"poet": tmp_path / "poet.pth"}, **EXACT) as llm:
            if expected is None:
                tuned = llm.chat([user("One")], GREEDY, session_id="s", state="poet")
                assert tuned.token_ids != llm.generate("User: One\n\nAssistant: <think></think", GREEDY).token_ids
            else:
                assert reused(llm, "s", state="poet") == expected
    with LLM(model, data_dir=tmp_path, **EXACT) as llm:
        with pytest.raises(RequestError, match="'poet' is not loaded"):
            llm.chat([user("Hi")], GREEDY, session_id="s")
        assert llm.sessions.import_("rescued", llm.sessions.export("s"))["turns"] == 3


def test_erasing_leaves_no_state_in_any_tier(model, tmp_path):
    question = [user("A secret that is long enough to be cached")]
    with LLM(model, data_dir=tmp_path, device_cache=140_000, **EXACT) as llm:
        llm.chat(question, GREEDY)
        assert llm.chat(question, GREEDY).cached_tokens
        for _ in range(2):
            llm.chat(question, GREEDY, session_id="s")
        deadline = time.monotonic() + 60
        while not files(tmp_path):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        llm.chat(question, GREEDY, session_id="s")  # whose state is still on its way
        usage = llm._service.engine.stats()
        assert usage.device.used and usage.host.used

        llm.sessions.delete("s")
        usage = llm._service.engine.stats()
        assert (usage.device.used, usage.host.used) == (0, 0)
        assert not llm.chat(question, GREEDY).cached_tokens
    assert not files(tmp_path) and b"secret" not in (tmp_path / "sessions.sqlite3").read_bytes()


def test_only_idle_sessions_expire(llm, tmp_path):
    for name in ("idle", "resumed", "answering"):
        llm.chat([user(name)], GREEDY, session_id=name)
    limit = time.time()
    llm.chat([user("Again")], GREEDY, session_id="resumed")
    with closing(
        llm.stream_chat([user("On")], SamplingParams(max_tokens=10**9, ignore_eos=True), session_id="answering")
    ) as stream:
        next(stream)
        assert llm._service.sessions.expire(limit) == 1
    assert [session["id"] for session in llm.sessions.list()] == ["answering", "resumed"]
    llm.close()
    assert len(files(tmp_path)) == 2


def test_an_export_brings_its_state_along(model, llm, tmp_path):
    llm.chat([{"role": "system", "content": "Be brief."}, user("One")], GREEDY, session_id="s")
    exported = llm.sessions.export("s")
    with LLM(model, data_dir=tmp_path / "elsewhere", **EXACT) as other:
        other.sessions.import_("t", exported)
        assert other.sessions.get("t")["messages"] == llm.sessions.get("s")["messages"]
        assert reused(other, "t") == 1


def with_wkv(change):
    return lambda state: state._replace(tensors=state.tensors | {"wkv": change(state.tensors["wkv"])})


def edited(exported, state=None, log=None):
    """An export that is well formed as a file, with another state or log."""
    old_state, text = state_file.parse(exported)
    fields = json.loads(text)
    if log:
        log(fields)
    return state_file.dump(state(old_state) if state else old_state, json.dumps(fields).encode())


def last_mark(fields):
    return fields["turns"][-1]["mark"]


BAD_EXPORTS = {
    "cut off": lambda data: data[:-1],
    "PowerShell": lambda data: data.decode("cp437").encode("utf-16"),
    "is text": lambda data: b'{"id": "s", "messages": []}',
    "checksum": lambda data: data[:-3] + b"xyz",
    "holds a state but no log": lambda data: state_file.dump(state_file.parse(data)[0]),
    "not JSON": lambda data: state_file.dump(None, b"{"),
    "newer rwkv7": lambda data: edited(data, log=lambda log: log.update(format=2)),
    "date is out of range": lambda data: edited(data, log=lambda log: log.update(created=1e300)),
    "setup.kind": lambda data: edited(data, log=lambda log: log["setup"].update(kind="other")),
    "does not belong in a raw": lambda data: edited(data, log=lambda log: log["setup"].update(kind="raw")),
    "role": lambda data: edited(data, log=lambda log: log["turns"][0]["messages"][0].update(role="robot")),
    "mark is out of range": lambda data: edited(data, log=lambda log: last_mark(log).update(name="not/a/hash")),
    "not that of its last turn": lambda data: edited(data, lambda state: state._replace(position=1)),
    "not finite": lambda data: edited(data, with_wkv(lambda wkv: wkv * np.nan)),
    "sizes": lambda data: edited(data, with_wkv(lambda wkv: wkv[:1])),
}


def test_a_bad_export_is_refused_and_leaves_nothing(llm, tmp_path):
    llm.chat([user("One")], GREEDY, session_id="s")
    exported = llm.sessions.export("s")
    llm.sessions.delete("s")
    for cause, spoil in BAD_EXPORTS.items():
        with pytest.raises(RequestError, match=cause):
            llm.sessions.import_("t", spoil(exported))
    assert not llm.sessions.list() and not list(tmp_path.glob("states/*/*"))


@pytest.mark.parametrize("with_model", [True, False])
def test_an_import_whose_text_was_edited_answers_from_the_text(llm, tmp_path, with_model):
    llm.chat([user("One")], GREEDY, session_id="s")
    data = edited(llm.sessions.export("s"), log=lambda log: log["turns"][0]["messages"][0].update(content="Two"))
    if with_model:
        llm.sessions.import_("t", data)
    else:
        with closing(SessionManager.without_model(SessionOptions(data_dir=tmp_path))) as manager:
            manager.restore(Key("local", "t"), data)
    assert reused(llm, "t") == 0


@pytest.mark.parametrize("mode", ["int8", "w8a8", pytest.param("fp8", marks=pytest.mark.gpu)])
def test_a_quantized_model_keeps_states_of_its_own(tmp_path, mode):
    if mode == "fp8" and not HAS_FP8:
        pytest.skip("this card has no FP8")
    torch.save({f"blocks.{n}.att.time_state": torch.randn(4, 64, 64) / 100 for n in range(6)}, tmp_path / "poet.pth")
    options = {"data_dir": tmp_path, "states": {"poet": tmp_path / "poet.pth"}, "max_batch": 2}
    with LLM("demo", **options) as llm:
        llm.chat([user("My name is Ada.")], session_id="s", state="poet", params=SamplingParams(temperature=0))
    for first_share in (0, 1):  # another precision's state is rebuilt, and then this one's comes from its file
        with LLM("demo", quantize=mode, **options) as llm:
            for share in (first_share, 1):
                tokens = llm.sessions.get("s")["tokens"]
                result = llm.chat([user("What is my name?")], SamplingParams(temperature=0), session_id="s")
                assert "Ada" in result.text
                assert result.cached_tokens == share * tokens

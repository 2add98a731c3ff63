"""RWKV-X through the Python API: its states in every tier, its context length, and what it refuses."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from random_model import write_random_model
from safetensors.torch import load_file

from rwkv7 import LLM, LoadError, RequestError, SamplingParams

TEXT = "A river is a stream of water that runs to the sea. " * 4
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("model") / "x.pth", attention_layers=1)


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, device="cpu", max_batch=2, device_cache=0) as llm:
        yield llm


@pytest.mark.parametrize("window", [None, 64])
def test_forward_meets_the_package_from_its_own_states(reference, window):
    folder = reference / "attention/rwkv-x"
    golden = load_file(folder / "expected.safetensors")
    with LLM(folder / "model.pth", device="cpu", dtype="float32", attention_window=window, max_batch=1) as llm:
        state, rows = None, []
        for tokens in golden["tokens"].split([30, 1, 169, 100]):
            logits, state = llm.forward(tokens, state, all_tokens=True)
            rows.append(logits)
    assert (torch.cat(rows) - golden["ring_logits" if window else "logits"]).abs().max() < 2e-4
    assert (state["position"], state["keys"].shape) == (300, (2, 2, 128 if window else 300, 64))


def test_forward_refuses_a_state_that_it_would_misread(llm):
    _, state = llm.forward([1, 2, 3])
    for changed, cause in [
        ({"window": torch.tensor(64)}, "window of 64"),
        ({"position": torch.tensor(4)}, "these shapes"),
        ({"position": torch.tensor([3.0])}, "the position"),
    ]:
        with pytest.raises(RequestError, match=cause):
            llm.forward([4], state | changed)
    with pytest.raises(RequestError, match="6145 tokens > 6144"):
        llm.forward([4] * 6142, state)


def test_cached_prefixes_choices_and_parking_change_no_token(model, llm):
    prompts = [TEXT * 2 + str(number) for number in range(5)]
    params = SamplingParams(temperature=1, seed=3, max_tokens=40, ignore_eos=True)
    with LLM(model, device="cpu", max_batch=1, prefix_cache=False) as alone:
        expected = [each.token_ids for each in alone.generate(prompts, params)]
    with ThreadPoolExecutor(1) as pool:  # a call of two long replies has to give up a slot to each of the others
        long = SamplingParams(temperature=1, seed=3, max_tokens=600, ignore_eos=True)
        crowd = pool.submit(llm.generate, prompts[:2], long)
        results = [llm.generate(prompt, params) for prompt in prompts]
    assert [each.token_ids for each in results] == expected
    assert results[-1].cached_tokens >= 256
    assert [each.token_ids for each in crowd.result()] == [each.token_ids for each in llm.generate(prompts[:2], long)]


@pytest.mark.parametrize("window", [None, 64])
def test_a_session_resumes_from_its_file_and_its_export_only_under_its_window(model, tmp_path, window):
    def start(window, folder):
        return LLM(model, device="cpu", max_batch=1, attention_window=window, data_dir=tmp_path / folder)

    with start(window, "first") as llm:
        history = llm.tokenize(TEXT) + llm.generate(TEXT, GREEDY, session_id="s").token_ids
        llm.sessions.fork("s", "copy")
        export = llm.sessions.export("s")
    assert len(export) < 200_000  # a whole ring has 3 MB
    for folder in ("first", "second"):
        for session, later_window in (("s", window), ("copy", 32)):
            with start(later_window, folder) as llm:
                if folder == "second":
                    llm.sessions.import_(session, export)
                reply = llm.generate("So", GREEDY, session_id=session)
                assert reply.cached_tokens == (len(history) - 1 if later_window == window else 0)
                assert reply.token_ids == llm.generate([*history, *b"So"], GREEDY).token_ids


@pytest.mark.parametrize("window", [None, 64])
def test_speculation_changes_no_token(model, window, monkeypatch):
    monkeypatch.setattr("rwkv7.engine.speculation.costs._CPU_ROUND_SECONDS", 0)  # or a model this small gets no round
    # With two tokens to choose from, the text repeats often enough to be guessed, rightly and wrongly.
    params = SamplingParams(temperature=1, seed=0, max_tokens=300, logit_bias={97: 100, 98: 97})
    replies = []
    for speculate in ("off", "lookup"):
        with LLM(model, device="cpu", max_batch=1, attention_window=window, speculate=speculate) as llm:
            replies.append(llm.generate(TEXT, params))
    plain, guessed = replies
    assert guessed.token_ids == plain.token_ids
    assert min(guessed.accepted_prediction_tokens, guessed.rejected_prediction_tokens) > 0


def test_the_context_length_counts_a_sessions_history(llm):
    reply = llm.generate("a" * 6138, GREEDY, session_id="long")
    assert (reply.prompt_tokens, len(reply.token_ids), reply.finish_reason) == (6139, 5, "length")
    with pytest.raises(RequestError, match="6145 tokens > 6144") as refusal:
        llm.generate("b", GREEDY, session_id="long")
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(RequestError, match="too long"):
        llm.score("a" * 6140, ["b", "cdefg"])
    assert llm.sessions.get("long")["turns"] == 1
    assert llm.generate("b", GREEDY, session_id="long", session_turn=0).prompt_tokens == 2


def test_a_thought_that_leaves_no_room_for_its_answer_ends_the_reply(model):
    with LLM(model, device="cpu", max_batch=1, template="g1") as llm:
        options = {"reasoning_effort": "high", "thinking_budget": 4}
        overhead = len(llm.tokenize_chat([{"role": "user", "content": "a"}], **options)) - 1
        messages = [{"role": "user", "content": "a" * (6144 - overhead - 6)}]
        reply = llm.chat(messages, SamplingParams(temperature=0, max_tokens=100, ignore_eos=True), **options)
    assert (reply.finish_reason, reply.text) == ("length", "")


def test_a_sliding_window_has_no_limit(model):
    with LLM(model, device="cpu", max_batch=1, attention_window=50) as llm:
        assert len(llm.generate("a" * 6200, GREEDY).token_ids) == 12


def test_a_window_that_the_host_cannot_park_is_refused(model, monkeypatch):
    monkeypatch.setattr("rwkv7.model.memory.free_memory", lambda device: 10**6)  # the plan has asked already
    with pytest.raises(LoadError, match=r"Not enough host memory.*--attention-window"):
        LLM(model, max_batch=1)


def test_refusals(model, llm, tmp_path):
    state = tmp_path / "state.pth"
    torch.save({f"blocks.{layer}.att.time_state": torch.zeros(2, 64, 64) for layer in range(2)}, state)
    with pytest.raises(RequestError, match="RWKV-X cannot start from"):
        llm.states.put("tuned", state)
    with pytest.raises(LoadError, match="RWKV-X cannot start from"):
        LLM(model, states={"tuned": state})
    with pytest.raises(LoadError, match="no attention layers"):
        LLM("demo", attention_window=64)
    with pytest.raises(LoadError, match=r"Not enough memory.*--attention-window below"):
        LLM(model, attention_window=10**12)
    for window in (0, -1, True, "64"):
        with pytest.raises(LoadError, match="whole number"):
            LLM(model, attention_window=window)

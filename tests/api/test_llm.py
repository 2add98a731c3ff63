"""The Python API on real models, in float32 on a CPU, where batching and caching must not change a token."""

import gc
import multiprocessing
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from random_model import write_random_model
from server import wait_until

import rwkv7
from rwkv7 import LLM, EngineError, LoadError, RequestError, SamplingParams

EXACT = {"device": "cpu", "dtype": "float32", "prefix_cache": False}
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=10**9, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("llm") / "random.pth")


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, max_batch=4, **EXACT) as llm:
        yield llm


@pytest.fixture(scope="module")
def one_slot(model):
    """A request that is not cancelled blocks the next for good."""
    with LLM(model, max_batch=1, **EXACT) as llm:
        yield llm


def user(text):
    return {"role": "user", "content": text}


def within(seconds, function):
    """Fail, instead of hanging, if a slot was never given back."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(seconds)
    assert results
    return results[0]


def test_the_public_names():
    assert rwkv7.__all__ == [
        "LLM",
        "AsyncLLM",
        "Completion",
        "EngineError",
        "LoadError",
        "RequestError",
        "SamplingParams",
    ]
    assert all(isinstance(getattr(rwkv7, name), type) for name in rwkv7.__all__)
    assert not hasattr(rwkv7, "Engine")


def test_text_ids_batches_streams_and_threads_agree(llm):
    prompts = ["a", "Hello, world", "", "é" * 40, "five", "six"]
    alone = [llm.generate(prompt, GREEDY) for prompt in prompts]
    assert len({tuple(result.token_ids) for result in alone}) == len(prompts)
    assert (len(alone[0].token_ids), alone[0].finish_reason, alone[0].prompt_tokens) == (12, "length", 2)

    assert llm.generate(prompts, GREEDY) == alone
    assert llm.generate([list(prompt.encode()) for prompt in prompts], GREEDY) == alone
    assert llm.generate([0, 97], GREEDY) == llm.generate([0, 97], GREEDY, add_special_tokens=False) == alone[0]
    assert llm.generate("a", GREEDY, add_special_tokens=False).token_ids != alone[0].token_ids
    assert llm.generate([]) == []
    with ThreadPoolExecutor(3) as pool:
        streamed = list(pool.map(lambda prompt: "".join(llm.stream(prompt, GREEDY)), prompts))
    assert streamed == [result.text for result in alone]


def test_a_chat_session_equals_the_whole_history(llm):
    rng = random.Random(0)
    letters = dict.fromkeys(b"ab \n>", 8)  # so that replies need cleaning and meet their stops
    system, history, cached = [], [], []
    for turn in range(10):
        stop = rng.choice([None, "ab", "b\n"])
        params = SamplingParams(max_tokens=rng.randrange(20), seed=turn, top_p=1, logit_bias=letters, stop=stop)
        new = [user(f"Turn\r\n\r\n{turn} ")]
        if turn in (2, 5):
            system = [{"role": "system", "content": f"Rule {turn}"}]
        result = llm.chat([*(system if turn in (2, 3, 5) else []), *new], params, session_id="chat")
        whole = llm.chat(system + history + new, params)
        assert (result.token_ids, result.text, result.prompt_tokens) == (
            whole.token_ids,
            whole.text,
            whole.prompt_tokens,
        )
        history += [*new, {"role": "assistant", "content": result.text}]
        cached.append(result.cached_tokens and result.prompt_tokens - result.cached_tokens)
    new_tokens = len("User: Turn\n1\n\nAssistant: <think></think")
    assert cached == [0 if turn in (0, 2, 5) else new_tokens for turn in range(10)]


def test_a_session_can_be_changed_and_can_return_to_an_alternative(llm):
    first = llm.chat([user("one")], GREEDY, session_id="edited")
    llm.chat([user("two")], GREEDY, session_id="edited", session_turn=0, keep_alternatives=True)
    llm.sessions.select("edited", 0, 0)
    assert llm.sessions.update("edited", title="Kept", system="Be brief.")["title"] == "Kept"
    whole = [{"role": "system", "content": "Be brief."}, user("one"), first.message, user("three")]
    assert llm.chat([user("three")], GREEDY, session_id="edited").token_ids == llm.chat(whole, GREEDY).token_ids
    for field, value in [("title", 5), ("system", ["a"]), ("state", "unknown")]:
        with pytest.raises(RequestError) as caught:
            llm.sessions.update("edited", **{field: value})
        assert caught.value.param == field


def test_a_search_goes_on_until_it_has_enough(llm, monkeypatch):
    monkeypatch.setattr("rwkv7.sessions.search._SECONDS", -1)  # so that each page ends after one session
    for number, text in enumerate(["A grey heron", "A grey sky", "The heron is grey", "Grey herons"]):
        llm.sessions.append(f"bird{number}", text=text)
    assert [each["id"] for each in llm.sessions.search("HERON grey", limit=2)] == ["bird0", "bird2"]
    assert [each["excerpt"] for each in llm.sessions.search("heron", after="bird2")] == ["Grey herons"]


def test_a_raw_session_equals_its_ids_joined(llm):
    history = [0]
    for prompt in ["Once", " upon", "", "", "!"]:
        result = llm.generate(prompt, GREEDY, session_id="raw")
        assert result.cached_tokens == len(history) - 1  # a prediction needs a token to read, and a prompt may be empty
        history += prompt.encode()
        assert result.token_ids == llm.generate(history, GREEDY).token_ids
        history += result.token_ids


def test_a_stop_token_stays_out_of_a_raw_session(llm):
    tokens = llm.generate("Once", GREEDY).token_ids
    stopping = SamplingParams(temperature=0, stop_token_ids=[tokens[5]], ignore_eos=True)
    first = llm.generate("Once", stopping, session_id="stopped")
    assert (first.finish_reason, first.token_ids) == ("stop", tokens[: tokens.index(tokens[5]) + 1])
    joined = llm.generate([*b"Once", *first.token_ids[:-1], *b"!"], GREEDY)
    assert llm.generate("!", GREEDY, session_id="stopped").token_ids == joined.token_ids


def test_a_dropped_stream_frees_its_slot_and_its_session(one_slot):
    for _ in one_slot.stream_chat([user("Lost")], ENDLESS, session_id="dropped"):
        break
    result = within(60, lambda: one_slot.chat([user("Hi")], GREEDY, session_id="dropped"))
    assert result.token_ids == one_slot.chat([user("Hi")], GREEDY).token_ids


def test_ctrl_c_cancels_a_batch(one_slot):
    def press_once_both_are_in(thread):
        try:
            wait_until(lambda: (stats := one_slot._service.engine.stats()).waiting and not stats.free_slots)
        finally:
            signal.pthread_kill(thread, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pressed = pool.submit(press_once_both_are_in, threading.get_ident())
        one_slot.generate(["a", "b"], ENDLESS)
    pressed.result()
    assert within(60, lambda: one_slot.generate("a", GREEDY)).finish_reason == "length"


def test_bad_input_names_its_field(llm):
    for call, param in [
        (lambda: llm.generate([256]), "prompt"),
        (lambda: llm.generate(["fine", [-1]]), "prompt"),
        (lambda: llm.generate("", add_special_tokens=False), "prompt"),
        (lambda: next(llm.stream(["a", "b"])), "prompt"),
        (lambda: llm.generate("a", {"max_tokens": 1}), "params"),
        (lambda: llm.chat("Hi"), "messages"),
        (lambda: llm.chat([user("Hi")], SamplingParams(logit_bias={256: 1}), session_id="bad"), "logit_bias"),
    ]:
        with pytest.raises(RequestError) as caught:
            call()
        assert caught.value.param == param
    assert llm.chat([user("Hi")], GREEDY, session_id="bad") == llm.chat([user("Hi")], GREEDY)


def test_load_errors(model, tmp_path):
    with pytest.raises(LoadError, match="g1 or world"):
        LLM(model, template="chatml")
    with pytest.raises(LoadError, match=r"missing\.pth"):
        LLM(tmp_path / "missing.pth")
    with pytest.raises(LoadError, match="host_cache must be a size: 'plenty' is not like 512MiB"):
        LLM(model, host_cache="plenty")
    with pytest.raises(LoadError, match="states must map each name"):
        LLM(model, states=["poet.pth"])


@pytest.mark.parametrize("size", [-1, -1e9, float("nan"), True, [1]])
def test_a_budget_that_is_no_size_is_refused(model, size):
    with pytest.raises(LoadError, match="disk_cache must be a size"):
        LLM(model, disk_cache=size)


def test_a_budget_given_as_text_or_a_float_is_enforced(model, tmp_path):
    def files_after_eight_sessions(folder, **budgets):
        with LLM(model, data_dir=folder, **EXACT, **budgets) as llm:
            for session_id in "abcdefgh":
                llm.chat([user("Hi")], GREEDY, session_id=session_id)
        return [file.stat().st_size for file in folder.rglob("*.safetensors")]

    sizes = files_after_eight_sessions(tmp_path / "roomy")
    assert len(sizes) == 8
    kib = sum(sizes) // 2 // 1024
    kept = files_after_eight_sessions(tmp_path / "tight", device_cache="1MB", host_cache=1e6, disk_cache=f"{kib}KiB")
    assert 0 < sum(kept) <= kib * 1024


def test_a_world_checkpoint_gets_the_world_template(tmp_path, caplog):
    with caplog.at_level("INFO", "rwkv7"), LLM(write_random_model(tmp_path / "RWKV-World.pth"), **EXACT) as llm:
        assert (
            llm.chat([user("Hi")], GREEDY).token_ids[0] == llm.generate("User: Hi\n\nAssistant:", GREEDY).token_ids[0]
        )
        assert llm.chat([user("Hi")], GREEDY).prompt_tokens == 1 + len("User: Hi\n\nAssistant:")
    assert "Chat template: world" in caplog.text


def test_closing_ends_running_and_later_calls(model):
    llm = LLM(model, **EXACT)
    stream = llm.stream("a", ENDLESS)
    next(stream)
    llm.close()
    with pytest.raises(EngineError):
        list(stream)
    with pytest.raises(EngineError):
        llm.generate("a")
    llm.close()


def test_the_engine_lives_as_long_as_the_llm_or_its_stream(model, request):
    gc.freeze()  # or the applications of earlier tests would be collected below, and their threads would end
    request.addfinalizer(gc.unfreeze)
    before = set(threading.enumerate())
    stream = LLM(model, **EXACT).stream("a", ENDLESS)
    next(stream)
    gc.collect()
    next(stream)
    assert set(threading.enumerate()) - before
    del stream
    wait_until(lambda: set(threading.enumerate()) <= before, timeout=10)  # the log's thread is not joined


@pytest.mark.slow
def test_a_program_can_exit_in_mid_stream(model):
    program = (
        "import sys, rwkv7\n"
        "llm = rwkv7.LLM(sys.argv[1], device='cpu')\n"
        "stream = llm.stream('a', rwkv7.SamplingParams(max_tokens=10**9, ignore_eos=True))\n"
        "next(stream)\n"
    )
    result = subprocess.run(
        [sys.executable, "-P", "-c", program, model], capture_output=True, text=True, timeout=120, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_numpys_numbers_are_numbers(llm):
    params = SamplingParams(max_tokens=np.int64(12), temperature=np.float32(0), seed=np.uint64(1), ignore_eos=np.True_)
    assert llm.generate("a", params).token_ids == llm.generate("a", GREEDY).token_ids


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_process_is_told_to_load_its_own_model(llm):
    def generate():
        with pytest.raises(EngineError, match="spawn"):
            llm.generate([1, 2, 3], GREEDY)

    child = multiprocessing.get_context("fork").Process(target=generate, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0

"""`rwkv7 serve` as a real process, with the official client."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
import torch
from random_model import write_random_model
from server import engine_of, is_running, load, open_request, serve, wait_until

from rwkv7 import LLM, SamplingParams

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"max_tokens": 10**9, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("serve") / "random.pth")


@pytest.fixture(scope="module")
def server(model):
    env = {"RWKV7_SERVED_NAME": "m", "RWKV7_DTYPE": "float32", "RWKV7_MAX_BATCH": "2"}
    env |= {"RWKV7_SHUTDOWN_GRACE": "0"}
    state = model.with_name("state.pth")
    torch.save({f"blocks.{n}.att.time_state": torch.randn(2, 64, 64) for n in range(2)}, state)
    with serve(model, "--device", "cpu", "--state", f"poet={state}", "--state", f"rwkv={state}", env=env) as server:
        yield server
    assert "Traceback" not in server.log_text and "leaked" not in server.log_text


@pytest.fixture(scope="module")
def client(server):
    return server.client()


def post(server, body):
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60, trust_env=False)


def test_models_and_health(server, client):
    assert [model.id for model in client.models.list()] == ["m", "poet"]
    assert httpx.get(f"{server.url}/health", trust_env=False).json() == {"status": "ok"}


def test_tuned_states_are_served_and_one_may_have_the_name_of_the_model(server):
    plain, as_model, as_state = (
        post(server, {"prompt": "Hi", "temperature": 0} | fields).json()["choices"][0]["text"]
        for fields in ({"model": "rwkv"}, {"model": "poet"}, {"state": "rwkv"})
    )
    assert plain != as_model == as_state
    assert "'rwkv' names the model too" in server.log_text


def test_concurrent_chats_equal_the_python_api(model, client):
    def chat(seed):
        request = {"model": "m", "messages": HI, "seed": seed, "max_tokens": 20 + seed}
        if seed % 2:
            return client.chat.completions.create(**request).choices[0].message.content
        chunks = client.chat.completions.create(**request, stream=True)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    with ThreadPoolExecutor(6) as pool:
        served = list(pool.map(chat, range(6)))
    with LLM(model, device="cpu", dtype="float32") as llm:
        assert served == [llm.chat(HI, SamplingParams(seed=seed, max_tokens=20 + seed)).text for seed in range(6)]
    assert len(set(served)) == 6


def test_token_ids_in_and_out(server):
    body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "add_special_tokens": False}
    result = post(server, body | {"prompt": [5, 6, 7]}).json()
    tokens = result["choices"][0]["token_ids"]
    assert (len(tokens), result["usage"]["prompt_tokens"]) == (16, 3)
    rest = post(server, body | {"prompt": [5, 6, 7, *tokens[:6]], "max_tokens": 10}).json()
    assert rest["choices"][0]["token_ids"] == tokens[6:]


def test_a_session_equals_the_whole_history(client):
    history = []
    for turn in range(3):
        new = [{"role": "user", "content": f"Turn {turn}"}]
        request = {"model": "m", "temperature": 0, "max_tokens": 10}
        *chunks, last = client.chat.completions.create(
            **request,
            messages=new,
            stream=True,
            stream_options={"include_usage": True},
            extra_headers={"X-Session-Id": "ada"},
        )
        whole = client.chat.completions.create(**request, messages=history + new)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
        assert last.usage.prompt_tokens == whole.usage.prompt_tokens
        if turn:
            unread = len("User: Turn 1\n\nAssistant: <think></think")
            assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - unread
        history += [*new, whole.choices[0].message.model_dump()]


def test_bad_ids_harm_no_other_request(server, client):
    with client.chat.completions.create(model="m", messages=HI, stream=True, **ENDLESS) as stream:
        next(stream)
        for name, value in [
            ("prompt", [256]),
            ("prompt", [[1], [-1]]),
            ("prompt", [2**70]),
            ("prompt", [[]]),
            ("logit_bias", {"256": 1}),
            ("stop_token_ids", [-1]),
        ]:
            response = post(server, {"prompt": "a", "stream": True, "add_special_tokens": False, name: value})
            assert (response.status_code, response.json()["error"]["param"]) == (400, name)
        assert post(server, {"prompt": "a"}).status_code == 200
        assert next(stream).choices[0].finish_reason is None


def test_disconnects_free_their_slots(server, client):
    def endless():
        return client.chat.completions.create(model="m", messages=HI, stream=True, **ENDLESS)

    def give_up_on(prompt, before, during):
        wait_until(lambda: load(server) == before)
        with open_request(server.url, "/v1/completions", {"prompt": prompt, "max_tokens": 10**9, "ignore_eos": True}):
            wait_until(lambda: load(server) == during)
        wait_until(lambda: load(server) == before)

    give_up_on("generating", (0, 0), (1, 0))
    give_up_on("still being read " * 50_000, (0, 0), (1, 0))
    with endless() as first, endless() as second:
        next(first), next(second)
        endless().close()  # these two wait for a slot
        give_up_on("waiting", (2, 0), (2, 1))
    with endless() as first, endless() as second:  # both slots are free again
        assert next(first).id != next(second).id


def test_sigterm_ends_streams_with_an_error_and_leaves_no_process(server, client):
    """Keep this test last: it stops the server, and another would take seconds to start."""
    engine, children = engine_of(server), psutil.Process(server.process.pid).children()
    stream = client.chat.completions.create(model="m", messages=HI, stream=True, **ENDLESS)
    next(stream)
    server.process.send_signal(signal.SIGTERM)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    assert server.process.wait(60) == 0 and not is_running(engine)
    wait_until(lambda: not any(map(is_running, children)), timeout=1)  # Python's resource tracker ends after its parent

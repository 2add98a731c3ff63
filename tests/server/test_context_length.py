"""A served RWKV-X: its limit in each protocol, and its exports."""

import httpx
import pytest
from random_model import write_random_model
from server import serve

from rwkv7.options.server import Limits

TOO_LONG = "a" * 6200
MESSAGES = [{"role": "user", "content": TOO_LONG}]
BODIES = {
    "completions": {"prompt": TOO_LONG},
    "chat/completions": {"messages": MESSAGES},
    "responses": {"input": TOO_LONG},
    "messages": {"messages": MESSAGES, "max_tokens": 1},
}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    model = write_random_model(tmp_path_factory.mktemp("model") / "x.pth", attention_layers=1)
    with (
        serve(model, "--device", "cpu", "--max-batch", "2") as server,
        httpx.Client(base_url=f"{server.url}/v1", timeout=120, trust_env=False, verify=False) as http,
    ):
        yield http


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_each_protocol_refuses_a_longer_prompt(http, route, stream):
    response = http.post(route, json=BODIES[route] | {"stream": stream})
    body = response.json()
    assert (response.status_code, body["error"]["code"]) == (400, "context_length_exceeded")
    assert body["error"]["message"].startswith("prompt is too long")
    assert body.get("type") == ("error" if route == "messages" else None)


def test_the_limit_is_listed_and_longer_prompts_can_be_counted(http):
    (model,) = http.get("models").json()["data"]
    assert model["max_model_len"] == model["context_length"] == 6144
    assert http.post("messages/count_tokens", json={"messages": MESSAGES}).json()["input_tokens"] > 6200


def test_a_session_fills_the_context_and_is_exported_whole(http):
    def turn(session, prompt):
        body = {"prompt": prompt, "session_id": session, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
        return http.post("completions", json=body).json()

    turn("full", "a river " * 767)
    http.put("sessions/copy", content=http.get("sessions/full/export").content).raise_for_status()
    last, copy = turn("full", "b"), turn("copy", "b")
    assert (last["choices"], last["usage"]) == (copy["choices"], copy["usage"])
    assert (last["choices"][0]["finish_reason"], last["usage"]["total_tokens"]) == ("length", 6144)
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == 6140
    assert turn("full", "c")["error"]["code"] == "context_length_exceeded"


def test_only_default_limits_grow_by_the_rings():
    limits = Limits(max_pending_bytes=1000, max_prompt_tokens=100).for_model(6144, ring_bytes=2**29)
    assert (limits.max_import, limits.max_pending_bytes, limits.max_prompt_tokens) == (2**27 + 2**29, 1000, 100)
    assert Limits().for_model(None, ring_bytes=0) == Limits()

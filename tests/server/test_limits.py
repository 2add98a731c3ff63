"""What keeps a server's memory bounded: limits on bodies and on the queue, slow readers, and sliced scores."""

import json
import re
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from random_model import write_random_model
from scripted_engine import ScriptedEngine
from server import open_request, serve, serve_in_thread

from rwkv7.chat.template import TEMPLATES
from rwkv7.server.limits import Limits
from rwkv7.sessions.service import Service

TEXT = "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
LIMITS = Limits(max_body=1000, max_import=2000, max_pending=3, max_pending_tokens=1500)


@pytest.fixture
def engine():
    return ScriptedEngine("Hello")


@pytest.fixture
def http(engine):
    with (
        serve_in_thread(Service(engine, TEMPLATES["g1"]), limits=LIMITS) as url,
        httpx.Client(base_url=url, timeout=20, trust_env=False) as http,
    ):
        yield http


def code(response):
    return response.status_code, response.json()["error"]["code"]


def test_a_large_request_gets_413_with_or_without_a_stated_length(http, engine):
    fitting = json.dumps({"prompt": "a"}).ljust(1000).encode()
    assert http.post(TEXT, content=fitting).status_code == 200
    for path in (TEXT, "/v1/responses", "/v1/messages", "/tokenize", "/v1/sessions/s/append"):
        for content in (fitting + b" ", iter([fitting, b" " * 10**6])):
            assert code(http.post(path, content=content)) == (413, "request_too_large")
    assert [http.put("/v1/sessions/s", content=b" " * size).status_code for size in (2000, 2001)] == [400, 413]
    assert code(http.post(TEXT, json={"prompt": "a" * 800, "n": 2})) == (413, "request_too_large")
    assert len(engine.requests) == 1


@pytest.mark.parametrize("load", [[{"prompt": "a", "n": 2}] * 2, [{"prompt": "a" * 800}] * 2], ids=["many", "long"])
def test_a_full_queue_gives_429_until_there_is_room(http, engine, load):
    engine.script = None
    with open_request(http.base_url, TEXT, load[0]), open_request(http.base_url, TEXT, load[1] | {"stream": True}):
        held = [engine.held.get(timeout=20) for body in load for _ in range(body.get("n", 1))]
        for path in ("/v1/chat/completions", "/v1/messages", "/v1/sessions/s/append"):
            response = http.post(path, json={"messages": HI, "stream": True})
            assert code(response) == (429, "overloaded") and response.headers["retry-after"] == "1"
        assert http.get("/health").status_code == 200
    assert sorted(engine.cancelled.get(timeout=20) for _ in held) == sorted(held)
    engine.script = "Hello"
    assert http.post(TEXT, json=load[0]).status_code == 200


def test_the_retry_of_a_turn_that_met_a_full_queue_is_a_new_turn(http, engine):
    def say(retries):
        headers = {"x-session-id": "s", "x-stainless-retry-count": retries}
        return http.post("/v1/chat/completions", json={"messages": HI}, headers=headers).status_code

    assert say("0") == 200
    engine.script = [None] * 3 + ["Hello"]
    with open_request(http.base_url, TEXT, {"prompt": "a", "n": 3}):
        engine.held.get(timeout=20)
        assert say("0") == 429
    engine.cancelled.get(timeout=20)
    assert say("1") == 200 and http.get("/v1/sessions/s").json()["turns"] == 2


def test_a_stalled_reader_delays_nobody_and_loses_nothing(http, engine):
    engine.script, piece = [None, "Hello", "Hello"], "a" * 2**24  # more than the sockets' buffers hold
    with http.stream("POST", TEXT, json={"prompt": "a", "stream": True}) as stalled:
        request_id = engine.held.get(timeout=20)
        for _ in range(2):
            engine.send(request_id, 1, piece)
            assert "Hello" in http.post(TEXT, json={"prompt": "a", "stream": True}).text
        engine.send(request_id, 0, "", "stop")
        *chunks, _ = stalled.read().split(b"\n\n")[:-1]
    assert sum(len(json.loads(chunk[6:])["choices"][0]["text"]) for chunk in chunks) == 2 * len(piece)


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_scoring_a_prompt_takes_memory_that_does_not_grow_with_it(tmp_path):
    """With the World vocabulary, the logits of the longer prompt would take 1 GiB."""
    model = write_random_model(tmp_path / "wide.pth", vocab=65536, width=64, layers=1)
    with serve(model, "--device", "cpu", "--dtype", "float32", "--max-batch", "1") as server:
        peaks = []
        for length in (512, 4096):
            body = {"prompt": list(range(1, length + 1)), "echo": True, "logprobs": 1, "max_tokens": 0}
            (choice,) = httpx.post(server.url + TEXT, json=body, timeout=120, trust_env=False).json()["choices"]
            assert len(choice["logprobs"]["token_logprobs"]) == length
            children = psutil.Process(server.process.pid).children()
            statuses = [Path(f"/proc/{child.pid}/status").read_text() for child in children]
            peaks.append(max(int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) for status in statuses) * 1024)
    assert peaks[1] - peaks[0] < 2**27

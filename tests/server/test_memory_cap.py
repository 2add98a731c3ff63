"""A real server with the default limits and the World vocabulary, whose processes may each take 2 GiB."""

import contextlib
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from random_model import write_random_model
from server import engine_of, is_running, load, open_request, serve, wait_until

from rwkv7.options.server import Limits

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")]

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SENTENCE = "The river runs down to the sea. "  # eight tokens in 32 bytes
LARGEST = Limits.max_body - 1000


def prose(size):
    return SENTENCE * (size // len(SENTENCE))


def chat(text):
    return {"messages": [{"role": "user", "content": text}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_random_model(tmp_path_factory.mktemp("capped") / "wide.pth", vocab=65536, width=64, layers=1)
    with serve(model, "--device", "cpu", "--dtype", "float32", "--max-batch", "8", memory_cap=2**31) as server:
        engine = engine_of(server)
        yield server
        assert is_running(engine)
    assert "Traceback" not in server.log_text and server.process.returncode == 0


@pytest.fixture
def http(server):
    """After each test, the server still answers."""
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http:
        yield http
        wait_until(lambda: load(server) == (0, 0))
        assert http.post(TEXT, json={"prompt": "a", "max_tokens": 1}).status_code == 200


@pytest.mark.parametrize(
    ("path", "make_body", "status"),
    [
        pytest.param(TEXT, lambda: {"prompt": prose(60 * 2**20)}, 413, id="60 MiB"),
        pytest.param(TEXT, lambda: {"prompt": prose(LARGEST)}, 400, id="the largest body"),
        pytest.param(CHAT, lambda: chat("🦜\r\n\n\n" + prose(LARGEST)), 400, id="four bytes a character"),
        pytest.param(TEXT, lambda: {"prompt": [300] * (LARGEST // 5)}, 400, id="ids"),
        pytest.param(TEXT, lambda: {"prompt": "a", "x": [{}] * (LARGEST // 4)}, 413, id="JSON that balloons"),
        pytest.param(TEXT, lambda: {"prompt": "a", "stop_token_ids": ["a"] * 3 * 10**6}, 400, id="many faults"),
        pytest.param(TEXT, lambda: {"prompt": ["a"] * 128, "n": 128, "logprobs": 20}, 413, id="log-probabilities"),
        pytest.param(TEXT, lambda: {"prompt": prose(2**22), "n": 128, "echo": True}, 413, id="echoes"),
        pytest.param("/tokenize", lambda: {"prompt": prose(LARGEST)}, 400, id="tokenize too much"),
        pytest.param("/tokenize", lambda: chat(prose(15 * 2**20)), 200, id="tokenize"),
        pytest.param("/detokenize", lambda: {"tokens": [65529] * 2**22}, 413, id="detokenize too much"),
        pytest.param("/detokenize", lambda: {"tokens": [300] * 2**22}, 200, id="detokenize"),
        pytest.param("/detokenize", lambda: {"tokens": ["a"] * 3 * 10**6}, 400, id="detokenize no ids"),
    ],
)
def test_four_at_once(http, path, make_body, status):
    content = json.dumps(make_body()).encode()
    with ThreadPoolExecutor(4) as pool:
        statuses = set(pool.map(lambda _: http.post(path, content=content).status_code, range(4)))
    assert statuses - {429} == {status}


def test_four_imports_of_the_largest_size(http):
    content = bytes(Limits.max_import)
    with ThreadPoolExecutor(4) as pool:
        statuses = set(pool.map(lambda n: http.put(f"/v1/sessions/s{n}", content=content).status_code, range(4)))
    assert statuses - {429} == {400}


def test_a_million_tokens_get_in_128_times_beside_unfinished_bodies(server, http):
    unfinished = f"POST {TEXT} HTTP/1.1\r\nContent-Length: {LARGEST + 1}\r\n\r\n".encode() + b" " * LARGEST
    with contextlib.ExitStack() as stack:
        for _ in range(80):
            stack.enter_context(socket.create_connection((http.base_url.host, http.base_url.port))).sendall(unfinished)
        body = chat(prose(2**22))
        assert http.post("/tokenize", json=body).json()["count"] > 10**6
        for _ in range(4):
            stack.enter_context(open_request(server.url, CHAT, body | {"n": 128}))
        wait_until(lambda: sum(load(server)) == 4 * 128)

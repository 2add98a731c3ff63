"""What an operator sees of a real `rwkv7 serve`: keys, metrics, logs, faults of the engine, and stopping."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import openai
import pytest
import torch
from random_model import random_weights
from server import RWKV7, engine_of, environment, load, open_request, read_metrics, serve, wait_until

from rwkv7.states import file as state_file

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="sends signals"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # OpenAI's client, of raw completions
]

TEXT, KEY, POISON = "/v1/completions", "lone-secret", 200
SAFE = {"prompt": "a", "seed": 0, "ignore_eos": True, "logit_bias": {str(POISON): -100}}
ENDLESS = SAFE | {"max_tokens": 10**9, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("operation"), random_weights()
    weights["emb.weight"][POISON] = torch.nan
    torch.save(weights, folder / "m.pth")
    (folder / "keys").write_text("ada secret-from-a-file\n")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    options = ["--device", "cpu", "--dtype", "float32", "--max-batch", "2", "--data-dir", str(folder / "data")]
    options += ["--api-keys", str(folder / "keys"), "--stall-timeout", "3s", "--shutdown-grace", "10m"]
    options += ["--allow-host", "A.example"]
    env = {"RWKV7_API_KEY": f"{KEY} other-secret", "RWKV7_MAX_N": "3", "RWKV7_ALLOW_ORIGIN": "https://A.example:443/"}
    with serve(folder / "m.pth", *options, env=env) as server:
        yield server
    assert "Traceback" not in server.log_text


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, headers={"x-api-key": KEY}, timeout=60, trust_env=False) as http:
        yield http


def logged(server, request_id):
    (line,) = wait_until(lambda: re.findall(rf"^time=\S+ id={request_id} .*\n", server.log_text, re.MULTILINE))
    return dict(field.split("=", 1) for field in shlex.split(line))


def test_options_and_variables_reach_the_server(server, http):
    for key in (KEY, "other-secret", "secret-from-a-file"):
        assert server.client(key).models.list().data
    with pytest.raises(openai.AuthenticationError):
        server.client("wrong-secret").models.list()
    assert [http.post(TEXT, json=SAFE | {"n": n}).status_code for n in (3, 4)] == [200, 400]
    assert "access-control-allow-origin" in http.get("/v1/models", headers={"origin": "https://a.example"}).headers
    assert [http.get("/v1/models", headers={"host": f"{name}.example"}).status_code for name in "ab"] == [200, 403]


def test_metrics_and_the_log_agree_with_what_clients_were_told(server, http):
    before, client = read_metrics(server.url), server.client("secret-from-a-file")
    fields = {"model": "m", "prompt": "", "max_tokens": 9, "extra_body": SAFE | {"prompt": "private " * 50}}
    whole = client.completions.create(**fields, n=2)
    *_, last = client.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}, extra_headers={"x-request-id": "given-1"}
    )
    refused = http.post(f"{TEXT}?private", json={"prompt": "private", "top_p": "private"})
    forged = http.get('/private%0Atime="', headers={"x-request-id": "not an id"})

    first, second = logged(server, whole._request_id), logged(server, "given-1")
    for line, usage in ((first, whole.usage), (second, last.usage)):
        counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
        assert tuple(int(line[f"{kind}_tokens"]) for kind in ("prompt", "cached", "completion")) == counts
        assert (line["owner"], line["method"], line["path"], line["status"]) == ("ada", "POST", TEXT, "200")
    assert 0 < float(second["first_token_ms"]) <= float(second["ms"])
    assert logged(server, refused.headers["x-request-id"])["error"] == "invalid_request"
    assert logged(server, forged.headers["x-request-id"])["path"] == r'/private\ntime="'
    assert server.log_text.count("private") == 1 and "/metrics" not in server.log_text

    after = read_metrics(server.url)
    expected = {
        "rwkv7_prompt_tokens_total": 2 * 401,
        "rwkv7_cached_tokens_total": 256,
        "rwkv7_completion_tokens_total": 27,
        "rwkv7_cache_hits_total": 1,
        "rwkv7_cache_misses_total": 1,
        "rwkv7_request_duration_seconds_count": 2,
        "rwkv7_time_to_first_token_seconds_count": 1,
        "rwkv7_time_per_output_token_seconds_count": 1,
        f"rwkv7_http_requests_total {TEXT} 200": 2,
        f"rwkv7_http_requests_total {TEXT} 400": 1,
        "rwkv7_http_requests_total other 404": 1,
        "rwkv7_errors_total invalid_request": 2,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert after["rwkv7_state_cache_used_bytes device"] > 0


def test_gauges_follow_the_queue_and_open_streams_count(server):
    def generated():
        return read_metrics(server.url)["rwkv7_completion_tokens_total"]

    before, connections = generated(), [open_request(server.url, TEXT, ENDLESS, KEY) for _ in range(5)]
    wait_until(lambda: load(server) == (2, 3) and generated() > before)
    for connection in connections:
        connection.close()
    wait_until(lambda: load(server) == (0, 0))
    wait_until(lambda: read_metrics(server.url).get("rwkv7_errors_total client_left") == 5)


def test_logits_that_are_not_finite_fail_one_request_and_leave_nothing(server, http):
    expected = http.post(TEXT, json=SAFE).json()["choices"]
    cached = [read_metrics(server.url)[f"rwkv7_state_cache_used_bytes {tier}"] for tier in ("device", "host")]
    with server.client(KEY).completions.create(model="m", prompt="a", stream=True, extra_body=ENDLESS) as neighbour:
        for fields in ({}, {"session_id": "s"}, {"echo": True, "logprobs": 1, "max_tokens": 0}):
            response = http.post(TEXT, json=SAFE | {"prompt": [POISON, *[1] * 400]} | fields)
            assert response.status_code == 503 and "not finite" in response.text
        assert next(neighbour).choices[0].finish_reason is None
    assert [read_metrics(server.url)[f"rwkv7_state_cache_used_bytes {tier}"] for tier in ("device", "host")] == cached
    assert http.get("/v1/sessions/s").status_code == 404
    assert http.get("/health").status_code == 200 and http.post(TEXT, json=SAFE).json()["choices"] == expected


def test_a_state_that_is_not_finite_is_never_exported_and_rewinding_cures_it(http):
    for text in ("a", bytes([POISON, 128]).decode()):  # which is only read, so there are no logits
        http.post("/v1/sessions/read/append", json={"text": text}).raise_for_status()
    assert state_file.parse(http.get("/v1/sessions/read/export").content)[0] is None
    assert http.post(TEXT, json=SAFE | {"session_id": "read"}).status_code == 503
    assert http.post(TEXT, json=SAFE | {"session_id": "read", "session_turn": 1}).status_code == 200


@pytest.mark.slow
def test_a_frozen_engine_fails_health_and_all_that_waits_until_it_thaws(server, http):
    http.post(TEXT, json=SAFE | {"session_id": "kept"}).raise_for_status()
    (engine := engine_of(server)).suspend()
    try:
        with ThreadPoolExecutor(7) as pool:
            # The prompts are far more than the pipe to the engine holds.
            waiting = [pool.submit(http.post, TEXT, json={"prompt": "a" * 4000, "n": 3}) for _ in range(4)]
            waiting += [pool.submit(http.post, TEXT, json={"prompt": "a" * 10**6})]
            waiting += [pool.submit(http.post, TEXT, json=SAFE | {"stream": True})]
            erasing = pool.submit(http.delete, "/v1/sessions/kept")
        assert all("stalled" in each.result().text for each in waiting) and erasing.result().status_code == 200
        assert http.get("/health").status_code == 503 and read_metrics(server.url)["rwkv7_engine_healthy"] == 0
    finally:
        engine.resume()
    wait_until(lambda: http.get("/health").status_code == 200 and load(server) == (0, 0))
    assert http.post(TEXT, json=SAFE).status_code == 200


def test_sigterm_closes_the_port_and_lets_requests_finish_until_ctrl_c(server, http, folder):
    """The last test of this server."""

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", urlsplit(server.url).port))

    client = server.client(KEY)
    endless = client.completions.create(model="m", prompt="a", stream=True, extra_body=ENDLESS)
    with open_request(server.url, TEXT, ENDLESS, KEY):  # it takes the other slot
        wait_until(lambda: load(server) == (2, 0))
        queued = client.completions.create(model="m", prompt="a", stream=True, extra_body=SAFE | {"session_id": "last"})
        server.process.send_signal(signal.SIGTERM)
        wait_until(refuses)
    assert list(queued)[-1].choices[0].finish_reason == "length"
    server.process.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(endless)
    assert server.process.wait(60) == 0 and list(folder.glob("data/states/*/*/*.safetensors"))

    stored = b"".join(file.read_bytes() for file in (folder / "data").rglob("*") if file.is_file())
    assert b"key-" in stored and b"secret" not in stored and "secret" not in server.log_text


@pytest.mark.slow
def test_a_dead_engine_is_restarted_and_one_that_cannot_load_ends_the_server(folder, tmp_path):
    model, turn = shutil.copy(folder / "m.pth", tmp_path), SAFE | {"session_id": "s"}
    with (
        serve(model, "--device", "cpu", "--no-request-log") as server,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http,
    ):
        http.post(TEXT, json=turn).raise_for_status()
        stream = server.client().completions.create(model="m", prompt="a", stream=True, extra_body=ENDLESS)
        engine_of(server).kill()
        with pytest.raises(openai.APIError, match="has stopped"):
            list(stream)
        assert http.get("/health").status_code == 503 and read_metrics(server.url)["rwkv7_engine_healthy"] == 0

        wait_until(lambda: http.get("/health").status_code == 200, 120)
        assert http.post(TEXT, json=turn).status_code == 200 and http.get("/v1/sessions/s").json()["turns"] == 2

        os.remove(model)
        engine_of(server).kill()
        assert server.process.wait(120) == 1
    assert "cannot be restarted" in server.log_text and "status=" not in server.log_text


@pytest.mark.slow
def test_a_parent_that_stops_reading_the_log_is_still_served_and_can_stop_the_server(folder, tmp_path):
    command = [*RWKV7, "serve", "--model", folder / "m.pth", "--device", "cpu", "--port", "0", "--data-dir", tmp_path]
    with subprocess.Popen([*command, "--shutdown-grace=0"], stderr=subprocess.PIPE, env=environment()) as process:
        try:
            url = next(line for line in process.stderr if line.startswith(b"Chat page")).split()[-1].decode()
            with httpx.Client(base_url=url, timeout=20, trust_env=False) as http:
                for _ in range(200):  # whose lines are more than a pipe holds
                    http.get("/" + "é" * 200)
                for _ in range(200):  # uvicorn warns of each
                    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=20) as connection:
                        connection.sendall(b"not HTTP\r\n\r\n")
                        assert b" 400 " in connection.recv(100)
                with http.stream("POST", TEXT, json=ENDLESS):
                    process.terminate()
                    assert process.wait(30) == 0
        finally:
            process.kill()

"""What keeps a server's memory bounded: limits on bodies and on the queue, slow readers, and sliced scores."""

import contextlib
import json
import os
import re
import socket
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest
from random_model import write_random_model
from scripted_engine import ScriptedEngine
from server import open_request, read_metrics, serve, serve_in_thread, serve_scripted

from rwkv7.chat.template import TEMPLATES
from rwkv7.options.server import Limits
from rwkv7.server.limits import connections
from rwkv7.server.request_log import RequestLog
from rwkv7.service.service import Service
from rwkv7.sessions.errors import StoreError, TooManySessions

TEXT = "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
LIMITS = Limits(max_body=1000, max_import=2000, max_pending=3, max_pending_tokens=800)


@pytest.fixture
def engine():
    return ScriptedEngine("Hello")


@pytest.fixture
def settings():
    return {"limits": LIMITS}


@pytest.fixture
def http(engine, settings):
    with serve_scripted(engine, **settings) as http:
        yield http


def connect(http):
    return socket.create_connection((http.base_url.host, http.base_url.port), timeout=20)


def read_to_the_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(2**20):
            received += data
    return received


def code(response):
    return response.status_code, response.json()["error"]["code"]


def test_a_large_request_gets_413_with_or_without_a_stated_length(http, engine):
    fitting = json.dumps({"prompt": "a"}).ljust(1000).encode()
    assert http.post(TEXT, content=fitting).status_code == 200
    for path in (TEXT, "/v1/responses", "/v1/messages", "/tokenize", "/v1/sessions/s/append"):
        for content in (fitting + b" ", iter([fitting, b" " * 10**6])):
            assert code(http.post(path, content=content)) == (413, "request_too_large")
    assert [http.put("/v1/sessions/s", content=b" " * size).status_code for size in (2000, 2001)] == [400, 413]
    assert code(http.post(TEXT, json={"prompt": ["a" * 400] * 2})) == (413, "request_too_large")
    assert len(engine.requests) == 1


@pytest.mark.parametrize("settings", [{"limits": Limits(max_nesting=9, max_n=200, max_stops=2, max_schema=300)}])
def test_each_limit_on_a_body_is_met_and_then_passed(http):
    def nested(depth):
        return [nested(depth - 1)] if depth else 0

    def schema(size):
        return {"type": "object", "description": "a" * size}

    def tools(size):
        return [{"type": "function", "function": {"name": "f", "parameters": schema(size)}}]

    for path, name, within, past, status in [
        (TEXT, None, nested(8), nested(9), 400),
        (TEXT, "n", 200, 201, 400),
        (TEXT, "stop", ["x", "y"], ["x", "y", "z"], 400),
        (TEXT, "stop_tokens", ["x", 1, 2, "y"], ["x", "y", "z"], 400),
        ("/v1/messages", "stop_sequences", ["x", "y"], ["x", "y", "z"], 400),
        ("/v1/chat/completions", "tools", tools(9), tools(300), 413),
        ("/v1/sessions/s/append", "tools", tools(9), tools(300), 413),
        (
            TEXT,
            "response_format",
            *({"type": "json_schema", "json_schema": {"schema": schema(n)}} for n in (9, 300)),
            413,
        ),
        ("/v1/messages", "output_config", *({"format": {"schema": schema(size)}} for size in (9, 300)), 413),
        ("/v1/responses", "text", *({"format": {"type": "json_schema", "schema": schema(n)}} for n in (9, 300)), 413),
    ]:
        body = {"prompt": "a"} if path == TEXT else {"messages": HI, "input": "a"}
        served, refused = (http.post(path, json=body | {"user": "a" * 300, name or "x": v}) for v in (within, past))
        assert (served.status_code, refused.status_code, refused.json()["error"]["param"]) == (200, status, name)


@pytest.mark.parametrize("settings", [{"limits": Limits(max_prompt_tokens=20)}])
def test_the_limit_on_a_prompt_counts_its_history(http):
    assert http.post(TEXT, json={"prompt": ["a" * 19] * 3, "n": 2}).status_code == 200
    assert code(http.post(TEXT, json={"prompt": ["a", "a" * 20]})) == (400, "context_length_exceeded")
    turns = [http.post(TEXT, json={"prompt": "a" * 10, "session_id": "s"}).status_code for _ in range(2)]
    assert turns == [200, 400] and http.get("/v1/sessions/s").json()["turns"] == 1


@pytest.mark.parametrize(
    ("error", "expected", "retry"),
    [
        (TooManySessions("no"), (429, "too_many_sessions"), "60"),
        (StoreError("no"), (503, "storage_error"), None),
        (KeyError("no"), (500, None), None),
    ],
)
def test_what_the_store_raises_is_answered_and_counted(http, monkeypatch, error, expected, retry):
    def fail(*arguments, **named):
        raise error

    monkeypatch.setattr(Service, "prepare", fail)
    response = http.post(TEXT, json={"prompt": "a", "session_id": "s"}, headers={"connection": "close"})
    assert code(response) == expected and response.headers.get("retry-after") == retry
    assert response.headers["x-request-id"]
    assert read_metrics(http.base_url)[f"rwkv7_errors_total {expected[1] or 'internal'}"] == 1


@pytest.mark.parametrize("load", [[{"prompt": "a"}] * 3, [{"prompt": "a" * 500}] * 2], ids=["many", "long"])
def test_a_full_queue_gives_429_until_there_is_room(http, engine, load):
    engine.script = None
    with contextlib.ExitStack() as stack:
        for body in load:
            stack.enter_context(open_request(http.base_url, TEXT, body))
        held = [engine.held.get(timeout=20) for _ in load]
        for path in ("/v1/chat/completions", "/v1/messages", "/v1/sessions/s/append"):
            response = http.post(path, json={"messages": HI * 9, "stream": True})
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
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(open_request(http.base_url, TEXT, {"prompt": "a"}))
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


@pytest.mark.parametrize("settings", [{"client_timeout": 0.2}])
def test_a_client_that_stops_reading_is_dropped_and_one_that_only_waits_is_not(http, engine):
    engine.script = None
    with http.stream("POST", TEXT, json={"prompt": "a", "stream": True}) as patient:
        waiting = engine.held.get(timeout=20)
        with open_request(http.base_url, TEXT, {"prompt": "a", "stream": True, "session_id": "s"}):
            engine.send(stalled := engine.held.get(timeout=20), 1, "a" * 2**24)
            assert engine.cancelled.get(timeout=20) == stalled
        engine.send(waiting, 0, "at last", "stop")
        assert b"at last" in patient.read()
    assert http.get("/v1/sessions/s").status_code == 404


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"client_timeout": 1}])
def test_a_slow_client_is_served_for_as_long_as_it_moves(http, engine):
    engine.script = None
    with connect(http) as connection:
        request = b'POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: 14\r\n\r\n{"prompt":"a"}'
        for byte in request:
            connection.sendall(bytes([byte]))
            time.sleep(0.02)
        engine.send(engine.held.get(timeout=20), 0, "a" * 2**25, "stop")
        with connection.makefile("rb") as response:
            pieces = [time.sleep(0.05) or piece for piece in iter(lambda: response.read(2**20), b"")]
    assert len(b"".join(pieces)) > 2**25


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the system's buffer looked at")
@pytest.mark.parametrize("settings", [{"client_timeout": 1}])
def test_a_reader_is_not_dropped_while_it_works_through_the_systems_buffer(http, engine):
    engine.script = None
    with open_request(http.base_url, TEXT, {"prompt": "a", "stream": True}) as connection:
        engine.send(engine.held.get(timeout=20), 1, "a" * 2**24)
        for _ in range(40):
            connection.recv(2**15)
            time.sleep(0.05)
        assert engine.cancelled.empty()


@pytest.mark.parametrize("settings", [{"client_timeout": 0.2}])
def test_a_request_that_stops_coming_is_dropped(http):
    whole, begun = b"GET /health HTTP/1.1\r\n\r\n", b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"
    for sent in (b"", begun[:20], begun, whole + begun[:20]):
        with connect(http) as connection:
            connection.sendall(sent)
            assert read_to_the_end(connection).count(b"HTTP/1.1") == sent.count(whole)


def test_a_stopping_server_ends_streams_after_the_grace_time_and_waits_for_no_stalled_reader(engine):
    engine.script, body = None, {"prompt": "a", "stream": True}
    with serve_in_thread(Service(engine, TEMPLATES["g1"]), shutdown_grace=0.1, client_timeout=600) as url:
        reading, first = open_request(url, TEXT, body), engine.held.get(timeout=20)
        stalled, second = open_request(url, TEXT, body), engine.held.get(timeout=20)
        engine.send(second, 1, "a" * 2**24)
    with reading, stalled:
        assert {engine.cancelled.get_nowait(), engine.cancelled.get_nowait()} == {first, second}
        assert b"shutting_down" in read_to_the_end(reading) and b"[DONE]" not in read_to_the_end(stalled)


def test_a_log_that_nobody_reads_delays_nobody(engine):
    reading, writing = os.pipe()
    log, count = RequestLog(writing), 300  # whose lines are more than a pipe holds
    with serve_scripted(engine, log=log) as http:
        ids = [http.get("/" + "é" * 200).headers["x-request-id"] for _ in range(count)]
    with open(reading) as lines:
        assert [re.search(r" id=(\S+)", lines.readline())[1] for _ in range(count)] == ids
    log.close()
    os.close(writing)


@pytest.mark.parametrize("start", [b"", b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n"], ids=["head", "trailer"])
def test_endless_headers_are_refused(http, start):
    assert http.get("/health", headers={"cookie": "a" * 60_000}).status_code == 200
    with connect(http) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"POST /tokenize HTTP/1.1\r\n" + start + b"Cookie: " + b"a" * 2**25)


@pytest.mark.parametrize("settings", [{"limits": Limits(max_headers=2**22)}])
def test_the_limit_on_headers_can_be_raised_and_counts_no_body(http):
    body = {"prompt": "a", "user": "a" * 2**23}
    assert http.post(TEXT, json=body, headers={"cookie": "a" * 2**21}).status_code == 200


@pytest.mark.parametrize("settings", [{"limits": Limits(max_pending_bytes=300_000)}])
@pytest.mark.parametrize("header", [b"Cookie: " + b"a" * 120_000 + b"\r\n", b"a:b\r\n" * 900], ids=["long", "many"])
@pytest.mark.parametrize("body", [b"", b"\r\n{"], ids=["unfinished", "whole"])
def test_large_headers_are_bounded_in_all(http, header, body):
    with contextlib.ExitStack() as stack:
        opened = []
        for _ in range(3):
            opened.append(stack.enter_context(connect(http)))
            opened[-1].sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 2\r\n" + header + body)
            assert http.get("/health").status_code == 200
        assert read_to_the_end(opened[0]) == b""
        opened[2].sendall(b"}" if body else b"\r\n{}")
        assert b" 400 " in opened[2].recv(100)


def test_connections_past_the_limit_are_closed(http, monkeypatch):
    monkeypatch.setattr(connections, "SPARE_CONNECTIONS", 1)
    http.get("/health")
    with contextlib.ExitStack() as stack:
        *_, last = (stack.enter_context(connect(http)) for _ in range(LIMITS.max_pending + 1))
        assert read_to_the_end(last) == b"" and http.get("/health").status_code == 200


@pytest.mark.slow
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


@pytest.mark.parametrize("settings", [{"limits": Limits(max_request_tokens=100)}])
@pytest.mark.parametrize("turn", [{"text": "a" * 60}, {"messages": [{"role": "user", "content": "a" * 60}]}])
def test_an_import_brings_no_more_tokens_than_any_other_request(http, turn):
    for copy, status in (("short", 200), ("long", 400)):
        http.post("/v1/sessions/s/append", json=turn).raise_for_status()
        answer = http.put(f"/v1/sessions/{copy}", content=http.get("/v1/sessions/s/export").content)
        assert answer.status_code == status
    assert "--max-request-tokens" in answer.text
    assert http.get("/v1/sessions/long").status_code == 404


def test_choices_that_think_count_their_prompt_once_each(http):
    body = {"messages": [{"role": "user", "content": "a" * 300}], "n": 3, "max_tokens": 1}
    assert http.post("/v1/chat/completions", json=body | {"reasoning_effort": "none"}).status_code == 200
    assert http.post("/v1/chat/completions", json=body | {"reasoning_effort": "low"}).status_code == 413

"""What one client sends cannot keep others out: of the queue, or of the memory for bodies and results."""

import contextlib
import json
import socket

import pytest
from scripted_engine import ScriptedEngine
from server import open_request, serve_scripted, wait_until

from rwkv7.options.server import Limits
from rwkv7.server.keys import Keys

TEXT = "/v1/completions"
KEYS = Keys([("ada", "ada"), ("bob", "bob")])
SMALL = Limits(max_pending=128, max_pending_bytes=100_000, max_results=200_000, max_request_tokens=1000)


@pytest.fixture
def engine():
    return ScriptedEngine("Hello")


@pytest.fixture
def settings():
    return {"keys": KEYS, "limits": SMALL, "keep_alive": 0.1}


@pytest.fixture
def http(engine, settings):
    with serve_scripted(engine, headers={"x-api-key": "ada"}, **settings) as http:
        yield http


@pytest.fixture
def stack(http):
    with contextlib.ExitStack() as stack:
        yield stack


def status(http, key="ada", **fields):
    """Of a stream, which is given up as soon as it has been let in."""
    with http.stream("POST", TEXT, json={"prompt": "a", "stream": True} | fields, headers={"x-api-key": key}) as stream:
        return stream.status_code


def hold(stack, http, engine, count, **fields):
    connection = stack.enter_context(open_request(http.base_url, TEXT, {"prompt": "a"} | fields, "ada"))
    return connection, [engine.held.get(timeout=20) for _ in range(count)]


def begin_body(stack, http, key, size):
    """Send all of a body but its last byte, and wait until the server has read it."""
    connection = stack.enter_context(socket.create_connection((http.base_url.host, http.base_url.port), timeout=20))
    head = f"POST /tokenize HTTP/1.1\r\nx-api-key: {key}\r\nContent-Length: {size + 1}\r\n\r\n"
    connection.sendall(head.encode() + b'{"prompt":"a"'.ljust(size))
    http.get("/health")
    return connection


def finish_body(connection):
    connection.sendall(b"}")
    return int(connection.recv(100).split()[1])


@pytest.mark.parametrize("settings", [{"keys": KEYS}])
def test_the_largest_request_leaves_room_for_newcomers(stack, http, engine):
    engine.script = None
    hold(stack, http, engine, 128 * 128, prompt=["a"] * 128, n=128)
    assert [status(http), status(http, n=128), status(http, "bob", prompt=["a"] * 4, n=128)] == [200] * 3
    assert status(http, prompt=["a"] * 4, n=128) == 429


def test_an_owner_that_fills_the_queue_leaves_others_their_share(stack, http, engine):
    engine.script = None
    hold(stack, http, engine, 128, n=128)
    for _ in range(64):
        hold(stack, http, engine, 2, n=2)
    assert [status(http), status(http, n=64)] == [429, 429]
    assert [status(http, "bob"), status(http, "bob", n=64), status(http, "bob", n=65)] == [200, 200, 429]


def test_unfinished_bodies_give_way_oldest_first_and_by_owner(stack, http):
    other = begin_body(stack, http, "bob", 20_000)
    bodies = [begin_body(stack, http, "ada", 30_000) for _ in range(4)]
    assert status(http, user="a" * 40_000) == 200
    assert [finish_body(each) for each in (other, *bodies)] == [200, 429, 429, 429, 200]


def test_whole_bodies_count_until_their_requests_end(stack, http, engine):
    engine.script, large = None, {"user": "a" * 60_000}
    connections = [hold(stack, http, engine, 1, **large)[0] for _ in range(2)]
    assert [status(http, **large), status(http), status(http, "bob", user="a" * 40_000)] == [429, 200, 200]
    connections[0].close()
    wait_until(lambda: status(http, **large) == 200)


@pytest.mark.parametrize("settings", [{}])
def test_a_heavy_body_gives_up_its_turn_however_its_request_goes_on(stack, http, engine):
    engine.script, heavy = None, {"user": "a" * 2**23}
    hold(stack, http, engine, 1, **heavy)
    assert [status(http, **heavy, n=0), status(http, **heavy)] == [400, 200]
    assert [http.post("/tokenize", json={"prompt": "a"} | heavy).status_code for _ in range(2)] == [200, 200]


@pytest.mark.parametrize("settings", [{}])
def test_json_that_would_balloon_is_refused_unparsed(http):
    values = b"{}," * 2**22
    for method, path in (("POST", TEXT), ("POST", "/detokenize"), ("PUT", "/v1/sessions/s")):
        response = http.request(method, path, content=b'{"x":[' + values)
        assert response.status_code == 413 and "too many JSON values" in response.text


def test_responses_that_nobody_reads_do_not_pile_up(stack, http, engine):
    engine.script = None
    (_, (first,)), (_, (second,)) = (hold(stack, http, engine, 1, stream=True) for _ in range(2))
    for request_id in (first, second):
        engine.send(request_id, 1, "a" * 2**24)  # more than the sockets' buffers hold
    assert engine.cancelled.get(timeout=20) == first and engine.cancelled.empty()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": "a" * 1001}),
        (TEXT, {"prompt": ["a" * 400] * 3}),
        (TEXT, {"prompt": [1] * 1001}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a" * 400}] * 3}),
        ("/v1/chat/completions", {"messages": [{"role": role, "content": "a" * 600} for role in ("system", "user")]}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "a" * 1001}]}),
        ("/v1/responses", {"input": "a" * 1001}),
        ("/v1/sessions/s/append", {"text": "a" * 1001}),
        ("/tokenize", {"prompt": "a" * 1001}),
        ("/tokenize", {"messages": [{"role": "user", "content": "a" * 1001}]}),
    ],
)
def test_a_request_brings_only_so_many_tokens(http, engine, path, body):
    response = http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert not engine.requests


def test_a_session_may_grow_past_what_one_request_brings(http):
    for _ in range(3):
        assert http.post("/v1/sessions/s/append", json={"text": "a" * 900}).status_code == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": 20, "n": 8},
        {"logprobs": 0, "max_tokens": 10**9},
        {"logprobs": 1, "echo": True, "max_tokens": 0, "prompt": "a" * 900},
        {"echo": True, "prompt": "a" * 900, "n": 100},
    ],
)
def test_results_that_cannot_fit_are_refused_before_they_are_made(http, engine, fields):
    response = http.post(TEXT, json={"prompt": "a"} | fields)
    assert response.status_code == 413 and "--max-results" in response.text and not engine.requests


@pytest.mark.parametrize(("tokens", "code"), [(1500, "overloaded"), (2500, "request_too_large")])
def test_the_largest_result_ends_when_all_no_longer_fit(stack, http, engine, tokens, code):
    engine.script, body = None, {"prompt": "a", "max_tokens": 10**9, "stream": True}
    streams = [stack.enter_context(http.stream("POST", TEXT, json=body)) for _ in range(2)]
    small, large = (engine.held.get(timeout=20) for _ in streams)
    for request_id, count in ((small, 900), (large, tokens)):
        engine.send(request_id, 1, "a", earlier_tokens=[1] * count)
    assert engine.cancelled.get(timeout=20) == large
    engine.send(small, 0, "", "stop")
    last_events = [json.loads(stream.read().split(b"data: ")[-2]) for stream in streams]
    assert last_events[0]["choices"][0]["finish_reason"] == "stop" and last_events[1]["error"]["code"] == code


def test_a_result_that_is_not_streamed_counts_while_it_grows(stack, http, engine):
    engine.script = None
    connection, (request_id,) = hold(stack, http, engine, 1, max_tokens=10**9)
    engine.send(request_id, 1, "a", earlier_tokens=[1] * 2500)
    assert engine.cancelled.get(timeout=20) == request_id and b" 413 " in connection.recv(100)


def test_what_piles_up_behind_a_stalled_reader_counts(stack, http, engine):
    engine.script = None
    stream = stack.enter_context(http.stream("POST", TEXT, json={"prompt": "a", "max_tokens": 10**9, "stream": True}))
    request_id = engine.held.get(timeout=20)
    for text in ("a" * 2**24, "b"):  # The first fills the sockets' buffers, and the second waits for room.
        engine.send(request_id, 1, text)
        http.get("/health")
    for _ in range(1000):
        engine.send(request_id, 1, "c")
    assert engine.cancelled.get(timeout=20) == request_id
    assert b"request_too_large" in stream.read()

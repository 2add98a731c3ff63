"""Sharing the event loop: counted in its passes, and in the garbage that requests leave."""

import asyncio
import gc
from collections import Counter
from contextlib import ExitStack, closing
from queue import SimpleQueue
from types import SimpleNamespace

import httpx
import pytest
from scripted_engine import ScriptedEngine
from server import open_request, serve_in_thread, serve_scripted

from rwkv7.chat.template import TEMPLATES
from rwkv7.engine.messages import EngineRequest
from rwkv7.options.engine import EngineOptions
from rwkv7.options.sessions import SessionOptions
from rwkv7.sampling_params import Sampling
from rwkv7.server.app import create_app
from rwkv7.server.process_limits import many_streams
from rwkv7.service import generation_waiters
from rwkv7.service.service import Service


def test_requests_that_arrive_together_start_a_few_at_a_time_and_in_order():
    app, passes, answered = create_app(Service(ScriptedEngine(), TEMPLATES["g1"]), "m"), 0, {}

    async def count_passes():
        nonlocal passes
        while True:
            passes += 1
            await asyncio.sleep(0)

    async def ask(client, number):
        (await client.get("/v1/models/m")).raise_for_status()  # which waits for no thread
        answered[number] = passes

    async def crowd():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            counter = asyncio.create_task(count_passes())
            await asyncio.gather(*(ask(client, number) for number in range(100)))
            counter.cancel()

    asyncio.run(crowd())
    assert list(answered) == list(range(100))
    assert max(Counter(answered.values()).values()) <= 2
    assert passes < 150


async def serve_streams(waiters):
    """Wake the waiters, and return the numbers of those that each pass of the loop resumes."""
    waits, passes = {number: waiter.wait() for number, waiter in enumerate(waiters)}, []
    for waiter in waiters:
        waiter.wake()
    while waits:
        await asyncio.sleep(0)
        passes.append({number for number, wait in waits.items() if wait.done()})
        waits = {number: wait for number, wait in waits.items() if not wait.done()}
    return passes


def test_streams_leave_the_loop_to_new_requests_until_they_are_late(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(generation_waiters, "time", clock)

    async def crowd():
        recent, late, new = ([generation_waiters.LoopWaiter() for _ in range(count)] for count in (80, 200, 1))
        await serve_streams(late)
        clock.now = 0.05
        await serve_streams(recent)
        clock.now = 0.07
        return await serve_streams(recent + late + new)

    first, second, *others = asyncio.run(crowd())
    assert 280 in first and first | second == set(range(80, 281))
    assert len(others) == 20


def test_first_tokens_go_in_the_order_of_their_arrival():
    async def crowd():
        waiters = [generation_waiters.LoopWaiter() for _ in range(200)]
        return await serve_streams(waiters[::-1])

    assert asyncio.run(crowd())[0] == set(range(128))


def test_a_thousand_open_streams_start_no_collection():
    engine, body, thresholds = ScriptedEngine(), {"prompt": "a", "stream": True}, gc.get_threshold()
    with many_streams(), serve_scripted(engine) as http, ExitStack() as connections:
        gc.collect()
        before = gc.get_stats()
        for _ in range(1024):
            connections.enter_context(open_request(http.base_url, "/v1/completions", body))
            engine.held.get(timeout=20)
        assert gc.get_stats() == before
    assert gc.get_threshold() == thresholds


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    options = SessionOptions(data_dir=tmp_path_factory.mktemp("crowds"))
    with closing(
        Service.load(EngineOptions(model="demo", device="cpu", template="g1"), options, isolated=True)
    ) as service:
        yield service


@pytest.fixture(scope="module")
def url(service):
    with serve_in_thread(service) as url:
        yield url


def test_tokens_reach_the_event_loop_without_a_thread_between(service, url):
    httpx.get(f"{url}/health", timeout=60, trust_env=False).raise_for_status()
    service.engine.stats()  # the engine's thread may take one more message
    in_a_loop = SimpleQueue()
    request = EngineRequest([1], Sampling(max_tokens=3, ignore_eos=True))
    service.engine.submit(request, lambda update: in_a_loop.put(asyncio.get_running_loop().is_running()))
    assert all(in_a_loop.get(timeout=60) for _ in range(3))


@pytest.mark.parametrize(
    ("fields", "last_bytes"),
    [
        ({}, b"total_tokens"),
        ({"stream": True}, b"[DONE]"),
        ({"stream": True, "session_id": "s"}, b"[DONE]"),
        ({"stream": True, "max_tokens": 10**6, "ignore_eos": True}, b"data:"),
        ({"temperature": -1}, b"invalid_request_error"),
    ],
    ids=["whole", "streamed", "in a session", "abandoned", "refused"],
)
def test_a_request_leaves_nothing_for_the_garbage_collector(url, fields, last_bytes):
    def ask(times):
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2} | fields
        for _ in range(times):
            with open_request(url, "/v1/chat/completions", body) as connection, connection.makefile("rb") as reply:
                received = b""
                while last_bytes not in received:
                    more = reply.read1()
                    assert more
                    received += more

    ask(1)
    gc.freeze()  # A collection here would leave some of earlier tests' garbage: S3 clients take two.
    gc.disable()
    try:
        ask(20)
        assert gc.collect() < 20
    finally:
        gc.enable()
        gc.unfreeze()

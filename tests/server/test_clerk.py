"""Turns that end together: they share transactions, and each still succeeds or fails by itself."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from scripted_engine import ScriptedEngine

from rwkv7 import SamplingParams
from rwkv7.chat.template import TEMPLATES
from rwkv7.server.app import create_app
from rwkv7.server.clerk import Clerk
from rwkv7.service.generation import INLINE_TOKENS, Answered
from rwkv7.service.request import Context
from rwkv7.service.service import Service
from rwkv7.sessions.errors import SessionConflict, StoreFull
from rwkv7.sessions.idempotency import Attempt
from rwkv7.sessions.options import SessionOptions
from rwkv7.sessions.records import LOCAL, Key

HELLO = [{"role": "user", "content": "Hello"}]


def open_service(folder, **options):
    return closing(Service(ScriptedEngine(">\nFine."), TEMPLATES["g1"], SessionOptions(data_dir=folder, **options)))


@pytest.fixture
def service(tmp_path):
    with open_service(tmp_path) as service:
        service.append(Context(session_id="first"), text="It makes the file.").wait()
        yield service


def ended_turn(service, name, messages=HELLO, attempt=None):
    job = service.chat(messages, SamplingParams(), Context(session_id=name, attempt=attempt))
    job.start(lambda: None, streaming=True)
    job.collect()
    assert job.blocked
    return job


def commit_together(jobs, cancelled=()):
    async def commit():
        clerk = Clerk()
        futures = [clerk.commit(job) for job in jobs]
        for index in cancelled:
            futures[index].cancel()
        return await asyncio.wait_for(asyncio.gather(*futures, return_exceptions=True), 60)

    return [outcome and type(outcome) for outcome in asyncio.run(commit())]


def stored(folder):
    with closing(sqlite3.connect(folder / "sessions.sqlite3")) as db:
        return {name for (name,) in db.execute("SELECT id FROM sessions JOIN turns USING (grp)")} - {"first"}


def test_a_crowd_over_http_takes_few_transactions_and_each_turn_is_stored_before_its_reply(service, tmp_path):
    statements, engine = [], service.engine
    service.sessions.store._database._writer.set_trace_callback(statements.append)
    engine.script = None

    async def ask(client, name):
        response = await client.post("/v1/chat/completions", json={"messages": HELLO, "session_id": name})
        assert response.json()["choices"][0]["message"]["content"] == "Fine." and name in stored(tmp_path)

    async def end_all():
        while engine.held.qsize() < 100:
            await asyncio.sleep(0)
        for _ in range(100):
            engine.send(engine.held.get(), 0, ">\nFine.", "stop")

    async def crowd():
        transport = httpx.ASGITransport(create_app(service, "m"))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            await asyncio.gather(end_all(), *(ask(client, f"s{number}") for number in range(100)))

    asyncio.run(asyncio.wait_for(crowd(), 60))
    assert statements.count("COMMIT") == 4


def test_a_turn_that_fails_or_is_given_up_leaves_the_rest_of_its_batch_alone(service, tmp_path, monkeypatch):
    jobs = [ended_turn(service, name) for name in "abcde"]
    with open_service(tmp_path) as other:
        other.chat(HELLO, SamplingParams(), Context(session_id="a")).wait()
    monkeypatch.setattr(jobs[2].replies[0], "message", lambda begun: 1 / 0)
    outcomes = commit_together(jobs, cancelled=[3])
    assert outcomes == [SessionConflict, None, ZeroDivisionError, asyncio.CancelledError, None]
    assert [job.done for job in jobs] == [False, True, False, True, True]
    assert stored(tmp_path) == {*"abde"}


def test_a_turn_of_an_erased_session_fails_without_waiting_for_the_engine(service, tmp_path, monkeypatch):
    service.chat(HELLO, SamplingParams(), Context(session_id="erased")).wait()
    jobs, waits = [ended_turn(service, name) for name in ("erased", "b")], []
    service.sessions.delete(Key(LOCAL, "erased"))
    monkeypatch.setattr(service.engine, "forget", lambda group, wait=True: waits.append(wait))
    assert commit_together(jobs) == [SessionConflict, None]
    assert waits == [False] and stored(tmp_path) == {"b"}


def test_a_turn_that_ended_before_its_session_was_erased_names_that_cause(service):
    service.chat(HELLO, SamplingParams(), Context(session_id="erased")).wait()
    job = ended_turn(service, "erased")
    service.sessions.delete(Key(LOCAL, "erased"))
    with pytest.raises(SessionConflict, match="was deleted"):
        job.begin_commit()()


def test_a_retry_is_a_replay_once_its_turn_is_stored_though_others_of_the_batch_come_first(service):
    first, _ = (ended_turn(service, name, attempt=Attempt("same")).begin_commit() for name in "ab")
    first()  # which writes for both
    retry = Context(session_id="b", attempt=Attempt("same", is_retry=True))
    assert isinstance(service.chat(HELLO, SamplingParams(), retry), Answered)


def test_a_turn_is_committed_while_the_loops_threads_are_taken_and_none_can_start(service, tmp_path, monkeypatch):
    clerk, job, committed = Clerk(), ended_turn(service, "a"), threading.Event()

    async def commit():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        slow_turn = loop.run_in_executor(None, committed.wait, 30)
        with monkeypatch.context() as patch:
            patch.delattr(threading.Thread, "start")
            await asyncio.wait_for(clerk.commit(job), 60)
        committed.set()
        return await slow_turn

    assert asyncio.run(commit()) and stored(tmp_path) == {"a"}


def test_a_full_disk_fails_every_turn_of_the_batch(service, tmp_path):
    jobs = [ended_turn(service, name) for name in "abc"]
    service.sessions.store._database._writer.execute("PRAGMA max_page_count = 1")
    assert commit_together(jobs) == [StoreFull] * 3
    assert not stored(tmp_path)


def test_nothing_queues_behind_a_long_turn_or_a_lost_state(service):
    assert ended_turn(service, "short").can_share_commit
    assert not ended_turn(service, "long", [{"role": "user", "content": "a" * INLINE_TOKENS}]).can_share_commit
    service.chat(HELLO, SamplingParams(), Context(session_id="lost")).wait()
    service.engine.cache.clear()
    assert not ended_turn(service, "lost").can_share_commit


@pytest.mark.replicas
@pytest.mark.parametrize(("option", "server"), [("session_store", "valkey"), ("state_store", "s3")])
def test_nothing_queues_behind_another_machine(tmp_path, request, option, server):
    backend = request.getfixturevalue(server)
    with open_service(tmp_path, **{option: backend.new_url() if server == "s3" else backend.url}) as service:
        service.chat(HELLO, SamplingParams(), Context(session_id="first")).wait()
        assert not ended_turn(service, "second").can_share_commit

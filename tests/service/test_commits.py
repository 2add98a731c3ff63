"""Turns that end together: they share a sync of the disk, and each still succeeds or fails by itself."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from generations import append, chat
from scripted_engine import ScriptedEngine

from rwkv7 import thread_offload
from rwkv7.chat.template import TEMPLATES
from rwkv7.options.sessions import SessionOptions
from rwkv7.server.app import create_app
from rwkv7.service.service import Service
from rwkv7.sessions.errors import SessionConflict, StoreFull
from rwkv7.sessions.idempotency import Attempt
from rwkv7.sessions.records import LOCAL, Key

HELLO = [{"role": "user", "content": "Hello"}]


def open_service(folder, **options):
    return closing(Service(ScriptedEngine(">\nFine."), TEMPLATES["g1"], SessionOptions(data_dir=folder, **options)))


@pytest.fixture
def service(tmp_path):
    with open_service(tmp_path) as service:
        append(service, text="It makes the file.", session_id="first").wait()
        yield service


class SlowDisk:
    """Holds a store's commits back until `release`, as a slow sync would. `batches` has the size of each."""

    def __init__(self, store, monkeypatch):
        self.batches, self.busy, self._released = [], threading.Event(), threading.Event()
        self.release, commit = self._released.set, store.commit

        def slow_commit(commits):
            self.busy.set()
            assert self._released.wait(60)
            self.batches.append(len(commits))
            return commit(commits)

        monkeypatch.setattr(store, "commit", slow_commit)


@pytest.fixture
def disk(service, monkeypatch):
    return SlowDisk(service.sessions.store, monkeypatch)


async def finish(generation):
    async with generation:
        async for _ in generation:
            pass


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


def end_together(generations, disk, meanwhile=lambda tasks: None):
    """Run them until each waits for its commit, and then on to their ends. Returns the types of their errors."""

    async def run():
        tasks = [asyncio.create_task(finish(generation)) for generation in generations]
        await settle()
        meanwhile(tasks)
        await settle()
        disk.release()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 60)

    return [outcome and type(outcome) for outcome in asyncio.run(run())]


def stored(folder):
    with closing(sqlite3.connect(folder / "sessions.sqlite3")) as db:
        return {name for (name,) in db.execute("SELECT id FROM sessions JOIN turns USING (grp)")} - {"first"}


def test_a_crowd_over_http_shares_syncs_and_each_turn_is_stored_before_its_reply(service, disk, tmp_path):
    engine = service.engine
    engine.script = None

    async def ask(client, name):
        response = await client.post("/v1/chat/completions", json={"messages": HELLO, "session_id": name})
        assert response.json()["choices"][0]["message"]["content"] == "Fine." and name in stored(tmp_path)

    async def end_all():
        while engine.held.qsize() < 100:
            await asyncio.sleep(0)
        for _ in range(100):
            engine.send(engine.held.get(), 0, ">\nFine.", "stop")
        await settle()
        disk.release()

    async def crowd():
        transport = httpx.ASGITransport(create_app(service, "m"))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            await asyncio.gather(end_all(), *(ask(client, f"s{number}") for number in range(100)))

    asyncio.run(asyncio.wait_for(crowd(), 60))
    assert sum(disk.batches) == 100 and max(disk.batches) > 10


def test_a_turn_that_fails_or_is_given_up_leaves_the_rest_of_its_batch_alone(service, disk, tmp_path, monkeypatch):
    generations = [chat(service, HELLO, session_id=name) for name in "abcde"]
    with open_service(tmp_path) as other:
        chat(other, HELLO, session_id="a").wait()
    monkeypatch.setattr(generations[2].replies[0], "message", lambda prefix: 1 / 0)
    outcomes = end_together(generations, disk, lambda tasks: tasks[3].cancel())
    assert outcomes == [SessionConflict, None, ZeroDivisionError, asyncio.CancelledError, None]
    assert stored(tmp_path) == {*"abde"}
    for name in "abcde":  # none is left claimed
        chat(service, HELLO, session_id=name).wait()


def test_a_session_stays_claimed_until_the_commit_of_a_turn_that_was_given_up_is_over(service, disk):
    async def give_up():
        task = asyncio.create_task(finish(chat(service, HELLO, session_id="a")))
        await settle()
        task.cancel()
        await settle()
        with pytest.raises(SessionConflict):
            await finish(chat(service, HELLO, session_id="a"))

    asyncio.run(give_up())
    disk.release()


def test_a_turn_of_an_erased_session_names_that_cause_without_waiting_for_the_engine(service, tmp_path, monkeypatch):
    chat(service, HELLO, session_id="erased").wait()
    disk, waits = SlowDisk(service.sessions.store, monkeypatch), []

    async def erase_under_a_commit():
        task = asyncio.create_task(finish(chat(service, HELLO, session_id="erased")))
        await asyncio.to_thread(disk.busy.wait, 60)
        service.sessions.delete(Key(LOCAL, "erased"))
        monkeypatch.setattr(service.engine, "forget", lambda group, wait=True: waits.append(wait))
        disk.release()
        await task

    with pytest.raises(SessionConflict, match="was deleted"):
        asyncio.run(erase_under_a_commit())
    assert set(waits) == {False} and not stored(tmp_path)


def test_a_retry_is_a_replay_as_soon_as_its_turn_is_stored(service, monkeypatch):
    store, retries = service.sessions.store, []
    commit = store.commit

    def commit_and_retry(commits):
        results = commit(commits)
        retries.append(chat(service, HELLO, session_id="a", attempt=Attempt("same", is_retry=True)))
        return results

    monkeypatch.setattr(store, "commit", commit_and_retry)
    chat(service, HELLO, session_id="a", attempt=Attempt("same")).wait()
    assert retries[0].wait()[0].text == "Fine." and len(service.engine.generating) == 1


def test_a_turn_is_committed_while_the_loops_threads_are_taken_and_none_can_start(service, tmp_path, monkeypatch):
    committed = threading.Event()

    async def turn():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        slow_turn = loop.run_in_executor(None, committed.wait, 30)
        with monkeypatch.context() as patch:
            patch.delattr(threading.Thread, "start")
            await asyncio.wait_for(finish(await thread_offload.run(lambda: chat(service, HELLO, session_id="a"))), 20)
        committed.set()
        return await slow_turn

    assert asyncio.run(turn()) and stored(tmp_path) == {"a"}


def test_a_failure_of_the_disk_fails_every_turn_of_the_batch(service, tmp_path, monkeypatch):
    def full(commits):
        raise StoreFull("full")

    monkeypatch.setattr(service.sessions.store, "commit", full)
    generations = [chat(service, HELLO, session_id=name) for name in "abc"]
    assert end_together(generations, SlowDisk(service.sessions.store, monkeypatch)) == [StoreFull] * 3
    assert not stored(tmp_path)

"""Which parts of a turn stay in the event loop, and which go to a thread."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from generations import chat, complete
from scripted_engine import ScriptedEngine

from rwkv7 import thread_offload
from rwkv7.chat.template import TEMPLATES
from rwkv7.options.sessions import SessionOptions
from rwkv7.service.service import Service
from rwkv7.sessions.idempotency import Attempt
from rwkv7.sessions.records import LOCAL, Key

TOOLS = [{"function": {"name": "f"}}]


class CountingThreads(ThreadPoolExecutor):
    count = 0

    def submit(self, *arguments):
        self.count += 1
        return super().submit(*arguments)


def open_service(folder, **options):
    return closing(Service(ScriptedEngine(">\nFine."), TEMPLATES["g1"], SessionOptions(data_dir=folder, **options)))


def uses_a_thread(service, text="Hi", system=(), **fields):
    messages = [*({"role": "system", "content": each} for each in system), {"role": "user", "content": text}]
    fields = {"session_id": "s"} | fields

    async def turn():
        asyncio.get_running_loop().set_default_executor(threads)
        async with await thread_offload.run(lambda: chat(service, messages, **fields)) as generation:
            async for _ in generation:
                pass

    threads = CountingThreads()
    asyncio.run(turn())
    return threads.count > 0


def test_only_a_usual_turn_stays_in_the_event_loop_and_none_is_applied_twice(tmp_path):
    with open_service(tmp_path) as service:
        assert uses_a_thread(service), "to open the file may mean waiting for another process"
        assert not uses_a_thread(service, attempt=Attempt("2"))
        assert not uses_a_thread(service, session_id="new")
        assert not uses_a_thread(service, session_id=None)
        assert uses_a_thread(service, attempt=Attempt("2")), "it drops the receipt of the same words"
        assert uses_a_thread(service, attempt=Attempt("3", "key"))
        assert uses_a_thread(service, session_turn=3)
        assert uses_a_thread(service, system=["It has to read the history again."])
        assert uses_a_thread(service, "long " * 2000)
        service.engine.cache.clear()
        assert uses_a_thread(service), "its state is lost"
        assert service.sessions.load(Key(LOCAL, "s")).turns == 7

        assert uses_a_thread(service, session_id="tools", tools=TOOLS)
        assert uses_a_thread(service, session_id="tools")


def test_many_choices_are_made_and_submitted_on_a_thread(tmp_path):
    async def start(service):
        asyncio.get_running_loop().set_default_executor(threads)
        generation = await thread_offload.run(lambda: complete(service, ["a"] * 16, n=16))
        assert threads.count == 1
        async with generation:
            assert threads.count == 2

    threads = CountingThreads()
    with open_service(tmp_path) as service:
        asyncio.run(start(service))


@pytest.mark.replicas
@pytest.mark.parametrize(("option", "server"), [("session_store", "valkey"), ("state_store", "s3")])
def test_the_event_loop_waits_for_no_other_machine(tmp_path, request, option, server):
    backend = request.getfixturevalue(server)
    with open_service(tmp_path, **{option: backend.new_url() if server == "s3" else backend.url}) as service:
        uses_a_thread(service, session_id="first")
        assert uses_a_thread(service, session_id="second")

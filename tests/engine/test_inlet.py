"""Reading a child's messages, on a thread and in an event loop."""

import asyncio
import random
import selectors
import socket
import threading
from concurrent.futures import Future
from contextlib import closing
from itertools import groupby
from queue import SimpleQueue

import numpy as np
import pytest

from rwkv7.engine.inlet import Inlet, framed


def wire(*messages):
    return b"".join(piece for message in messages for piece in framed(message))


class Link:
    """An inlet that runs on a thread, and the other end of its socket."""

    def __init__(self):
        ours, self.sender = socket.socketpair()
        self.inlet, self.taken, self.ended = Inlet(ours), SimpleQueue(), Future()
        self.thread = threading.Thread(target=self._run, daemon=True)

    def _run(self):
        try:
            with closing(self.inlet):
                self.inlet.run(self._take)
            self.ended.set_result(None)
        except (EOFError, ValueError) as error:
            self.ended.set_exception(error)

    def _take(self, message):
        if message == "bad":
            raise ValueError(message)
        self.taken.put((message, threading.current_thread()))

    def reader_of(self, message):
        self.sender.sendall(wire(message))
        taken, thread = self.taken.get(timeout=30)
        assert taken == message
        return thread


@pytest.fixture
def link():
    link = Link()
    with link.sender:
        yield link


def test_a_loop_reads_while_it_is_lent_to_and_then_the_thread_again(link):
    async def lend():
        with link.inlet.lent_to(asyncio.get_running_loop()):
            return [await asyncio.to_thread(link.reader_of, number) for number in range(20)]

    link.thread.start()
    assert link.reader_of("before") is link.thread
    assert set(asyncio.run(lend())[1:]) == {threading.current_thread()}  # the thread may have been on its way
    assert link.reader_of("after") is link.thread


def test_messages_of_any_size_cut_anywhere_keep_their_order_as_the_reader_changes(link):
    rng = random.Random(0)
    contents = [
        [rng.randbytes(rng.choice([0, 1, 7, 300, 2**18, 2**20])) for _ in range(rng.randrange(4))] for _ in range(200)
    ]
    messages = [[rng.choice([part, np.frombuffer(part, np.uint8)]) for part in parts] for parts in contents]
    data = memoryview(wire(*messages, None))

    def send():
        at = 0
        while at < len(data):
            at += link.sender.send(data[at : at + rng.choice([1, 5, 1000, 2**19])])

    async def lend_now_and_then():
        while not link.ended.done():
            count = link.taken.qsize()
            with link.inlet.lent_to(asyncio.get_running_loop()):
                if not count:  # any sooner, and it might read everything
                    link.thread.start()
                while link.taken.qsize() < count + 10 and not link.ended.done():
                    await asyncio.sleep(0)
            while link.taken.qsize() < count + 20 and not link.ended.done():
                await asyncio.sleep(0.001)

    threading.Thread(target=send, daemon=True).start()
    assert list(map(bytes, link.inlet.receive())) == contents[0]
    asyncio.run(asyncio.wait_for(lend_now_and_then(), 60))
    taken, readers = zip(*(link.taken.get() for _ in range(link.taken.qsize())), strict=True)
    assert [list(map(bytes, message)) for message in taken] == contents[1:] and len(list(groupby(readers))) > 1
    assert link.ended.exception() is None


@pytest.mark.parametrize(
    ("last", "error"),
    [
        (wire(None), type(None)),
        (wire("cut")[:-1], EOFError),
        (wire(np.zeros(100))[:400], EOFError),
        (wire("bad"), ValueError),
    ],
    ids=["none", "cut", "cut in an array", "bad"],
)
def test_an_ending_that_the_loop_reads_reaches_the_thread(link, last, error):
    async def lend():
        loop = asyncio.get_running_loop()
        with link.inlet.lent_to(loop):
            for number in range(2):
                await asyncio.to_thread(link.reader_of, number)
            link.sender.sendall(wire("last words") + last)
            link.sender.close()
            assert type(await asyncio.to_thread(link.ended.exception, 30)) is error
        with link.inlet.lent_to(loop):  # a server may start just after its engine has died
            pass

    link.thread.start()
    asyncio.run(lend())
    assert link.taken.get_nowait()[0] == "last words"


def test_an_ending_that_the_loop_reads_wakes_a_thread_that_was_about_to_wait(link, monkeypatch):
    about_to_wait, may_wait, select = threading.Event(), threading.Event(), selectors.DefaultSelector.select

    def late_select(*args):
        if threading.current_thread() is link.thread:
            about_to_wait.set()
            may_wait.wait(30)
        return select(*args)

    async def lend():
        with link.inlet.lent_to(asyncio.get_running_loop()):
            link.sender.sendall(wire("last words", None))  # and it stays open, so its closing wakes nobody
            assert await asyncio.to_thread(link.taken.get, timeout=30) == ("last words", threading.current_thread())

    monkeypatch.setattr(selectors.DefaultSelector, "select", late_select)
    link.thread.start()
    assert about_to_wait.wait(30)
    asyncio.run(lend())
    may_wait.set()
    assert link.ended.exception(30) is None


def test_an_array_is_sent_from_where_it_lies_and_keeps_its_shape(link):
    state = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
    assert any(np.shares_memory(np.frombuffer(piece, np.uint8), state) for piece in framed(state))
    link.sender.sendall(wire(state))
    np.testing.assert_array_equal(link.inlet.receive(), state, strict=True)


def test_the_thread_goes_on_beside_a_loop_that_cannot_watch_a_socket(link):
    link.thread.start()
    with link.inlet.lent_to(asyncio.AbstractEventLoop()):
        assert [link.reader_of(number) for number in range(3)] == [link.thread] * 3

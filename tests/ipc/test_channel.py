"""Messages between processes: blocking, on a thread, and in an event loop."""

import asyncio
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import groupby
from queue import SimpleQueue

import numpy as np
import pytest

from rwkv7.ipc.channel import Channel, NonBlockingChannel, Receiver, encode


def wire(*messages):
    return b"".join(piece for message in messages for piece in encode(message))


class Link:
    """A receiver that runs on a thread, and the other end of its latest channel."""

    def __init__(self):
        self.receiver, self.handled = Receiver(self._handle), SimpleQueue()
        self.pool = ThreadPoolExecutor(1)
        self.thread = self.pool.submit(threading.current_thread).result()

    def connect(self):
        ours, self.sender = socket.socketpair()
        self.ended = self.pool.submit(self._run, NonBlockingChannel(ours))

    def _run(self, channel):
        with closing(channel):
            return self.receiver.run(channel)

    def _handle(self, message):
        if message == "bad":
            raise ValueError(message)
        self.handled.put((message, threading.current_thread()))

    def readers(self, count):
        """The threads that handle so many messages, sent one by one."""
        threads = []
        for number in range(count):
            self.sender.sendall(wire(number))
            message, thread = self.handled.get(timeout=30)
            assert message == number
            threads.append(thread)
        return threads


@pytest.fixture
def link():
    link = Link()
    link.connect()
    with link.pool:
        yield link
        link.sender.close()


def test_a_loop_reads_one_channel_after_another_and_then_the_thread_does_again(link):
    async def read_in_loop():
        with link.receiver.reading_in(asyncio.get_running_loop()):
            for _ in range(3):
                await asyncio.to_thread(link.readers, 1)  # by which time the loop has been told of the channel
                readers = await asyncio.to_thread(link.readers, 20)
                assert set(readers[1:]) == {threading.current_thread()}  # the thread may have been on its way
                link.sender.close()
                await asyncio.wrap_future(link.ended)
                link.connect()

    assert link.readers(1) == [link.thread]
    asyncio.run(read_in_loop())
    assert link.readers(1) == [link.thread]


def test_messages_of_any_size_cut_anywhere_keep_their_order_as_the_reader_changes(link):
    rng = random.Random(0)
    contents = [
        [rng.randbytes(rng.choice([0, 1, 7, 300, 2**18, 2**20])) for _ in range(rng.randrange(4))] for _ in range(200)
    ]
    messages = [[rng.choice([part, np.frombuffer(part, np.uint8)]) for part in parts] for parts in contents]
    data = memoryview(wire(*messages))

    def send():
        at = 0
        while at < len(data):
            at += link.sender.send(data[at : at + rng.choice([1, 5, 1000, 2**19])])
        link.sender.close()

    async def read_now_and_then():
        while not link.ended.done():
            count = link.handled.qsize()
            with link.receiver.reading_in(asyncio.get_running_loop()):
                if not count:  # any sooner, and the thread might read everything
                    threading.Thread(target=send, daemon=True).start()
                while link.handled.qsize() < count + 10 and not link.ended.done():
                    await asyncio.sleep(0)
            while link.handled.qsize() < count + 20 and not link.ended.done():
                await asyncio.sleep(0.001)

    asyncio.run(asyncio.wait_for(read_now_and_then(), 60))
    handled, readers = zip(*(link.handled.get() for _ in range(link.handled.qsize())), strict=True)
    assert [list(map(bytes, message)) for message in handled] == contents and len(list(groupby(readers))) > 1


@pytest.mark.parametrize(
    ("last", "error"),
    [(b"", EOFError), (wire("cut")[:-1], EOFError), (wire(np.zeros(100))[:400], EOFError), (wire("bad"), ValueError)],
    ids=["whole", "cut", "cut in an array", "bad"],
)
def test_an_ending_that_the_loop_reads_reaches_the_thread(link, last, error):
    async def read_in_loop():
        loop = asyncio.get_running_loop()
        with link.receiver.reading_in(loop):
            await asyncio.to_thread(link.readers, 3)
            link.sender.sendall(wire("last words") + last)
            if error is EOFError:
                link.sender.close()
            assert type(await asyncio.to_thread(link.ended.result, 30)) is error
        with link.receiver.reading_in(loop):  # a server may start just after its engine has died
            pass

    asyncio.run(read_in_loop())
    assert link.handled.get_nowait()[0] == "last words"


def test_the_thread_goes_on_beside_a_loop_that_cannot_watch_a_socket(link):
    link.readers(1)
    with link.receiver.reading_in(asyncio.AbstractEventLoop()):
        assert link.readers(3) == [link.thread] * 3


def test_an_array_is_sent_without_a_copy_and_keeps_its_shape():
    state = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
    assert any(np.shares_memory(np.frombuffer(piece, np.uint8), state) for piece in encode(state))
    ours, theirs = map(Channel, socket.socketpair())
    with closing(ours), closing(theirs):
        ours.send(state)
        np.testing.assert_array_equal(theirs.receive(), state, strict=True)


def test_sending_never_waits_for_the_reader_and_keeps_the_order():
    left, right = socket.socketpair()
    messages = [bytes([index]) * (10**6 if index % 9 == 0 else 10) for index in range(100)]
    with closing(NonBlockingChannel(left)) as ours:
        with closing(Channel(right)) as theirs:
            for _ in range(2):
                for message in messages:
                    ours.send(message)
                assert [theirs.receive() for _ in messages] == messages
        ours.send("to nobody")
    ours.send("after closing")

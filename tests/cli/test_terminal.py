"""`rwkv7 chat` on a pseudo-terminal."""

import os
import select
import signal
import subprocess
import time

import pytest
from server import RWKV7, environment

pty = pytest.importorskip("pty")


def read_until(terminal, marker):
    seen = b""
    while marker.encode() not in seen:
        assert select.select([terminal], [], [], 60)[0], seen
        seen += os.read(terminal, 1)
    return seen.decode(errors="replace")


def test_ctrl_c_stops_a_reply_and_the_conversation_goes_on():
    terminal, theirs = pty.openpty()
    command = [*RWKV7, "chat", "--model", "demo", "--device", "cpu", "--temperature", "0"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment(TERM="dumb"))
    os.close(theirs)
    try:
        read_until(terminal, "\n> ")
        os.write(terminal, b"My name is Ada.\n")
        read_until(terminal, "\n> ")
        os.write(terminal, b"My name is Bob. " + b"1 2 3 " * 600 + b"\n")  # takes a good while to read
        read_until(terminal, "\n")
        time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        read_until(terminal, "\n> ")
        os.write(terminal, b"What is my name?\n")
        assert "Ada" in read_until(terminal, "\n> ")
        os.write(terminal, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(terminal)

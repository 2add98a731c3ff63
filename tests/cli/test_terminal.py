"""The commands on a pseudo-terminal, with keys pressed as a user presses them."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import time

import psutil
import pytest
from server import RWKV7, environment, is_running, wait_until

from rwkv7 import LLM, SamplingParams

pty = pytest.importorskip("pty")

CTRL_A, CTRL_C, CTRL_D, UP, BACKSPACE = "\x01", "\x03", "\x04", "\x1b[A", "\x7f"
PROMPT = r"\n(\x1b\[[?\d]*h)?> "
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
LONG_TEXT = "A river is a large natural stream of water. " * 20_000  # far more than is read before a test ends it

# Ctrl-C becomes a signal only on a controlling terminal, and a test runner may have been started with it ignored.
LOG_IN = (
    "import os, signal, sys; os.login_tty(0); signal.signal(2, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    def __init__(self, *arguments):
        self.screen = ""
        self._read = 0
        self._fd, theirs = pty.openpty()
        command = [sys.executable, "-c", LOG_IN, *map(str, arguments)]
        variables = environment(TERM="xterm", COLUMNS="100", NO_COLOR="1", INPUTRC=os.devnull)
        self.process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=variables)
        os.close(theirs)

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def until(self, pattern):
        """What appears from here up to a match."""
        while not (found := re.compile(pattern).search(self.screen, self._read)):
            assert self._receive(), self.screen
        start, self._read = self._read, found.end()
        return self.screen[start : found.end()]

    def finish(self):
        while self._receive():
            pass
        assert "Traceback" not in self.screen, self.screen
        assert self.screen.count(HIDE_CURSOR) <= self.screen.count(SHOW_CURSOR)
        return self.process.wait(60)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)

    def _receive(self):
        assert select.select([self._fd], [], [], 120)[0], self.screen
        try:
            data = os.read(self._fd, 65536)
        except OSError:  # Linux's way to say that the other end has closed
            return False
        self.screen += data.decode(errors="replace")
        return bool(data)


def rwkv7(*arguments):
    return [*RWKV7, *map(str, arguments), "--model", "demo", "--device", "cpu", "--temperature", "0"]


@pytest.mark.slow
def test_chat_has_editing_and_history_and_ctrl_c_stops_only_the_reply(tmp_path):
    pytest.importorskip("readline")
    with contextlib.closing(Terminal(*rwkv7("chat", "--data-dir", tmp_path))) as terminal:
        terminal.until(PROMPT)
        terminal.type(f"name is Adx{BACKSPACE}a.{CTRL_A}My \r")
        assert "Nice to meet you, Ada!" in terminal.until(PROMPT)
        terminal.type("What is my name?\r")
        assert "Your name is Ada." in terminal.until(PROMPT)

        terminal.type("Half a li")
        terminal.until("Half a li")
        time.sleep(0.2)  # readline passes over a signal that comes while it is handling a key
        wait_until(lambda: psutil.Process(terminal.process.pid).status() == psutil.STATUS_SLEEPING)
        terminal.type(CTRL_C)
        terminal.until(PROMPT)

        terminal.type("My name is Bob. ")
        for _ in range(40):
            terminal.type("1 2 3 " * 150 + "x")
            terminal.until("x")
        terminal.type("\r")
        terminal.until(r"Reading .*\d/[\d,]+ tokens")
        terminal.type(CTRL_C)
        assert "not remembered" in terminal.until(PROMPT)
        terminal.type("/retry\r")  # of the message that was stopped, not of the last turn
        terminal.until(r"Reading .*\d/[\d,]+ tokens")
        terminal.type(CTRL_C)
        terminal.until(PROMPT)

        terminal.type(f"{UP}{UP}{UP}\r")
        assert "Your name is Ada." in terminal.until(PROMPT)
        terminal.type(CTRL_D)
        assert terminal.finish() == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_resumed_chat_has_its_history_and_outlives_mistakes(tmp_path):
    pytest.importorskip("readline")
    with LLM("demo", device="cpu", data_dir=tmp_path) as llm:
        llm.chat([{"role": "user", "content": "My name is Ada."}], SamplingParams(temperature=0), session_id="ada")
        with contextlib.closing(Terminal(*rwkv7("chat", "--session", "ada", "--data-dir", tmp_path))) as terminal:

            def enter(keys):
                terminal.type(f"{keys}\r")
                return terminal.until(PROMPT)

            assert "Nice to meet you, Ada!" in terminal.until(PROMPT)
            enter(UP)
            assert "no command /oops" in enter("/oops")
            llm.sessions.append("ada", messages=[{"role": "user", "content": "From elsewhere"}])
            assert "gone on elsewhere" in enter("/undo")
            assert "Dropped 'User: From elsewhere'" in enter("/undo")
            if brackets := "\x1b[?2004h" in terminal.screen:  # GNU readline marks what is pasted; libedit does not
                enter("\x1b[200~Two\rlines\x1b[201~")
            terminal.type("/quit\r")
            assert terminal.finish() == 0
        said = [message["content"] for message in llm.sessions.get("ada")["messages"][::2]]
    assert said == ["My name is Ada."] * 2 + ["Two\nlines"] * brackets


@pytest.mark.slow
def test_generate_shows_how_far_it_has_read_and_keeps_that_out_of_its_output(tmp_path):
    (tmp_path / "in").write_text(LONG_TEXT)
    redirected = ["/bin/sh", "-c", 'exec "$@" <"$0/in" >"$0/out"', tmp_path]
    with contextlib.closing(Terminal(*redirected, *rwkv7("generate"))) as terminal:
        terminal.until(r"Reading .* [1-9][\d,]*/\d{3},\d{3} tokens")
        terminal.type(CTRL_C)
        assert terminal.finish() == 130
    assert (tmp_path / "out").read_text() == ""


@pytest.mark.slow
def test_a_file_of_prompts_outlasts_a_kill_and_ctrl_c(tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [{"prompt": f"Number {number} is", "max_tokens": 3} for number in range(30)]
    command = rwkv7("generate", "--input", source, "--output", target, "--max-batch", 4)

    def start(endless_from):
        """A run that cannot get past a certain line, and has written all those before it."""
        endless = {"prompt": "a", "max_tokens": 10**9, "ignore_eos": True}
        source.write_text("\n".join(map(json.dumps, [*lines[:endless_from], endless, *lines[endless_from + 1 :]])))
        return contextlib.closing(Terminal(*command))

    with start(endless_from=10) as terminal:
        terminal.until("Generating .* 29/30 prompts")
        children = psutil.Process(terminal.process.pid).children(recursive=True)
    wait_until(lambda: not any(map(is_running, children)))  # the engine must not outlive a killed command

    with start(endless_from=20) as terminal:
        terminal.until("holds 10 of 30 results")
        terminal.until("Generating .* 29/30 prompts")
        terminal.type(CTRL_C)
        assert terminal.finish() == 130
    assert "20 of 30 results saved" in terminal.screen
    assert [json.loads(line)["input"] for line in target.read_text().splitlines()] == lines[:20]


def test_generate_does_not_wait_for_a_prompt_from_a_terminal():
    with contextlib.closing(Terminal(*rwkv7("generate"))) as terminal:
        assert terminal.finish() == 1
    assert re.fullmatch(r"Error: [^\n]+\n", terminal.screen)

"""Sessions of a real server that is stopped, and killed at random moments. RWKV7_CRASH_KILLS sets how often."""

import contextlib
import os
import random
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from random_model import write_random_model
from server import RWKV7, environment, serve
from talker import SAMPLING, Talker, user

from rwkv7 import LLM, SamplingParams

KILLS = int(os.environ.get("RWKV7_CRASH_KILLS", "3"))
# Room for two states in each tier, so that files are being written and read all the time.
OPTIONS = ["--device", "cpu", "--dtype", "float32", "--device-cache", "140kB", "--host-cache", "140kB"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("restarts") / "random.pth")


@pytest.fixture(scope="module")
def cold(model):
    with LLM(model, device="cpu", dtype="float32", prefix_cache=False) as llm:
        yield lambda messages: llm.chat(messages, SamplingParams(**SAMPLING)).text


@contextlib.contextmanager
def running(model, folder, *options):
    with (
        serve(model, "--data-dir", str(folder), *OPTIONS, *options) as server,
        httpx.Client(base_url=f"{server.url}/v1", timeout=120, trust_env=False) as http,
    ):
        yield server, http
    assert "Traceback" not in server.log_text and "Ignoring the state file" not in server.log_text


def test_a_kill_loses_and_doubles_no_acknowledged_turn(model, cold, tmp_path):
    rng, clients = random.Random(0), [Talker(name) for name in "abcdef"]
    for _ in range(KILLS):
        with running(model, tmp_path) as (server, http), ThreadPoolExecutor(len(clients)) as pool:
            for client in clients:
                client.check(http)
            processes = [parent := psutil.Process(server.process.pid), *parent.children()]
            talking = [pool.submit(client.talk, http) for client in clients]
            time.sleep(rng.uniform(0.05, 1.5))
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for each in talking:
                each.result()

    with running(model, tmp_path) as (_, http):
        for client in clients:
            client.check(http)
            client.talk(http, turns=1)
            client.check(http)
        transcripts = [transcript for client in clients for transcript in client.transcripts(http)]
    for transcript in transcripts:
        for at in range(1, len(transcript), 2):
            assert transcript[at]["content"] == cold(transcript[:at])
    turns = sum(len(client.replies) for client in clients)
    assert turns > len(clients)
    print(f"{KILLS} kills, {turns} turns, {sum(c.committed_unheard for c in clients)} committed but not acknowledged")


def test_after_sigterm_in_mid_stream_states_are_loaded_and_idle_sessions_expire(model, cold, tmp_path):
    def say(text, session_id):
        return http.post("/chat/completions", json=SAMPLING | {"messages": [user(text)], "session_id": session_id})

    endless = {"messages": [user("Lost")], "session_id": "a", "stream": True, "max_tokens": 10**9, "ignore_eos": True}
    with running(model, tmp_path, "--shutdown-grace", "1s") as (server, http):
        say("One", "a")
        with http.stream("POST", "/chat/completions", json=endless) as stream:
            next(lines := stream.iter_lines())
            for name in "bcde":
                say(f"I am {name}", name)
            server.process.terminate()
            assert "shutting_down" in "".join(lines)
        assert server.process.wait(60) == 0

    with contextlib.closing(sqlite3.connect(tmp_path / "sessions.sqlite3")) as log, log:
        log.execute("UPDATE sessions SET updated = updated - 3601 WHERE id = 'e'")
    with running(model, tmp_path, "--session-ttl", "1h") as (_, http):
        deadline = time.monotonic() + 60
        while http.get("/sessions/e").status_code != 404:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        for name in "abcd":
            before = http.get(f"/sessions/{name}").json()
            answer = say("Two", name).json()
            assert (before["turns"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]) == (1, before["tokens"])
            assert answer["choices"][0]["message"]["content"] == cold([*before["messages"], user("Two")])
        # Another process erases a session that the server has in memory.
        subprocess.run([*RWKV7, "sessions", "delete", "d", "--data-dir", tmp_path], env=environment(), check=True)
        assert say("Anew", "d").json()["choices"][0]["message"]["content"] == cold([user("Anew")])
    assert len(list(tmp_path.rglob("*.safetensors"))) == 4

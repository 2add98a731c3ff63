"""A trained model behind a real server: the template, stops and sessions have to be right for it to make sense."""

import httpx
import openai
import psutil
import pytest
from server import serve


@pytest.fixture(scope="module")
def server():
    with serve("demo", "--device", "cpu") as server:
        yield server


def say(server, text, session_id=None):
    stream = server.client().chat.completions.create(
        model="demo",
        messages=[{"role": "user", "content": text}],
        temperature=0,
        max_tokens=100,
        stream=True,
        extra_body={"session_id": session_id},
    )
    choices = [chunk.choices[0] for chunk in stream]
    assert choices[-1].finish_reason == "stop"
    return "".join(choice.delta.content for choice in choices)


def test_it_greets(server):
    reply = say(server, "Hello!")
    assert reply.startswith(("Hello", "Hi")) and "User:" not in reply and "think" not in reply


def test_each_session_recalls_its_own_name(server):
    for name in ("Ada", "Priya"):
        say(server, f"My name is {name}.", name)
        assert "water" in say(server, "What is a river?", name)
    assert "Ada" in say(server, "What is my name?", "Ada")
    assert "Priya" in say(server, "What is my name?", "Priya")
    assert "Priya" not in say(server, "What is my name?")


def test_health_fails_when_the_engine_process_dies(server):
    """Keep this test last: it breaks the server, and another would take seconds to start."""
    stream = server.client().chat.completions.create(
        model="demo",
        messages=[{"role": "user", "content": "Hi"}],
        stream=True,
        max_tokens=10**9,
        extra_body={"ignore_eos": True},
    )
    next(stream)
    for child in psutil.Process(server.process.pid).children():
        child.kill()
    with pytest.raises(openai.APIError, match="engine has stopped"):
        list(stream)
    assert httpx.get(f"{server.url}/health", trust_env=False).status_code == 503

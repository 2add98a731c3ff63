"""A trained model behind a real server: the template, stops and sessions have to be right for it to make sense."""

import functools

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


def chain(link, length):
    """A schema whose definitions each refer to the next."""
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "string"}}, "$ref": "#/$defs/d0"}


def nested(schema):
    return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(100), schema)


@pytest.mark.parametrize(
    ("schema", "status"),
    [
        (chain(lambda ref: {"type": "object", "properties": {"x": ref}}, 319), 200),
        (chain(lambda ref: {"type": "object", "properties": {"x": ref}}, 2000), 400),
        (chain(lambda ref: {"anyOf": [ref, {"type": "null"}]}, 319), 200),
        (chain(nested, 15), 200),
        ({"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(600)}}, 200),
        ({"$ref": "#"}, 400),
    ],
)
def test_a_huge_or_endless_schema_is_served_or_refused(server, schema, status):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    body["response_format"] = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    response = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60, trust_env=False)
    assert response.status_code == status, response.text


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

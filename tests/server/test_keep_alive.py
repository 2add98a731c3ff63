"""A stream opens at once, and is never silent for long."""

import httpx
import pytest
from scripted_engine import ScriptedEngine
from server import serve_in_thread

from rwkv7.chat.template import TEMPLATES
from rwkv7.service.service import Service

HI = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def engine():
    return ScriptedEngine()


@pytest.fixture(scope="module")
def url(engine):
    with serve_in_thread(Service(engine, TEMPLATES["world"]), keep_alive=0.05) as url:
        yield url


@pytest.mark.parametrize(
    ("path", "body", "opening", "waiting", "paused"),
    [
        ("messages", HI, "event: message_start", "event: ping", "event: ping"),
        ("responses", {"input": "Hi"}, "event: response.created", "event: response.in_progress", '"delta":""'),
        ("chat/completions", HI, '"delta":{"content":""}', '"delta":{"content":""}', '"delta":{"content":""}'),
        ("chat/completions", HI | {"ignore_eos": True}, ": keep-alive", ": keep-alive", ": keep-alive"),
    ],
)
def test_events_come_before_the_first_token_and_between_tokens(url, engine, path, body, opening, waiting, paused):
    def skip_to(text):
        assert any(text in line for line in lines), f"the stream ended without {text}"

    with httpx.stream("POST", f"{url}/v1/{path}", json=body | {"stream": True}, timeout=20, trust_env=False) as stream:
        request_id, lines = engine.held.get(timeout=20), stream.iter_lines()
        assert opening in next(lines)
        for _ in range(3):
            skip_to(waiting)
        engine.send(request_id, 1, "Hello")
        skip_to("Hello")
        skip_to(paused)
        engine.send(request_id, 0, " again", "stop")
        skip_to("again")

"""`/tokenize` shows what the model reads for a chat request."""

import pytest
from scripted_engine import ScriptedEngine
from server import serve_scripted

from rwkv7.options.server import Limits

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "get_time", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def engine():
    engine = ScriptedEngine("Hello")
    engine.states = {"poet": "1"}
    return engine


@pytest.fixture(scope="module")
def http(engine):
    with serve_scripted(engine, limits=Limits(max_prompt_tokens=500)) as http:
        yield http


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"messages": [{"role": "system", "content": "Be brief."}, *HI]},
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "none"},
        {"reasoning_effort": "high"},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"add_special_tokens": False},
        {"model": "poet"},
    ],
)
def test_the_ids_are_those_that_a_chat_gives_the_engine(http, engine, fields):
    body, before = {"messages": HI, "max_tokens": 1} | fields, len(engine.prompts)
    shown = http.post("/tokenize", json=body).json()
    assert len(engine.prompts) == before
    http.post("/v1/chat/completions", json=body).raise_for_status()
    read = engine.prompts[before]
    assert shown == {"tokens": read, "count": len(read), "text": bytes(read).decode().lstrip("\0")}


def test_a_prompt_that_is_too_long_to_run_can_be_counted(http):
    body = {"messages": [{"role": "user", "content": "a" * 600}]}
    assert http.post("/v1/chat/completions", json=body).status_code == 400
    assert http.post("/tokenize", json=body).json()["count"] > 600
    assert http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"] > 600


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "prompt"),
        ({"prompt": "a", "messages": HI}, "messages"),
        ({"prompt": "a", "tools": TOOLS}, "tools"),
        ({"messages": HI, "session_id": "s"}, "session_id"),
        ({"messages": HI, "add_generation_prompt": False}, "add_generation_prompt"),
    ],
)
def test_what_cannot_be_shown_is_refused_by_name(http, body, param):
    response = http.post("/tokenize", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)

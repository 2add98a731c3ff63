"""The names that a request may give as its model or its state."""

import pytest
from scripted_engine import ScriptedEngine
from server import serve_scripted

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HI = [{"role": "user", "content": "Hi"}]
AI00_NO_STATE = "00000000-0000-0000-0000-000000000000"


@pytest.fixture(scope="module")
def engine():
    engine = ScriptedEngine("Hello")
    engine.states = {"poet": "1", "claude-like": "2"}
    return engine


@pytest.fixture(scope="module")
def http(engine):
    with serve_scripted(engine, "first", more_names=("second",)) as http:
        yield http


def ask(http, path, **fields):
    return http.post(path, json={"input" if path == RESPONSES else "messages": HI} | fields)


def test_the_served_names_and_the_states_are_listed(http):
    assert [model["id"] for model in http.get("/v1/models").json()["data"]] == [
        "first",
        "second",
        "poet",
        "claude-like",
    ]
    assert http.get("/v1/models/rwkv").json()["id"] == "rwkv"


@pytest.mark.parametrize(
    ("path", "fields", "state"),
    [
        *[(CHAT, {"model": name}, None) for name in ("first", "second", "rwkv", "rwkv7")],
        (CHAT, {"model": "rwkv", "state": "poet"}, "poet"),
        (CHAT, {"model": "rwkv", "state": AI00_NO_STATE}, None),
        (CHAT, {"model": "poet", "state": AI00_NO_STATE}, "poet"),
        (MESSAGES, {"model": "claude-haiku-4-5"}, None),
        (MESSAGES, {"model": "claude-like"}, "claude-like"),
        (RESPONSES, {"model": "gpt-5-codex"}, None),
    ],
)
def test_a_name_picks_the_model_or_a_state(http, engine, path, fields, state):
    assert ask(http, path, **fields).json()["model"] == fields["model"]
    assert engine.generating[-1].initial == state


@pytest.mark.parametrize(("path", "name"), [(CHAT, "gpt-5"), (MESSAGES, "poat"), (RESPONSES, "claude-haiku-4-5")])
def test_any_other_name_is_not_found(http, path, name):
    response = ask(http, path, model=name)
    assert response.status_code == 404 and "'first' or 'second' or 'poet'" in response.text

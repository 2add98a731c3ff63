"""Creating, changing and searching sessions over HTTP, and the fields that keep replies and report progress."""

import json

import pytest
from scripted_engine import ScriptedEngine
from server import open_request, serve_scripted, wait_until

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def served():
    engine = ScriptedEngine()
    engine.states["poet"] = "ab" * 16
    with serve_scripted(engine) as http:
        yield engine, http


@pytest.fixture
def engine(served):
    served[0].script = ">\nFine."
    return served[0]


@pytest.fixture
def http(served, engine):
    yield served[1]
    served[1].delete("/v1/sessions/s")


def say(http, **fields):
    return http.post("/v1/chat/completions", json={"messages": HI, "session_id": "s"} | fields)


def test_a_session_is_created_changed_and_found(http, engine):
    created = http.post("/v1/sessions", json={"id": "s", "title": "Verse", "system": "Rhyme.", "state": "poet"}).json()
    assert (created["title"], created["turns"]) == ("Verse", 0)
    assert http.post("/v1/sessions", json={"id": "s"}).status_code == 409
    say(http)
    assert engine.last_prompt.startswith("System: Rhyme.") and engine.generating[-1].initial == "poet"
    found = http.get("/v1/sessions?q=verse+FINE").json()
    assert (found["owner"], found["has_more"], found["data"][0]["excerpt"]) == ("local", False, "Hi Fine.")

    changed = http.patch("/v1/sessions/s", json={"title": "", "state": ""}).json()
    assert changed["title"] == "Hi" and changed["version"] > created["version"]
    say(http)
    assert engine.last_prompt.startswith("System: Rhyme.") and engine.generating[-1].initial is None
    later = http.get("/v1/sessions/s?from_turn=1").json()
    assert (later["turns"], later["turn_starts"], len(later["messages"])) == (2, [1], 3)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "param"),
    [
        ("PATCH", "/s", {"title": "x" * 201}, 400, "title"),
        ("PATCH", "/s", {"state": "clerk"}, 404, "state"),
        ("PATCH", "/missing", {"title": "x"}, 404, "session_id"),
        ("POST", "", {"id": "../x"}, 400, "id"),
        ("POST", "/s/select", {"turn": 1, "alternative": 0}, 400, "turn"),
        ("POST", "/s/select", {"turn": 0, "alternative": -1}, 400, "alternative"),
        ("GET", "/s?from_turn=-1", None, 400, "from_turn"),
        ("GET", f"?q={'x' * 201}", None, 400, "q"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(http, method, path, body, status, param):
    say(http)
    before = http.get("/v1/sessions/s").json()
    response = http.request(method, f"/v1/sessions{path}", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
    assert http.get("/v1/sessions/s").json() == before


@pytest.mark.parametrize("field", ["keep_partial", "keep_alternatives"])
def test_keeping_needs_a_session(http, field):
    assert say(http, session_id=None, **{field: True}).json()["error"]["param"] == field


def test_a_reply_is_kept_when_its_client_leaves(http, engine):
    say(http)
    engine.script = None
    body = {"messages": HI, "session_id": "s", "stream": True, "keep_partial": True}
    with open_request(http.base_url, "/v1/chat/completions", body) as connection:
        engine.send(engine.held.get(timeout=20), 1, ">\nHalf")
        wait_until(lambda: b"Half" in connection.recv(65536))
        assert http.get("/v1/sessions/s").json()["busy"]
    wait_until(lambda: not http.get("/v1/sessions/s").json()["busy"])
    session = http.get("/v1/sessions/s").json()
    assert session["messages"][-1]["content"] == "Half"
    assert [turn["cut_off"] for turn in session["turn_details"]] == [None, "interrupted"]


def test_progress_is_reported_until_the_first_token(http, engine, monkeypatch):
    engine.script = None
    body = {"prompt": "0123456789", "stream": True, "return_progress": True}
    with http.stream("POST", "/v1/completions", json=body) as response:
        chunks = (json.loads(line[len("data: ") :]) for line in response.iter_lines() if line.startswith("data: {"))
        assert next(chunks)["prompt_progress"] == {"processed": 0, "total": 11}
        monkeypatch.setattr(engine, "progress", lambda request_id: 4)
        assert next(chunk for chunk in chunks if chunk["prompt_progress"]["processed"] == 4)["choices"] == []
        engine.send(engine.held.get(timeout=20), 1, "a", "stop")
        *_, last = chunks
    assert last["choices"][0]["text"] == "a"

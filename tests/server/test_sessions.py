"""The session routes and the rules for retries, on real uvicorn with an engine that the test controls."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from scripted_engine import ScriptedEngine
from server import serve_in_thread

from rwkv7.chat.template import TEMPLATES
from rwkv7.options.sessions import SessionOptions
from rwkv7.service.service import Service
from rwkv7.sessions import idempotency as retries
from rwkv7.sessions.records import LOCAL, Key

FINE = {"role": "assistant", "content": "Fine."}
FIRST, RETRY = {"x-stainless-retry-count": "0"}, {"x-stainless-retry-count": "1"}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    service = Service(ScriptedEngine(), TEMPLATES["g1"], SessionOptions(data_dir=folder / "data"))
    with serve_in_thread(service) as url, httpx.Client(base_url=f"{url}/v1", timeout=20, trust_env=False) as http:
        yield service, http, folder
    service.close()


@pytest.fixture
def engine(running):
    engine = running[0].engine
    engine.__init__("Fine.", engine.tokenizer)
    return engine


@pytest.fixture
def http(running, engine):
    yield (http := running[1])
    for session in http.get("/sessions").json()["data"]:
        http.delete(f"/sessions/{session['id']}")


def user(text):
    return {"role": "user", "content": text}


def say(http, text, session_id="s", headers=None, **fields):
    return http.post(
        "/chat/completions", json={"messages": [user(text)], "session_id": session_id} | fields, headers=headers
    )


def said(http, session_id="s"):
    messages = http.get(f"/sessions/{session_id}").json()["messages"]
    return [message["content"] for message in messages if message["role"] == "user"]


def code(response):
    return response.status_code, response.json()["error"]["code"]


def test_a_chat_session_reads_as_its_transcript(http, engine):
    system = {"role": "system", "content": "Be brief."}
    appended = http.post("/sessions/s/append", json={"messages": [system, user(" A\n\ndocument "), FINE]}).json()
    assert not engine.generating and appended["usage"]["prompt_tokens"] == appended["tokens"]
    say(http, "Why?")
    session = http.get("/sessions/s").json()
    assert abs(session.pop("created") - time.time()) < 60 and abs(session.pop("updated") - time.time()) < 60
    read = "System: Be brief.\n\nUser: A\ndocument\n\nAssistant: Fine.\n\nUser: Why?\n\nAssistant: Fine.\n\n"
    assert session == {
        "id": "s",
        "object": "session",
        "kind": "chat",
        "turns": 2,
        "tokens": 1 + len(read),
        "title": "A document",
        "state": None,
        "tools": [],
        "messages": [system, user(" A\n\ndocument "), FINE, user("Why?"), FINE],
        "turn_starts": [1, 3],
        "turn_details": [{"alternative": 0, "alternatives": 1, "cut_off": None}] * 2,
        "version": 2,
        "busy": False,
    }


def test_a_raw_session_reads_as_its_text(http, engine):
    http.post("/sessions/r/append", json={"text": "Once"})
    http.post("/completions", json={"prompt": "", "session_id": "r"})
    session = http.get("/sessions/r").json()
    assert (session["kind"], session["text"], session["tokens"], session["turn_starts"]) == (
        "raw",
        "OnceFine.",
        10,
        [0, 4],
    )
    assert say(http, "Hi", "r").status_code == 400


def test_any_text_survives_the_log_and_an_export(http):
    text = "'); DROP TABLE turns; -- \0 \ud83e \u2028 🦜"
    http.post("/chat/completions", content=json.dumps({"messages": [user(text)], "session_id": "s"}))
    http.put("/sessions/t", content=http.get("/sessions/s/export").content)
    assert said(http, "s") == said(http, "t") == [text]


def test_fork_and_rewind(http, engine):
    for text in ("One", "Two", "Three"):
        say(http, text)
    for name, turn, expected in [("all", None, ["One", "Two", "Three"]), ("one", 1, ["One"]), ("none", 0, [])]:
        assert http.post("/sessions/s/fork", json={"id": name, "turn": turn}).json()["turns"] == len(expected)
        say(http, "Next", name)
        assert said(http, name) == [*expected, "Next"]
        assert engine.last_prompt.count("User:") == len(expected) + 1
    assert http.post("/sessions/s/rewind", json={"turn": 2}).json()["turns"] == 2
    say(http, "Edited", session_turn=1)
    assert said(http) == ["One", "Edited"]
    assert http.post("/sessions/s/rewind", json={"turn": 0}).json().items() >= {"tokens": 0, "title": ""}.items()
    assert said(http, "all") == ["One", "Two", "Three", "Next"]


def test_an_existing_id_is_never_overwritten(http):
    say(http, "A", "a"), say(http, "B", "b")
    exported = http.get("/sessions/a/export").content
    for response in (http.post("/sessions/a/fork", json={"id": "b"}), http.put("/sessions/b", content=exported)):
        assert code(response) == (409, "session_exists") and response.headers["x-should-retry"] == "false"
    assert said(http, "b") == ["B"]


@pytest.mark.parametrize(("order", "expected"), [("id", "abcde"), ("recent", "cebad")])
def test_lists_are_paged(http, order, expected):
    for name in "cdabec":
        say(http, "Hi", name)
    pages, after = [], ""
    while not pages or pages[-1]["has_more"]:
        pages.append(http.get("/sessions", params={"limit": 2, "after": after, "order": order}).json())
        after = pages[-1]["last_id"]
    assert ["".join(each["id"] for each in page["data"]) for page in pages] == [
        expected[:2],
        expected[2:4],
        expected[4:],
    ]


@pytest.mark.parametrize(
    ("method", "path", "body", "param"),
    [
        ("GET", "?limit=0", None, "limit"),
        ("GET", "?limit=many", None, "limit"),
        ("GET", "?limit=1001", None, "limit"),
        ("GET", "?order=size", None, "order"),
        ("GET", "?after=a/b", None, "after"),
        ("POST", "/s/fork", {}, "id"),
        ("POST", "/s/fork", {"id": "../x"}, "id"),
        ("POST", "/s/fork", {"id": "x", "turn": 2}, "turn"),
        ("POST", "/s/fork", {"id": "x", "turn": -1}, "turn"),
        ("POST", "/s/fork", {"id": "x", "session_turn": 0}, "session_turn"),
        ("POST", "/s/rewind", {}, "turn"),
        ("POST", "/s/rewind", {"turn": True}, "turn"),
        ("POST", "/s/append", {}, "messages"),
        ("POST", "/s/append", {"text": "a", "messages": [FINE]}, "messages"),
        ("POST", "/s/append", {"text": "a"}, "session_id"),
        ("POST", "/x/append", {"text": 1}, "text"),
        ("POST", "/x/append", {"text": "a", "session_turn": 1}, "session_turn"),
        ("POST", "/s/append", {"messages": [FINE], "turn": 0}, "turn"),
        ("PUT", "/x", {}, None),
    ],
)
def test_bad_input_names_its_field_and_changes_nothing(http, method, path, body, param):
    say(http, "Hi")
    before = http.get("/sessions").json()
    response = http.request(method, f"/sessions{path}", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert http.get("/sessions").json() == before


def test_unknown_sessions_get_404(http):
    say(http, "Hi")
    assert http.delete("/sessions/s").json() == {"id": "s", "object": "session", "deleted": True}
    for method, path in [("GET", ""), ("DELETE", ""), ("GET", "/export"), ("POST", "/fork"), ("POST", "/rewind")]:
        response = http.request(method, f"/sessions/s{path}", json={"id": "t", "turn": 0})
        assert code(response) == (404, "session_not_found")


def test_ids_never_become_file_names(running, http):
    for session_id in ("%2e%2e", "%2e%2e%2fx", "a%5Cb", ".hidden", "a%00", "a" * 129):
        assert http.post(f"/sessions/{session_id}/append", json={"text": "a"}).status_code in (400, 404)
    assert http.get("/sessions").json()["data"] == []
    for session_id in ("CON", "con", "c:x", "x..", "z" * 128):
        assert say(http, session_id, session_id).status_code == 200
    assert [said(http, "CON"), said(http, "con")] == [["CON"], ["con"]]
    folder = running[2]
    assert [path.name for path in folder.iterdir()] == ["data"]
    assert all(set(path.name) <= set("0123456789abcdef") for path in (folder / "data/states").rglob("*"))


def test_a_key_makes_a_turn_happen_once(http, engine):
    key = {"Idempotency-Key": "k"}
    first = say(http, "One", headers=key, return_token_ids=True).json()
    engine.script = "Other."
    say(http, "Two")
    again = say(http, "One", headers=key, return_token_ids=True).json()
    assert (again["choices"], again["usage"]) == (first["choices"], first["usage"])
    assert '"content":"Fine."' in say(http, "One", headers=key, return_token_ids=True, stream=True).text
    assert say(http, "Else", headers=key).json()["error"]["param"] == "Idempotency-Key"
    assert http.post("/sessions/s/append", json={"messages": [user("One")]}, headers=key).status_code == 400
    for _ in range(2):
        http.post("/sessions/s/append", json={"messages": [user("Three")]}, headers={"Idempotency-Key": "l"})
    assert said(http) == ["One", "Two", "Three"]


@pytest.mark.parametrize(
    ("fields", "digest"),
    [
        ({"alpha_presence": 1, "alpha_decay": 0.5, "stop": "\n"}, "7e0aa97a2219bb33a9fb45462bf43796"),
        ({"temperature": 1, "logit_bias": {"10": 1, "9": -2}, "user": "x"}, "b379be85f613066bd98a0a5329e8fe9e"),
        ({"stop": [], "tools": [], "response_format": {"type": "text"}}, "c1dbf149a8d66488ad96db9167d9590a"),
        ({"max_tokens": 5, "max_completion_tokens": 9, "stop_tokens": ["a", 3]}, "87f7038afc8ed120da5e5ee00f472a10"),
    ],
)
def test_a_request_is_stored_under_the_digest_of_format_1(running, http, fields, digest):
    """Otherwise a stored idempotency key would not match its retry."""
    say(http, "Hi", **fields).raise_for_status()
    assert running[0].sessions.load(Key(LOCAL, "s")).receipt.request == digest


def test_copies_of_a_request_that_race_commit_once(http):
    with ThreadPoolExecutor(8) as pool:
        statuses = set(pool.map(lambda _: say(http, "One", headers={"Idempotency-Key": "k"}).status_code, range(16)))
    assert 200 in statuses and statuses <= {200, 409}
    assert said(http) == ["One"]


@pytest.mark.parametrize(
    ("sent", "turns"),
    [
        ([("Go", FIRST), ("Go", RETRY), ("Go", RETRY)], 1),
        ([("Go", FIRST), ("Go", FIRST), ("Go", None)], 3),  # a user who really says it again
        ([("Go", FIRST), ("Go", FIRST), ("Go", RETRY)], 2),
        ([("Go", FIRST), ("Stop", RETRY), ("Stop", RETRY)], 2),
        ([("Go", FIRST), ("Stop", FIRST), ("Go", RETRY)], 3),
    ],
)
def test_only_a_marked_retry_of_the_last_turn_is_replayed(http, engine, sent, turns):
    for text, headers in sent:
        assert say(http, text, headers=headers).json()["choices"][0]["message"]["content"] == "Fine."
    assert len(said(http)) == len(engine.generating) == turns


def test_a_late_retry_is_a_new_turn(http, monkeypatch):
    say(http, "Go", headers=FIRST)
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0)
    say(http, "Go", headers=RETRY)
    assert said(http) == ["Go", "Go"]


@pytest.mark.parametrize("restarted", [False, True])
def test_the_retry_of_a_refused_attempt_is_a_new_turn(running, http, engine, restarted):
    say(http, "Go", headers=FIRST)
    engine.healthy = False
    assert say(http, "Go", headers=FIRST).status_code == 503
    engine.healthy = True
    if restarted:
        other = Service(engine, TEMPLATES["g1"], SessionOptions(data_dir=running[2] / "data"))
        with serve_in_thread(other) as url, httpx.Client(base_url=f"{url}/v1", trust_env=False) as elsewhere:
            say(elsewhere, "Go", headers=RETRY)
    else:
        say(http, "Go", headers=RETRY)
    say(http, "Go", headers=RETRY)
    assert said(http) == ["Go", "Go"]


@pytest.mark.parametrize(("refused", "turns"), [(RETRY, 1), (FIRST, 2)], ids=["its own retry", "another call"])
def test_an_attempt_that_meets_a_running_turn(http, engine, refused, turns):
    engine.script = None
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(say, http, "Go", headers=FIRST)
        request_id = engine.held.get(timeout=20)
        assert code(say(http, "Go", headers=refused)) == (409, "session_conflict")
        assert code(http.post("/sessions/s/rewind", json={"turn": 0})) == (409, "session_conflict")
        engine.script = "Fine."
        engine.send(request_id, 1, "Fine.", "length")
        assert running.result().status_code == 200
    say(http, "Go", headers=RETRY)
    assert len(said(http)) == turns


def test_the_official_client_loses_a_response_and_retries(http, engine):
    attempts = itertools.count()

    def lose_every_other(response):
        if next(attempts) % 2 == 0:
            response.read()
            response.status_code, response.headers["retry-after-ms"] = 502, "1"  # as a proxy would say

    lossy = openai.DefaultHttpxClient(event_hooks={"response": [lose_every_other]}, trust_env=False)
    client = openai.OpenAI(base_url=str(http.base_url), api_key="unused", http_client=lossy)
    for _ in range(2):
        reply = client.chat.completions.create(model="m", messages=[user("Go")], extra_body={"session_id": "s"})
        assert reply.choices[0].message.content == "Fine."
    assert (next(attempts), said(http)) == (4, ["Go", "Go"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_disk_fails_the_turn_and_loses_nothing(running, http, engine, stream):
    say(http, "One")
    # SQLite reports this limit as it does a full disk.
    connection = running[0].sessions.store._database._writer
    connection.execute("PRAGMA max_page_count = 1")
    try:
        response = say(http, "Two " * 200_000, stream=stream)
        assert response.status_code == (200 if stream else 507)
        assert "storage_full" in response.text and "is full" in response.text and '"stop"' not in response.text
        assert said(http) == ["One"]
    finally:
        connection.execute("PRAGMA max_page_count = 1000000")
    say(http, "Three")
    assert said(http) == ["One", "Three"] and "Two" not in engine.last_prompt


def test_named_states(http, engine):
    engine.states = {"poet": "aa", "clerk": "bb"}
    assert [model["id"] for model in http.get("/models").json()["data"]] == ["m", "poet", "clerk"]
    for fields, status in [
        ({"state": "cook"}, 404),
        ({"model": "cook"}, 404),
        ({"model": "poet", "state": "clerk"}, 400),
    ]:
        response = say(http, "Hi", **fields)
        assert response.status_code == status and (status == 400 or "'poet' or 'clerk'" in response.text)

    assert say(http, "Hi", None, model="poet").json()["model"] == "poet"
    for fields in [{"state": "poet"}, {"model": "m"}, {"model": "poet"}, {"state": "clerk"}, {"state": ""}]:
        say(http, "Hi", **fields)
    assert [(request.initial, bool(request.offset)) for request in engine.generating] == [
        ("poet", False),
        ("poet", False),
        ("poet", True),
        ("poet", True),
        ("clerk", False),
        (None, False),
    ]
    assert [prompt[0] == 0 for prompt in engine.prompts] == [False] * 5 + [True]


def test_a_session_that_begins_with_an_empty_turn_can_be_moved(http):
    for text in ("", "abc"):
        http.post("/sessions/s/append", json={"text": text}).raise_for_status()
        moved = http.put(f"/sessions/t{text}", content=http.get("/sessions/s/export").content)
        assert moved.status_code == 200
        assert http.get(f"/sessions/t{text}").json()["text"] == text


def test_the_results_of_one_reply_cannot_be_split_between_turns(http):
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": "{}"}} for name in "ab"]
    first, second = ({"role": "tool", "tool_call_id": name, "content": "ok"} for name in "ab")
    history = [user("Go"), {"role": "assistant", "tool_calls": calls}, first]
    http.post("/sessions/s/append", json={"messages": history}).raise_for_status()
    refused = say(http, "", messages=[second])
    assert refused.status_code == 400 and "together" in refused.text
    assert http.get("/sessions/s").json()["turns"] == 1


def test_another_site_cannot_make_a_browser_rewind_a_session(http):
    say(http, "Go")
    headers = {"origin": "https://example.com", "content-type": "text/plain"}
    assert http.post("/sessions/s/rewind", content='{"turn": 0}', headers=headers).status_code == 400
    assert said(http) == ["Go"]

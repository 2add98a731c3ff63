"""One damaged record costs its own conversation and nothing else, in either store."""

import json
import sqlite3
import time
from contextlib import closing

import pytest
from stored import listed, on_disk, respond, said, say, serving

from rwkv7.options.sessions import SessionOptions
from rwkv7.sessions.manager import SessionManager

RESPONSES = "responses of local"


def changed(**fields):
    return lambda record: json.dumps(json.loads(record) | fields).encode()


DAMAGES = [
    lambda record: record[:-9],
    lambda record: record.replace(b"SECRET", b"SECRET\xff"),
    lambda record: b"",
    lambda record: b"[]",
    changed(unknown=1),
    changed(mark={"reading": "", "name": "", "position": "1"}),
]
SESSION_DAMAGES = [changed(version=9), changed(group="../x"), changed(key=["local", "a"]), changed(created=1e999)]
TURN_DAMAGES = [changed(messages=[{}]), changed(messages="text"), lambda record: None]


class SQLiteRecords:
    def __init__(self, folder):
        self.options = SessionOptions(data_dir=folder)

    def damage(self, change, owner, name, turn=None):
        table, rows = "sessions", "owner = ? AND id = ?"
        if turn is not None:
            table, rows = "turns", f"number = {turn} AND grp = (SELECT grp FROM sessions WHERE {rows})"
        with closing(sqlite3.connect(self.options.log_file)) as db, db:
            db.execute("PRAGMA secure_delete = ON")
            (record,) = db.execute(f"SELECT record FROM {table} WHERE {rows}", (owner, name)).fetchone()
            record = change(record.encode())
            if record is None:
                db.execute(f"DELETE FROM {table} WHERE {rows}", (owner, name))
            else:
                db.execute(f"UPDATE {table} SET record = CAST(? AS TEXT) WHERE {rows}", (record, owner, name))

    def hold(self, text):
        return on_disk(self.options.data_dir, text)


class ValkeyRecords:
    def __init__(self, valkey):
        self.options = SessionOptions(session_store=valkey.url)
        self.client = type(valkey.client).from_url(valkey.url)

    def damage(self, change, owner, name, turn=None):
        key, field, prefix = f"rwkv7:session:{owner}/{name}", *(("record", b"") if turn is None else (turn, b" "))
        record = change(self.client.hget(key, field).removeprefix(prefix))
        if record is None:
            self.client.hdel(key, field)
        else:
            self.client.hset(key, field, prefix + record)

    def hold(self, text):
        keys = self.client.keys("rwkv7:session:*")
        return any(text.encode() in value for key in keys for value in self.client.hvals(key))


@pytest.fixture(params=["sqlite", pytest.param("valkey", marks=pytest.mark.replicas)])
def records(request, tmp_path):
    return SQLiteRecords(tmp_path) if request.param == "sqlite" else ValkeyRecords(request.getfixturevalue("valkey"))


@pytest.fixture
def http(records):
    with serving(records.options) as http:
        yield http


def is_refused_as_damaged(response):
    return (response.status_code, response.json()["error"]["code"]) == (422, "record_damaged")


def marks(entries):
    return [entry.get("damaged", False) for entry in entries]


def test_a_damaged_session_is_listed_refused_and_deleted(http, records):
    say(http, "Hello", "a")
    for damage in DAMAGES + SESSION_DAMAGES:
        say(http, "SECRET")
        records.damage(damage, "local", "s")
        assert marks(listed(http, "sessions")) == [False, True]
        assert [each["id"] for each in listed(http, "sessions", order="recent", after="s")] == ["a"]
        assert all(map(is_refused_as_damaged, [http.get("/v1/sessions/s"), say(http, "More")]))
        assert http.delete("/v1/sessions/s").status_code == 200
        assert not records.hold("SECRET") and said(http, "a") == ["Hello"]


def test_a_damaged_turn_is_refused_and_can_be_rewound(http, records):
    say(http, "Hello")
    for damage in DAMAGES + TURN_DAMAGES:
        say(http, "SECRET")
        say(http, "SECRET too")
        records.damage(damage, "local", "s", turn=1)
        assert all(is_refused_as_damaged(http.get(f"/v1/sessions/s{route}")) for route in ("", "/export"))
        assert http.post("/v1/sessions/s/rewind", json={"turn": 1}).status_code == 200
        assert not records.hold("SECRET") and said(http) == ["Hello"]


def test_expiry_erases_a_damaged_session_with_the_rest(http, records):
    for name in "abc":
        say(http, "SECRET", name)
    records.damage(DAMAGES[0], "local", "a")
    with closing(SessionManager.without_model(records.options)) as manager:
        assert manager.expire(time.time()) == 3
    assert not listed(http, "sessions") and not records.hold("SECRET")


def test_a_damaged_response_leaves_the_others_of_its_chain(http, records):
    ids = [respond(http, "Hello")]
    for text in ("SECRET", "Last"):
        ids.append(respond(http, text, ids[-1]))
    records.damage(DAMAGES[0], RESPONSES, ids[0][5:29], turn=1)
    assert is_refused_as_damaged(http.get(f"/v1/responses/{ids[1]}"))
    assert http.delete(f"/v1/responses/{ids[0]}").status_code == 200
    assert marks(entries := listed(http, "responses")) == [True, False]
    assert http.delete(f"/v1/responses/{entries[0]['id']}").status_code == 200 and not records.hold("SECRET")
    assert [each["id"] for each in listed(http, "responses")] == ids[2:]
    assert [http.get(f"/v1/responses/{each}").status_code for each in ids] == [404, 404, 200]


def test_a_damaged_chain_is_listed_and_deleted_as_a_whole(http, records):
    kept, lost = respond(http, "Hello"), respond(http, "SECRET", respond(http, "SECRET"))
    records.damage(DAMAGES[0], RESPONSES, lost[5:29])
    assert sorted(marks(listed(http, "responses"))) == [False, True]
    assert is_refused_as_damaged(http.get(f"/v1/responses/{lost}"))
    assert http.delete(f"/v1/responses/{lost}").status_code == 200 and not records.hold("SECRET")
    assert [each["id"] for each in listed(http, "responses")] == [kept]


@pytest.mark.replicas
def test_a_valkey_hash_that_is_incomplete_gone_or_of_another_type(valkey):
    client, key = valkey.client, "rwkv7:session:local/s"
    damages = [("HDEL", key, "at"), ("HDEL", key, "record"), ("DEL", key), ("SET", key, "text")]
    with serving(SessionOptions(session_store=valkey.url)) as http:
        for command in damages:
            say(http, "Hello")
            client.execute_command(*command)
            assert marks(listed(http, "sessions")) == [True] and is_refused_as_damaged(http.get("/v1/sessions/s"))
            assert http.delete("/v1/sessions/s").status_code == 200 and client.keys() == ["rwkv7:format"]

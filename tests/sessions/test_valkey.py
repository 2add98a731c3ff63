"""What can go wrong between a store and its Valkey. test_store.py has the contract."""

import contextlib
import json
import socket
import sys
import threading
import traceback
from contextlib import closing

import pytest
from backends import PASSWORD, Valkey, eventually
from commits import commit

from rwkv7 import EngineError
from rwkv7.options.sessions import SessionOptions
from rwkv7.sessions.errors import StoreDown, StoreError, StoreFull
from rwkv7.sessions.records import Key, Session, SessionSetup, Turn
from rwkv7.sessions.stores import check_store, open_store

pytestmark = pytest.mark.replicas
KEY = Key("ada", "s")


def opened(url):
    return closing(open_store(SessionOptions(session_store=url)))


@pytest.fixture
def store(valkey):
    with opened(valkey.url) as store:
        assert add(store, "first")
        yield store


def add(store, text):
    session = store.load(KEY) or Session(KEY, SessionSetup("raw"))
    return commit(store, session.next(turns=session.turns + 1), [Turn(text=text)])


def texts(store):
    return [turn.text for turn in eventually(lambda: store.read(KEY), errors=[StoreDown]).turns]


@contextlib.contextmanager
def relay(valkey, on_commit):
    """A URL that leads to Valkey. `on_commit` sends the commit with "second" by calling its argument, or does not.

    It returns the answer to pass on, or None to cut the connection.
    """

    def serve(client):
        with client, socket.create_connection(("127.0.0.1", valkey.port)) as server, contextlib.suppress(OSError):
            while data := client.recv(2**16):

                def send(wait=True, data=data):
                    server.sendall(data)
                    return server.recv(2**16) if wait else b""

                if (answer := on_commit(send) if b"second" in data else send()) is None:
                    return
                client.sendall(answer)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"redis://:{PASSWORD}@127.0.0.1:{listener.getsockname()[1]}"


def in_turn(*steps):
    steps = iter(steps)
    return lambda send: next(steps)(send)


def deliver(send):
    return send()


def lose_the_commit(send):
    return None


def lose_the_answer(send):
    send()


def withhold_the_answer(send):
    return send() and b""


@pytest.mark.parametrize("fault", [lose_the_commit, lose_the_answer, withhold_the_answer])
def test_a_commit_that_gets_no_answer_happens_once(valkey, store, fault):
    with relay(valkey, in_turn(fault, deliver)) as url, opened(url) as flaky:
        assert add(flaky, "second")
    assert texts(store) == ["first", "second"]


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_commit_whose_fate_is_unknown_is_never_called_refused(valkey, store, overtaken):
    def lose_the_answer_and_commit_another(send):
        send()
        assert add(store, "third")

    faults = (lose_the_answer_and_commit_another, deliver) if overtaken else (lose_the_answer, lose_the_commit)
    with relay(valkey, in_turn(*faults)) as url, opened(url) as flaky, pytest.raises(StoreDown, match="may or may not"):
        add(flaky, "second")
    assert texts(store) == ["first", "second", "third"][: 2 + overtaken]


def test_a_commit_that_was_given_up_does_not_land_later(valkey, store):
    held, over = [], threading.Event()

    def hold_back(send):
        held.append(send)
        over.wait(60)

    with relay(valkey, hold_back) as url:
        with opened(f"{url}?socket_timeout=0.5") as flaky, pytest.raises(StoreDown):
            add(flaky, "second")
        assert held[0]() == b":3\r\n"  # it reaches Valkey only now
        over.set()
    assert texts(store) == ["first"]


def test_only_the_first_call_waits_for_a_hung_server(valkey, caplog):
    with opened(f"{valkey.url}?socket_timeout=0.5") as store:
        add(store, "first")
        valkey.hang()
        for _ in range(1000):  # which would take minutes if each waited
            with pytest.raises(StoreDown, match="nothing was changed"):
                add(store, "lost")
        valkey.resume()
        assert texts(store) == ["first"] and add(store, "second")
    assert caplog.text.count("Cannot reach the session store") == 1


def test_an_acknowledged_turn_outlasts_a_kill(valkey, store):
    valkey.close()
    with pytest.raises(StoreDown):
        store.load(KEY)
    valkey.start()
    assert texts(store) == ["first"] and add(store, "second")


def test_a_full_server_refuses_turns_but_reads_and_deletes(valkey, store):
    valkey.client.config_set("maxmemory", 1)
    with pytest.raises(StoreFull):
        add(store, "second")
    assert texts(store) == ["first"] and store.delete(store.load(KEY))
    assert valkey.client.keys() == ["rwkv7:format"]


def test_deleted_text_leaves_the_files_with_their_next_rewrite(tmp_path):
    def kept():
        return any(b"heron" in file.read_bytes() for file in tmp_path.glob("appendonlydir/*"))

    with closing(Valkey(tmp_path)) as valkey, opened(valkey.url) as store:
        assert add(store, "heron") and store.delete(store.load(KEY)) and kept()
        valkey.client.bgrewriteaof()
        eventually(lambda: not kept(), errors=[FileNotFoundError])


def test_a_newer_format_is_refused_and_left_alone(valkey, store):
    session = store.load(KEY)
    valkey.client.set("rwkv7:format", 2)
    for call in (store.check, lambda: commit(store, session.next()), lambda: store.delete(session)):
        with pytest.raises(StoreError, match=r"format 2.*upgrade"):
            call()
    assert json.loads(valkey.client.hget("rwkv7:session:ada/s", "record"))["version"] == 1


@pytest.mark.parametrize(
    ("setting", "value", "remedy"),
    [
        ("appendonly", "no", "appendonly yes"),
        ("appendfsync", "everysec", "appendfsync always"),
        ("maxmemory-policy", "allkeys-lru", "maxmemory-policy noeviction"),
    ],
)
def test_a_setting_that_can_lose_turns_is_refused_unless_it_is_meant(valkey, store, setting, value, remedy):
    store.check()
    valkey.client.config_set(setting, value)
    with pytest.raises(StoreError, match=f"It needs: {remedy}. .*--allow-lossy-store"):
        check_store(SessionOptions(session_store=valkey.url))
    check_store(meant := SessionOptions(session_store=valkey.url, allow_lossy_store=True))
    with closing(open_store(meant)) as lossy:
        assert add(lossy, "second")


def test_a_store_that_was_down_at_the_start_is_checked_before_its_first_commit(valkey, store):
    valkey.close()
    check_store(SessionOptions(session_store=valkey.url))
    with opened(valkey.url) as late:
        valkey.start()
        valkey.client.config_set("appendfsync", "everysec")
        with pytest.raises(StoreError, match="appendfsync always"):
            add(late, "refused")
        assert texts(late) == ["first"] and late.delete(late.load(KEY))
        valkey.client.config_set("appendfsync", "always")
        assert add(late, "second")


def test_a_setting_that_changes_later_is_noticed(valkey, store, monkeypatch):
    monkeypatch.setattr("rwkv7.sessions.stores.valkey._SETTINGS_SECONDS", 0)
    valkey.client.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(StoreError, match="noeviction"):
        add(store, "refused")


def test_a_user_needs_only_our_keys_and_a_look_at_the_settings(valkey):
    valkey.client.execute_command("ACL", "SETUSER", "app", "reset", "on", ">a/b@c", "~rwkv7:*", "+@all", "-@dangerous")
    url = f"redis://app:a%2Fb%40c@127.0.0.1:{valkey.port}/3"
    check_store(SessionOptions(session_store=url, allow_lossy_store=True))
    with opened(url) as store:
        with pytest.raises(StoreError, match=r"does not show its settings.*CONFIG GET.*--allow-lossy-store"):
            store.check()
        valkey.client.execute_command("ACL", "SETUSER", "app", "+config|get")
        store.check()
        assert add(store, "first") and store.delete(store.load(KEY))


def test_other_forms_of_url_reach_the_same_log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v")  # a socket's path has to be short
    with closing(Valkey(folder, "--unixsocket", folder / "s")) as valkey:
        for url in (valkey.url.replace("redis:", "valkey:"), f"unix://:{PASSWORD}@{folder}/s"):
            with opened(url) as store:
                assert add(store, url[:4])
        with opened(valkey.url) as store:
            assert texts(store) == ["valk", "unix"]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:hunter2@127.0.0.1:{}", "refuses the user and password"),
        ("redis://127.0.0.1:{}?password=hunter2", "refuses the user and password"),
        ("redis://127.0.0.1:{}", "refuses the user and password"),
        ("redis://:hunter2/x@127.0.0.1:{}", "percent-encoded"),
        ("redis://127.0.0.1:{0}#hunter2@127.0.0.1:{0}", "percent-encoded"),
        ("redis://127.0.0.1:hunter2", "must be like"),
        ("redis://127.0.0.1:{}/hunter2", "must be like"),
        ("redis://127.0.0.1:{}?hunter2=1", "must be like"),
        ("redis://:hunter2@127.0.0.1:{}?retry_on_timeout=1", "retry options"),
        ("http://:hunter2@127.0.0.1:{}", "must be like"),
        ("hunter2", "must be like"),
    ],
)
def test_a_wrong_url_is_refused_without_being_repeated(valkey, caplog, url, cause):
    options = SessionOptions(session_store=url.format(valkey.port))
    with pytest.raises(StoreError, match=cause) as caught:
        check_store(options)
    assert "hunter2" not in "".join([*traceback.format_exception(caught.value), caplog.text, repr(options)])


def test_a_server_may_start_during_an_outage(valkey, caplog):
    valkey.close()
    check_store(SessionOptions(session_store=valkey.url))
    assert f"127.0.0.1:{valkey.port}" in caplog.text and "Without --state-store" in caplog.text
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize(
    ("package", "options"),
    [("valkey", {"session_store": "redis://127.0.0.1"}), ("s3fs", {"state_store": "s3://states"})],
)
def test_a_missing_client_names_the_extra(monkeypatch, package, options):
    for name in ("rwkv7.sessions.stores.valkey", "rwkv7.sessions.stores.valkey_connection", "rwkv7.states.s3"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(EngineError, match="`replicas` extra"):
        check_store(SessionOptions(**options))

"""What every store has to do, and what SQLite's file has to withstand."""

import dataclasses
import random
import re
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from commits import commit

from rwkv7.options.sessions import SessionOptions
from rwkv7.sessions.errors import StoreError
from rwkv7.sessions.records import Bookmark, Key, Receipt, Session, SessionSetup, Turn
from rwkv7.sessions.stores import open_store
from rwkv7.sessions.stores.sqlite import SQLiteStore

KEY, RAW = Key("ada", "s"), SessionSetup("raw")
VALKEY = pytest.param("valkey", marks=pytest.mark.replicas)
SMALL_PAGES = Path(__file__).parents[1] / "data/formats/1/data/sessions.sqlite3"  # of 512 bytes


def options_for(request, folder):
    url = request.getfixturevalue("valkey").url if request.param == "valkey" else None
    return SessionOptions(data_dir=folder if request.param == "file" else None, session_store=url)


@pytest.fixture(params=["memory", "file", VALKEY])
def store(request, tmp_path):
    with closing(open_store(options_for(request, tmp_path))) as store:
        yield store


@pytest.fixture(params=["file", VALKEY])
def shared(request, tmp_path):
    return options_for(request, tmp_path)


def add(store, text, key=KEY):
    session = store.load(key) or Session(key, RAW)
    return commit(store, session.next(turns=session.turns + 1, title=text), [Turn(text=text)])


def texts(store, *bounds):
    return [turn.text for turn in store.read(KEY, *bounds).turns]


def test_every_field_comes_back(store):
    mark, receipt = Bookmark("aa", "bb", 0, [7]), Receipt("cc", {"text": "é"}, "dd")
    setup = SessionSetup("chat", False, "\0\ud83e", [{"type": "function"}], "poet")
    session = Session(KEY, setup).next(turns=1, title="t", mark=mark, receipt=receipt)
    turn = Turn([{"role": "user", "content": ""}], "a", [0, 1], "ee", mark, receipt, {"a": None})
    assert commit(store, session, [turn])
    assert store.load(KEY) == session and store.read(KEY) == (session, [turn])
    assert (store.receipt(session, "dd"), store.receipt(session, "ee")) == (receipt, None)
    store.drop_receipt(session)
    assert store.load(KEY) == dataclasses.replace(session, receipt=None)
    assert store.load(Key("bob", "s")) is store.read(Key("bob", "s")) is None


def test_only_the_next_version_of_the_same_group_commits(store):
    add(store, "a")
    first, stranger = store.load(KEY), Session(KEY, RAW).next()
    for session in (first, first.next().next(), stranger, stranger.next()):
        assert not commit(store, dataclasses.replace(session, turns=1), [Turn(text="b")], shortens=True)
    add(store, "c")
    assert not store.delete(first)
    assert texts(store) == ["a", "c"]
    assert store.delete(last := store.load(KEY)) and not commit(store, last.next())
    assert store.load(KEY) is None


def test_turns_can_be_sliced_and_replaced(store):
    for text in "abcdefghijkl":
        add(store, text)
    assert (texts(store, 9, 11), texts(store, 11), texts(store, 0, 0)) == (["j", "k"], ["l"], [])
    assert commit(store, store.load(KEY).next(turns=2), [Turn(text="x")], shortens=True)
    assert texts(store) == ["a", "x"]


def test_lists(store):
    for key in [Key("ada", "b"), Key("bob", "a"), Key("ada", "c"), Key("ada", "a")]:
        add(store, "", key)
    c = store.load(Key("ada", "c"))
    lists = [
        store.page("ada", "a", 1),
        store.recent("ada", None, 9),
        store.recent("ada", c, 9),
        store.idle(c.updated, 9),
    ]
    assert ["".join(session.key.id for session in sessions) for sessions in lists] == ["b", "acb", "b", "ba"]


def test_sessions_of_one_moment_are_each_listed_once(store):
    for name, updated in zip("aBc_de", (1, 2.5, 2.5, 2.5, 2.5, 3), strict=True):
        assert commit(store, Session(Key("ada", name), RAW, version=1, updated=updated))
    listed = []
    while page := store.recent("ada", listed[-1] if listed else None, 2):
        listed += page
    assert "".join(session.key.id for session in listed) == "edc_Ba"
    assert "".join(session.key.id for session in store.page("ada", "", 9)) == "B_acde"


def test_a_key_goes_with_its_turn_and_its_group(store):
    def keyed(key):
        return Turn(text=key, receipt=Receipt("request", {"text": key}, key))

    assert commit(store, Session(KEY, RAW).next(turns=3), [keyed("aa"), keyed("bb"), keyed("cc")])
    assert commit(store, store.load(KEY).next(turns=2), [keyed("dd")], shortens=True)
    assert commit(store, store.load(KEY).next(turns=3), [keyed("ee")])
    third, anew = store.load(KEY), Session(KEY, RAW).next(turns=1)
    found = [store.receipt(third, key) for key in ("aa", "bb", "cc", "dd", "ee")]
    assert [receipt.reply["text"] for receipt in found if receipt] == ["aa", "dd", "ee"]
    assert store.delete(third) and commit(store, anew, [keyed("dd")])
    assert store.receipt(anew, "aa") is store.receipt(third, "dd") is None and texts(store) == ["dd"]


def test_a_receipt_is_not_dropped_from_a_later_version(store):
    first = Session(KEY, RAW).next(receipt=Receipt("a", {}))
    second = first.next(receipt=Receipt("b", {}))
    assert commit(store, first) and commit(store, second)
    store.drop_receipt(first)
    assert store.load(KEY) == second


def test_a_long_log_commits_at_once(store):
    turns = [Turn(text=str(number)) for number in range(10_000)]
    assert commit(store, Session(KEY, RAW).next(turns=len(turns)), turns)
    assert store.read(KEY).turns == turns


def test_each_owner_is_counted_alone(store):
    def counts():
        return [sum(store.has_at_least(owner, n) for n in (1, 2, 3, 10**30)) for owner in ("ada", "ada:b", "eve")]

    assert counts() == [0, 0, 0]
    for key in (Key("ada", "b:c"), KEY, KEY):
        add(store, "", key)
    assert counts() == [2, 0, 0]
    add(store, "", Key("ada:b", "c"))
    store.delete(store.load(KEY))
    assert counts() == [1, 1, 0]
    assert [session.key for session in store.idle(2e10, 9)] == [("ada", "b:c"), ("ada:b", "c")]


def test_of_racing_threads_each_commits_or_is_refused(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: add(store, str(number)), range(200)))
    assert sorted(map(int, texts(store))) == [number for number in range(200) if won[number]]


def test_two_processes_write_one_session_of_a_new_store(shared, tmp_path):
    program = """
import sys
from pathlib import Path
from rwkv7.sessions.records import Key, Session, SessionSetup, Turn
from rwkv7.options.sessions import SessionOptions
from rwkv7.sessions.stores import open_store
from rwkv7.sessions.stores.base import Commit

store, key = open_store(SessionOptions(data_dir=Path(sys.argv[1]), session_store=sys.argv[3])), Key("ada", "s")
print(flush=True), input()
for number in range(60):
    session = store.load(key) or Session(key, SessionSetup("raw"))
    if store.commit([Commit(session.next(turns=session.turns + 1), [Turn(text=f"{sys.argv[2]}{number}")])]) == [True]:
        print(f"{sys.argv[2]}{number}")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-P", "-c", program, tmp_path]
    writers = [subprocess.Popen([*command, name, shared.session_store or ""], **pipes) for name in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write("\n")
    acknowledged = [text for writer in writers for text in writer.communicate(timeout=60)[0].split()]
    assert [writer.returncode for writer in writers] == [0, 0] and len(acknowledged) >= 60
    assert sorted(texts(open_store(shared))) == sorted(acknowledged)


@pytest.fixture(params=["new", "small pages"])
def log_file(request, tmp_path):
    if request.param == "small pages":
        shutil.copyfile(SMALL_PAGES, tmp_path / "log")
    return tmp_path / "log"


def test_text_of_any_length_lies_only_in_overflow_pages(log_file):
    with closing(SQLiteStore(log_file)) as store:
        for length in range(1, 1500, 15):
            add(store, "<~>" * length, Key("ada", str(length)))
    data = log_file.read_bytes()
    size = int.from_bytes(data[16:18])
    # A page of a tree starts with its type, and an overflow page with the high byte of the next one's number.
    assert {data[at] for at in range(0, len(data), size) if b"<~>" in data[at : at + size]} == {0}


def test_deleted_text_is_nowhere_in_the_files(log_file, tmp_path):
    """It takes many sessions that come and go for SQLite to move rows about, and leave copies behind."""
    rng, store = random.Random(0), SQLiteStore(log_file)
    add(store, "")
    store._database._writer.execute("PRAGMA synchronous = OFF")
    live, names = list(range(100)), iter(range(100, 10**6))
    for _ in range(5000):
        key = Key("ada", str(name := live[at := rng.randrange(100)]))
        add(store, f"<{name}>" * rng.randrange(1, 30), key)
        if rng.random() < 0.15:
            store.delete(store.load(key))
            live[at] = next(names)
    store.scrub()
    kept = {int(session.key.id) for session in store.page("ada", "", 1000) if session.key != KEY}
    # Read by another process, since closing a file here would drop SQLite's locks on it.
    data = subprocess.run(["cat", *tmp_path.iterdir()], capture_output=True, check=True).stdout
    assert set(map(int, re.findall(rb"<(\d+)>", data))) == kept


def test_nothing_is_written_before_the_first_commit_and_then_only_for_the_user(tmp_path):
    store = SQLiteStore(tmp_path / "data/log")
    assert store.page("ada", "", 1) == [] and not list(tmp_path.iterdir())
    add(store, "a")
    assert {file.stat().st_mode & 0o077 for file in (tmp_path / "data").iterdir()} == {0}


def test_a_newer_or_damaged_file_is_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "newer")) as connection:
        connection.execute("PRAGMA user_version = 2")
    (tmp_path / "damaged").write_bytes(b"no database" * 100)
    for name, cause in [("newer", "format 2.*upgrade"), ("damaged", "not a database")]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(StoreError, match=cause):
            add(SQLiteStore(tmp_path / name), "a")
        assert (tmp_path / name).read_bytes() == before

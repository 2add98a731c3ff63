"""The data folder while other programs read it, replace it, or fill its disk."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from backends import eventually
from commits import commit
from server import RWKV7, environment
from stored import listed, on_disk, respond, said, say, serving

from rwkv7.options.sessions import SessionOptions
from rwkv7.sessions.errors import StoreError
from rwkv7.sessions.records import Key, Session, SessionSetup, Turn
from rwkv7.sessions.stores import check_store, open_store
from rwkv7.sessions.stores import sqlite as sqlite_store
from rwkv7.sessions.stores.sqlite import SQLiteStore

SAMPLE = Path(__file__).parents[1] / "data/formats/1/data"
LOG = "sessions.sqlite3"


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def http(data):
    with serving(SessionOptions(data_dir=data)) as http:
        yield http


def python(program, *arguments):
    return [sys.executable, "-P", "-c", program, *arguments]


@contextlib.contextmanager
def reading(data):
    """Another program with an open read. It is read-only, so it tidies nothing up when it ends."""
    program = """
import sqlite3, sys
connection = sqlite3.connect(f"file:{sys.argv[1]}?mode=ro", uri=True)
connection.execute("BEGIN")
print(connection.execute("SELECT count(*) FROM turns").fetchone(), flush=True)
sys.stdin.read()
"""
    with subprocess.Popen(python(program, data / LOG), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert reader.stdout.readline()
        yield


def store_secret(http):
    say(http, "Hello")
    say(http, "SECRET")


def delete_session(http):
    store_secret(http)
    return lambda: http.delete("/v1/sessions/s")


def rewind(http):
    store_secret(http)
    return lambda: http.post("/v1/sessions/s/rewind", json={"turn": 1})


def replace_turn(http):
    store_secret(http)
    return lambda: say(http, "Other", session_turn=1)


def delete_response(http):
    response_id = respond(http, "SECRET", respond(http, "Hello"))
    return lambda: http.delete(f"/v1/responses/{response_id}")


def delete_responses(http):
    respond(http, "SECRET")
    return lambda: http.delete("/v1/responses?all=true")


@pytest.mark.parametrize("prepare", [delete_session, rewind, replace_turn, delete_response, delete_responses])
def test_removed_text_leaves_the_disk_at_once_or_when_a_reader_ends(http, data, prepare):
    remove = prepare(http)
    assert on_disk(data, "SECRET")
    assert remove().status_code == 200 and not on_disk(data, "SECRET")

    http.delete("/v1/sessions/s")
    remove = prepare(http)
    with reading(data):
        answer = remove()
        is_delete = answer.request.method == "DELETE"
        assert (answer.status_code, "erasure_pending" in answer.json()) == (202 if is_delete else 200, is_delete)
        assert say(http, "Meanwhile", "other").status_code == 200 and on_disk(data, "SECRET")
    eventually(lambda: not on_disk(data, "SECRET"), 20)
    assert said(http, "other") == ["Meanwhile"]


def test_expired_text_leaves_the_disk_when_a_reader_ends(data):
    with serving(SessionOptions(data_dir=data)) as http:
        store_secret(http)
        with reading(data), serving(SessionOptions(data_dir=data, ttl=0.1)):
            eventually(lambda: not listed(http, "sessions"), 20)
        # The service that erased it has ended, so the other has to finish its work.
        eventually(lambda: not on_disk(data, "SECRET"), 20)


def test_a_restart_finishes_the_erasing_of_a_killed_process(data):
    program = """
import os, sys
from pathlib import Path
from rwkv7.sessions.records import Key, Session, SessionSetup, Turn
from rwkv7.sessions.stores.sqlite import SQLiteStore
from rwkv7.sessions.stores.base import Commit

store, session = SQLiteStore(Path(sys.argv[1])), Session(Key("local", "s"), SessionSetup("raw")).next(turns=1)
assert store.commit([Commit(session, [Turn(text="SECRET")])])[0] and store.delete(session)
os.kill(os.getpid(), 9)
"""
    assert subprocess.run(python(program, data / LOG), check=False).returncode == -9
    with contextlib.ExitStack() as server:
        with reading(data):
            check_store(SessionOptions(data_dir=data))
            server.enter_context(serving(SessionOptions(data_dir=data)))
            assert on_disk(data, "SECRET")
        eventually(lambda: not on_disk(data, "SECRET"), 20)  # without any request


def put_copy_in_place(data):
    shutil.move(data, moved := data.with_name("moved"))
    subprocess.run(["cp", "-r", moved, data], check=True)


def restore_backup(data):
    os.replace(shutil.copy(SAMPLE / LOG, data / "backup"), data / LOG)


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (shutil.rmtree, []),
        (lambda data: (data / LOG).unlink(), []),
        (lambda data: (data / f"{LOG}-wal").unlink(), ["Before"]),
        (put_copy_in_place, ["Before"]),
        (restore_backup, []),
    ],
)
def test_a_turn_after_the_files_were_replaced_outlasts_a_restart(data, change, kept):
    with serving(SessionOptions(data_dir=data)) as http:
        say(http, "Before")
        change(data)
        assert [say(http, "After", name).status_code for name in ("new", "s")] == [200, 200]
    with serving(SessionOptions(data_dir=data)) as http:
        assert (said(http, "new"), said(http)) == (["After"], [*kept, "After"])
    with closing(sqlite3.connect(data / LOG)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_commit_is_refused_if_the_folder_goes_while_it_is_written(data, monkeypatch):
    write = sqlite_store._commit
    monkeypatch.setattr(sqlite_store, "_commit", lambda *arguments: shutil.rmtree(data) or write(*arguments))
    with closing(SQLiteStore(data / LOG)) as store, pytest.raises(StoreError, match="removed or replaced"):
        commit(store, Session(Key("local", "s"), SessionSetup("raw")).next(turns=1), [Turn(text="Lost")])


@pytest.mark.parametrize("obstacle", ["data", f"data/{LOG}"])
def test_health_follows_whether_the_log_can_be_written(http, data, tmp_path, obstacle):
    say(http, "Before")
    shutil.rmtree(data)
    (file := tmp_path / obstacle).parent.mkdir(exist_ok=True)
    file.write_text("no database" * 100)
    assert say(http, "Refused").status_code == 503
    assert "session log" in http.get("/health").json()["error"]["message"]
    file.unlink()
    eventually(lambda: http.get("/health").status_code == 200, 20)
    assert say(http, "After").status_code == 200


def test_an_earlier_releases_folder_becomes_private_but_a_shared_one_keeps_its_mode(tmp_path):
    for name, mode in [("ours", 0o700), ("home", 0o755)]:
        (folder := tmp_path / name).mkdir()
        shutil.copy(SAMPLE / LOG, folder)
        if name == "home":
            (folder / "notes.txt").touch()
        folder.chmod(0o755)
        (folder / LOG).chmod(0o644)
        with reading(folder), closing(open_store(SessionOptions(data_dir=folder))) as store:
            store.check()
            assert [file.stat().st_mode & 0o777 for file in folder.glob(f"{LOG}*")] == [0o600] * 3
        assert folder.stat().st_mode & 0o777 == mode


def on_tmpfs(folder, mount_options, command):
    """Run a command with a small disk of its own at `folder`. Unlike modes, its limits hold for root too."""
    script = f'mount -t tmpfs -o {mount_options} tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("mount namespaces are not available")
    return subprocess.run([*prefix, *command], capture_output=True, text=True, env=environment(), check=False)


def test_a_server_does_not_start_on_a_folder_that_it_cannot_write(tmp_path):
    result = on_tmpfs(tmp_path, "ro", [*RWKV7, "serve", "--model", "demo", "--port", "0", "--data-dir", tmp_path])
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert all(part in result.stderr for part in ("Read-only file system", str(tmp_path), "--data-dir"))


ON_A_SMALL_DISK = """
import contextlib, shutil, sys
from pathlib import Path
from rwkv7.states.local import LocalFiles
from rwkv7.sessions.errors import StoreFull
from rwkv7.sessions.records import Key, Session, SessionSetup, Turn
from rwkv7.options.sessions import SessionOptions
from rwkv7.sessions.stores.base import Commit
from rwkv7.sessions.stores import open_store

disk, MIB = Path(sys.argv[1]), 2**20

def write_states(budget):
    files = LocalFiles(disk / "states", budget)
    for number in range(128):
        files.open(folder := f"{number:02x}/{number:02x}")
        files.replace(folder, "00.safetensors", [bytes(MIB // 8)])
    return sum(file.stat().st_size for file in disk.glob("states/*/*/*"))

def fill():
    with contextlib.suppress(OSError), (disk / "other").open("ab", buffering=0) as other:
        while True:
            other.write(bytes(4096))

def commit(name, size):
    session = Session(Key("local", name), SessionSetup("raw")).next(turns=1)
    return store.commit([Commit(session, [Turn(text="x" * size)])])[0]

assert 4 * MIB < write_states(None) <= 5 * MIB
assert write_states(2**40) > 8 * MIB and shutil.disk_usage(disk).free >= MIB

fill()
store = open_store(SessionOptions(data_dir=disk))
store.check()
fill()
assert commit("small", 100_000) and commit("larger than the reserve", 3 * MIB) and store.failure is None

try:
    commit("larger than the disk", 11 * MIB)
except StoreFull:
    assert "full" in store.failure and not list(disk.glob("states/*/*/*"))
    print(len(store.page("local", "", 9)))
"""


def test_state_files_leave_room_for_the_log_and_give_way_to_it(tmp_path):
    result = on_tmpfs(tmp_path, "size=10m", python(ON_A_SMALL_DISK, tmp_path))
    assert (result.stderr, result.stdout) == ("", "2\n")

"""`rwkv7 chat --session` and `rwkv7 sessions`, against the Python API on the same data folder."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from backends import Valkey
from random_model import write_random_model
from server import RWKV7, environment

from rwkv7 import LLM, SamplingParams
from rwkv7.options.sessions import SessionOptions
from rwkv7.sessions.manager import SessionManager
from rwkv7.sessions.records import Key, Session, SessionSetup

SAMPLE = Path(__file__).parents[1] / "data/formats/1"
EXACT = {"device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("cli") / "random.pth", layers=1, width=64)


@pytest.fixture
def data(run, tmp_path, monkeypatch):
    monkeypatch.setenv("RWKV7_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data"


@pytest.fixture
def llm(model, data):
    with LLM(model, data_dir=data, prefix_cache=False, **EXACT) as llm:
        yield llm


@pytest.fixture
def chat(run, model, data):
    def chat(*lines, options=("--session", "ada"), status=0):
        fixed = ["--model", model, "--device", "cpu", "--dtype", "float32", "--max-tokens", 8, "--seed", 1]
        result = run("chat", *fixed, *options, stdin="\r\n".join(lines).encode())
        assert result[0] == status, result
        return result[2]

    return chat


def user(text):
    return {"role": "user", "content": text}


def replayed(llm, *questions, seeds=(), system=()):
    """The transcript that these questions give without any session."""
    messages = list(system)
    for question, seed in zip(questions, seeds or [1] * len(questions), strict=True):
        messages.append(user(question))
        reply = llm.chat(messages, SamplingParams(max_tokens=8, seed=seed))
        messages.append({"role": "assistant", "content": reply.text})
    return messages


def stored(llm):
    return {each["id"]: llm.sessions.get(each["id"])["messages"] for each in llm.sessions.list()}


def test_a_chat_resumes_from_its_saved_state(chat, llm):
    chat("One", options=["--session", "ada", "--system", "Be brief."])
    tokens = llm.sessions.get("ada")["tokens"]
    assert f"({tokens} cached)" in chat("Two")
    assert stored(llm) == {"ada": replayed(llm, "One", "Two", system=[{"role": "system", "content": "Be brief."}])}


def test_a_call_to_a_sessions_tool_is_shown(run, data):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": parameters}
    with closing(SessionManager.without_model(SessionOptions(data_dir=data))) as manager:
        manager.commit(
            Session(
                Key("local", "ada"), SessionSetup("chat", tools=[{"type": "function", "function": function}])
            ).next()
        )
    options = ["--model", "demo", "--session", "ada", "--temperature", 0]
    status, out, _ = run("chat", *options, stdin=b"What is the weather in Paris?")
    assert status == 0 and out.startswith("get_weather({") and "Paris" in out


def test_retry_and_undo(chat, llm):
    chat("One", "Wrong", "/undo", "Two", "/retry", "/retry", "Three", "/quit", "Never")
    assert stored(llm) == {"ada": replayed(llm, "One", "Two", "Three", seeds=[1, 3, 1])}
    assert stored(llm) != {"ada": replayed(llm, "One", "Two", "Three")}
    chat("/undo", "/undo", "/retry")
    assert stored(llm) == {"ada": replayed(llm, "One", seeds=[2])}


def test_fork_and_new_leave_the_old_session_as_it_is(chat, llm):
    chat("One", "/fork", "Two", "/new", "Three", "/fork bob", "//new", "/new eve", "/usr/bin?")
    assert stored(llm) == {
        "ada": replayed(llm, "One"),
        "ada-2": replayed(llm, "One", "Two"),
        "ada-3": replayed(llm, "Three"),
        "bob": replayed(llm, "Three", "/new"),
        "eve": replayed(llm, "/usr/bin?"),
    }


def test_a_chat_without_a_name_is_saved_only_by_a_fork(chat, llm, data):
    chat("One", "/retry", "/undo", "Two", options=[])
    assert not data.exists()
    notices = chat("Forgotten", "/new", "One", "/fork kept", "Two", options=[])
    assert "cached" in notices.splitlines()[-1]
    assert stored(llm) == {"kept": replayed(llm, "One", "Two")}


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["/fork taken"], "already exists"),
        (["/new taken"], "already exists"),
        (["/fork ../x"], "letters, digits"),
        (["/undo 2"], "takes nothing"),
        (["/retry"], "nothing to retry"),
        (["/new", "/undo"], "nothing to undo"),
        (["/new", "/fork"], "nothing to fork"),
        (["/rerty"], "no command /rerty"),
    ],
)
def test_a_command_that_cannot_be_done_changes_nothing(chat, llm, lines, cause):
    for name in ("ada", "taken"):
        llm.sessions.append(name, messages=[user("A document")])
    before = stored(llm)
    assert cause in chat(*lines, "Never", status=1).splitlines()[-1]
    assert stored(llm) == before


@pytest.mark.parametrize(("name", "cause"), [("a/b", "--session must be"), ("raw", "raw text")])
def test_a_session_that_cannot_be_continued_is_refused_before_the_model_loads(run, llm, name, cause):
    llm.sessions.append("raw", text="Once")
    status, _, err = run("chat", "--session", name, "--model", "missing.pth")
    assert (status, err.count("\n")) == (1, 1) and cause in err


def test_list_and_show(run, llm):
    assert run("sessions", "list", "--json")[:2] == (0, "[]\n") and run("sessions", "list")[:2] == (0, "")
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    llm.sessions.append("ada", messages=[user("Hi \x1b[2J"), {"role": "assistant", "tool_calls": [call]}])
    llm.sessions.append("raw", text="Once\nmore")
    for number in range(100):
        llm.sessions.fork("raw", f"fork{number}", turn=0)

    assert json.loads(run("sessions", "list", "--json")[1]) == llm.sessions.list(order="recent", limit=1000)
    rows = run("sessions", "list")[1].splitlines()
    assert len(rows) == 103 and rows[-2].split()[:4] == ["raw", "raw", "1", "10"] and rows[-1].endswith("Hi \ufffd[2J")
    assert json.loads(run("sessions", "show", "ada", "--json")[1]) == llm.sessions.get("ada")
    assert run("sessions", "show", "ada")[1] == "User: Hi \ufffd[2J\n\nAssistant: add({})\n"
    assert run("sessions", "show", "raw")[1] == "Once\nmore\n"


def test_an_export_moves_a_session_with_its_state_to_another_folder(run, chat, llm, tmp_path):
    chat("One")
    assert run("sessions", "export", "ada")[0] == 0
    assert run("sessions", "import", "ada.safetensors", "--data-dir", "other")[0] == 0
    tokens = llm.sessions.get("ada")["tokens"]
    assert f"({tokens} cached)" in chat("Two", options=["--session", "ada", "--data-dir", "other"])
    shown = json.loads(run("sessions", "show", "ada", "--json", "--data-dir", "other")[1])
    assert shown["messages"] == replayed(llm, "One", "Two")

    variables = environment(RWKV7_DATA_DIR=str(tmp_path / "data"))
    piped = subprocess.run([*RWKV7, "sessions", "export", "ada", "-"], capture_output=True, check=True, env=variables)
    assert piped.stdout == (tmp_path / "ada.safetensors").read_bytes()
    assert run("sessions", "import", "-", "piped", stdin=piped.stdout)[0] == 0
    assert stored(llm)["piped"] == replayed(llm, "One")


def test_each_owner_has_sessions_of_its_own(run, chat):
    chat("One")
    assert run("sessions", "export", "ada")[0] == run("sessions", "import", "ada.safetensors", "--owner", "bob")[0] == 0
    assert run("sessions", "delete", "ada")[0] == 0 and run("sessions", "show", "ada")[0] == 1
    assert "One" in run("sessions", "list", "--owner", "bob")[1] and "One" not in run("sessions", "list")[1]
    assert "One" in run("sessions", "show", "ada", "--owner", "bob")[1]
    assert run("sessions", "list", "--owner", "responses of bob")[0] == 2
    assert run("sessions", "delete", "ada", "--owner", "bob")[0] == 0
    assert "bob has no sessions" in run("sessions", "list", "--owner", "bob")[2]


@pytest.mark.replicas
@pytest.mark.slow
def test_a_session_moves_to_shared_stores_and_goes_on_there(run, chat, llm, data, valkey, s3):
    stores = ["--session-store", valkey.url, "--state-store", states := s3.new_url()]
    chat("One")
    run("sessions", "export", "ada")
    assert run("sessions", "import", "ada.safetensors", *stores)[0] == 0
    assert f"({llm.sessions.get('ada')['tokens']} cached)" in chat("Two", options=["--session", "ada", *stores])
    shown = json.loads(run("sessions", "show", "ada", "--json", *stores)[1])
    assert shown["messages"] == replayed(llm, "One", "Two") and llm.sessions.get("ada")["turns"] == 1
    assert f"({shown['tokens']} cached)" in chat("Three", options=["--session", "ada", *stores])
    assert run("sessions", "delete", "ada", *stores)[0] == 0
    assert not s3.names(states) and valkey.client.keys() == ["rwkv7:format"]


@pytest.mark.replicas
def test_a_state_store_that_refuses_is_reported_before_the_model_loads(run, data, s3, monkeypatch):
    def error(state_store):
        status, _, errors = run("chat", "--model", "missing", "--session", "ada", "--state-store", state_store)
        assert status == 1 and "hunter2" not in errors
        return errors

    assert "--state-store cannot be used: Not a directory" in error(f"{__file__}/states")
    assert "bucket does not exist" in error("s3://missing/states")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    type(s3.client).clear_instance_cache()
    assert "--state-store cannot be used: The request signature" in error(s3.new_url())


def test_delete_leaves_neither_text_nor_state(run, chat, data):
    chat("A secret", "/fork copy", "/new kept", "Public")
    assert len(list(data.rglob("*.safetensors"))) == 3
    assert run("sessions", "delete", "ada", "copy", "ada")[0] == 0
    assert [each["id"] for each in json.loads(run("sessions", "list", "--json")[1])] == ["kept"]
    assert len(list(data.rglob("*.safetensors"))) == 1
    contents = b"".join(file.read_bytes() for file in data.rglob("*") if file.is_file())
    assert b"Public" in contents and b"secret" not in contents


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["show", "bob"], "no session 'bob'"),
        (["delete", "ada", "bob"], "no session 'bob'"),
        (["export", "bob"], "no session 'bob'"),
        (["export", "../ada"], "letters, digits"),
        (["export", "ada", "notes.txt"], "already exists"),
        (["export", "ada", "missing/file"], "Cannot write"),
        (["import", "ada.safetensors"], "already exists"),
        (["import", "ada (1).safetensors"], "Give an id"),
        (["import", "-"], "Give an id"),
        (["import", "missing"], "Cannot read"),
        (["import", "notes.txt"], "not safetensors"),
        (["list", "--data-dir", "notes.txt"], "data folder"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(run, llm, tmp_path, arguments, cause):
    llm.sessions.append("ada", messages=[user("Hi")])
    files = dict.fromkeys(["ada.safetensors", "ada (1).safetensors"], llm.sessions.export("ada")) | {"notes.txt": b"Hi"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    status, out, err = run("sessions", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1) and cause in err
    assert stored(llm) == {"ada": [user("Hi")]}
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir() if file.is_file()} == files


@pytest.fixture(params=["sqlite", pytest.param("valkey", marks=pytest.mark.replicas)])
def released(request, data, monkeypatch):
    """What the first release stored, in either store. Gives its one response."""
    shutil.copytree(SAMPLE / "data", data)
    with contextlib.ExitStack() as stack:
        if request.param == "valkey":
            shutil.copytree(SAMPLE / "valkey", data.parent / "valkey/appendonlydir")
            monkeypatch.setenv("RWKV7_SESSION_STORE", stack.enter_context(closing(Valkey(data.parent / "valkey"))).url)
        yield json.loads((SAMPLE / "expected.json").read_text())["response"]["id"]


@pytest.mark.parametrize("everything", [False, True])
def test_stored_responses_are_listed_and_erased(run, released, everything):
    def ids(*options):
        return [each["id"] for each in json.loads(run("sessions", "list-responses", "--json", *options)[1])]

    before, sessions = ids(), run("sessions", "list")
    assert released in before and released in run("sessions", "list-responses")[1] and not ids("--owner", "bob")
    for wrong in ([], [released, "--all"], [released, "resp_typo"], [released, "--owner", "bob"]):
        assert run("sessions", "delete-responses", *wrong)[0] != 0 and ids() == before
    assert run("sessions", "delete-responses", *(["--all"] if everything else before))[0] == 0
    assert not ids() and run("sessions", "list") == sessions


def test_a_damaged_session_is_listed_and_deleted(run, data):
    shutil.copytree(SAMPLE / "data", data)
    with closing(sqlite3.connect(data / "sessions.sqlite3")) as connection, connection:
        connection.execute("UPDATE sessions SET record = '{' WHERE id = 'chat'")
    assert run("sessions", "list")[1].count("damaged") == 1
    assert "damaged record" in run("sessions", "show", "chat")[2]
    assert run("sessions", "delete", "chat")[0] == 0 and "chat " not in run("sessions", "list")[1]
    assert len(list(data.glob("states/*/*/*"))) == 2


def test_an_export_is_private_also_where_the_shell_made_the_file(run, data, tmp_path):
    shutil.copytree(SAMPLE / "data", data)
    assert run("sessions", "export", "chat", "named")[0] == 0
    with open("redirected", "wb") as output:
        (tmp_path / "redirected").chmod(0o644)
        command = [*RWKV7, "sessions", "export", "chat", "-", "--data-dir", data]
        subprocess.run(command, stdout=output, env=environment(), check=True)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("named", "redirected")] == [0o600, 0o600]


@pytest.mark.replicas
def test_an_import_into_a_lossy_store_has_to_be_meant(run, data, valkey, monkeypatch):
    valkey.client.config_set("appendfsync", "no")
    command = ["sessions", "import", SAMPLE / "export.safetensors", "ada", "--session-store", valkey.url]
    assert "--allow-lossy-store" in run(*command)[2]
    monkeypatch.setenv("RWKV7_ALLOW_LOSSY_STORE", "1")
    assert run(*command)[0] == 0

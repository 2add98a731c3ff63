"""What earlier releases stored has to open. Each folder of samples was written by a real server, and never changes.

A new format adds a folder: a tiny model, a data folder with a log and state files, an export, and what they hold.
`valkey/` is the same log, as the append-only file of a Valkey that the store of that format wrote it to.
`1-extended/` has the optional parts of format 1 (a title, alternatives and an uploaded state), for the model of `1/`.
"""

import json
import shutil
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest
from backends import Valkey
from server import serve_in_thread

from rwkv7.options.engine import EngineOptions
from rwkv7.options.sessions import SessionOptions
from rwkv7.service.service import Service

SAMPLES = Path(__file__).parents[1] / "data/formats"
GREEDY = {"max_tokens": 8, "temperature": 0}
NEXT = {"role": "user", "content": "Next"}


@pytest.fixture(params=["sqlite", pytest.param("valkey", marks=pytest.mark.replicas)])
def session_store(request, sample, tmp_path):
    if request.param == "sqlite":
        yield None
        return
    shutil.copytree(sample / "valkey", tmp_path / "valkey/appendonlydir")
    with closing(Valkey(tmp_path / "valkey")) as valkey:
        yield valkey.url


@pytest.fixture(params=["1"])
def sample(request):
    return SAMPLES / request.param


@pytest.fixture
def expected(sample):
    return json.loads((sample / "expected.json").read_text())


@pytest.fixture
def http(sample, session_store, tmp_path):
    data = shutil.copytree(sample / "data", tmp_path / "data")
    with serving(sample / "model.safetensors", data, session_store) as http:
        yield http


@contextmanager
def serving(model, data, session_store=None):
    engine = EngineOptions(model=str(model), device="cpu", dtype="float32")
    sessions = SessionOptions(data_dir=data, session_store=session_store, prefix_cache=False)
    with (
        closing(Service.load(engine, sessions)) as service,
        serve_in_thread(service) as url,
        httpx.Client(base_url=f"{url}/v1", timeout=60, trust_env=False) as http,
    ):
        yield http


def post(http, path, body, **options):
    return http.post(path, json=body, **options).raise_for_status().json()


def assert_resumes(http, session_id, stored):
    """From the stored state, and with the answer of the whole history."""
    fields = GREEDY | {"return_token_ids": True}
    turn = post(http, "/chat/completions", fields | {"messages": [NEXT], "session_id": session_id})
    whole = post(
        http, "/chat/completions", fields | {"messages": [*stored["messages"], NEXT], "tools": stored["tools"]}
    )
    assert turn["choices"][0]["token_ids"] == whole["choices"][0]["token_ids"]
    assert turn["usage"]["prompt_tokens_details"]["cached_tokens"] == stored["tokens"]


def test_a_log_and_its_state_files(http, expected):
    sessions, keyed = expected["sessions"], expected["keyed"]
    repeated = post(http, "/chat/completions", keyed["request"], headers={"Idempotency-Key": "k"})
    assert repeated["choices"][0]["message"].items() >= keyed["message"].items()
    for name, session in sessions.items():
        assert http.get(f"/sessions/{name}").json().items() >= session.items()
    listed = [[each["id"] for each in http.get(f"/sessions?order={by}").json()["data"]] for by in ("id", "recent")]
    assert listed[0] == sorted(listed[1]) == sorted(sessions)
    assert_resumes(http, "chat", sessions["chat"])
    usage = post(http, "/completions", GREEDY | {"prompt": "", "session_id": "raw"})["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == sessions["raw"]["tokens"] - 1


def test_a_stored_response(http, expected):
    stored = expected["response"]
    assert http.get(f"/responses/{stored['id']}").json()["output"][-1]["content"][0]["text"] == stored["text"]
    following = post(
        http, "/responses", {"input": "Next", "previous_response_id": stored["id"], "max_output_tokens": 16}
    )
    assert following["usage"]["input_tokens_details"]["cached_tokens"] > 0


def test_an_export(http, sample, expected):
    stored = expected["sessions"]["chat"]
    http.put("/sessions/imported", content=(sample / "export.safetensors").read_bytes()).raise_for_status()
    imported = http.get("/sessions/imported").json()
    assert (imported | {"id": "chat", "updated": stored["updated"]}).items() >= stored.items()
    assert_resumes(http, "imported", stored)


def test_titles_alternatives_and_uploaded_states(tmp_path):
    sample = SAMPLES / "1-extended"
    expected = json.loads((sample / "expected.json").read_text())
    with serving(SAMPLES / "1/model.safetensors", shutil.copytree(sample / "data", tmp_path / "data")) as http:
        reply = post(http, "/completions", GREEDY | {"prompt": "Hi", "state": "pirate", "return_token_ids": True})
        assert reply["choices"][0]["token_ids"] == expected["token_ids_from_pirate"]
        http.put("/sessions/imported", content=(sample / "export.safetensors").read_bytes()).raise_for_status()
        for name in ("chat", "imported"):
            for alternative, stored in enumerate(expected["alternatives"]):
                post(http, f"/sessions/{name}/select", {"turn": 0, "alternative": alternative})
                assert http.get(f"/sessions/{name}").json().items() >= stored.items()

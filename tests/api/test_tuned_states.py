"""Uploading, replacing and erasing tuned states while a model runs."""

import io
import os
import pickle
import stat
import zipfile
from contextlib import closing, contextmanager

import httpx
import psutil
import pytest
import safetensors.torch
import torch
from calls import exact
from random_model import write_random_model
from server import serve_in_thread, wait_until

from rwkv7 import LLM, RequestError, SamplingParams
from rwkv7.options.sessions import SessionOptions
from rwkv7.server.keys import Keys
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service
from rwkv7.weights.base_model import BaseModelRecord
from rwkv7.weights.checkpoint import open_checkpoint
from rwkv7.weights.tuned import write_tuned_state

GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
PARAMS = SamplingParams(**GREEDY)
PROMPT = "A prompt that is long enough for the prefix cache. " * 8
BOB = {"authorization": "Bearer bob"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("tuned") / "random.pth")


@pytest.fixture(scope="module")
def files(model):
    """Two states of the model, in either format. The servers below also load them at start-up, as `a` and `b`."""
    files = {"a": model.with_name("a.pth"), "b": model.with_name("b.st")}
    for seed, file in enumerate(files.values()):
        wkv = torch.randn(2, 2, 64, 64, generator=torch.Generator().manual_seed(seed))
        write_tuned_state(file, wkv, BaseModelRecord.of("random", open_checkpoint(model)))
    return files


@contextmanager
def running(model, files, *, isolated=False, **sessions):
    options = exact(model, max_batch=4, states=tuple((name, str(file)) for name, file in files.items()))
    with (
        closing(Service.load(options, SessionOptions(max_states=3, **sessions), isolated=isolated)) as service,
        serve_in_thread(service, keys=Keys([("ada", "ada"), ("bob", "bob")])) as url,
        httpx.Client(base_url=url, headers={"x-api-key": "ada"}, trust_env=False, verify=False, timeout=60) as http,
    ):
        http.service = service
        yield http


@pytest.fixture(scope="module")
def server(model, files, tmp_path_factory):
    with running(model, files, data_dir=tmp_path_factory.mktemp("data")) as http:
        yield http


@pytest.fixture
def http(server):
    yield server
    for state in server.get("/v1/states").json()["data"]:
        server.delete(f"/v1/states/{state['id']}").raise_for_status()


def put(http, name, file, **options):
    return http.put(f"/v1/states/{name}", content=file if isinstance(file, bytes) else file.read_bytes(), **options)


def post(http, prompt=PROMPT, headers=None, **fields):
    body = {"prompt": prompt, "return_token_ids": True} | GREEDY | fields
    return http.post("/v1/completions", json=body, headers=headers)


def reply(http, prompt=PROMPT, **fields):
    return post(http, prompt, **fields).raise_for_status().json()["choices"][0]["token_ids"]


def saved(content, **options):
    buffer = io.BytesIO()
    torch.save(content, buffer, **options)
    return buffer.getvalue()


def layers(wkv):
    return {f"blocks.{layer}.att.time_state": each for layer, each in enumerate(wkv)}


def test_an_upload_equals_the_same_file_at_start_up_and_a_replacement_shares_nothing(http, files):
    assert reply(http, state="a") != reply(http, state="b")
    for name in "aba":
        record = put(http, "live", files[name]).json()
        assert reply(http, state="live") == reply(http, model="live", n=2) == reply(http, state=name)
        assert http.get("/v1/states/live").content == files[name].read_bytes()
        assert http.get("/v1/states").json()["data"] == [record]
    assert post(http, state="live").json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 256
    assert [each["id"] for each in http.get("/v1/models").json()["data"]] == ["m", "a", "b", "live"]


def test_a_state_belongs_to_its_owner(http, files):
    put(http, "live", files["a"])
    assert post(http, state="live", headers=BOB).status_code == post(http, model="live", headers=BOB).status_code == 404
    assert {http.request(verb, "/v1/states/live", headers=BOB).status_code for verb in ("GET", "DELETE")} == {404}
    assert "live" not in http.get("/v1/models", headers=BOB).text + http.get("/v1/states", headers=BOB).text
    put(http, "live", files["b"], headers=BOB)
    assert reply(http, state="live", headers=BOB) == reply(http, state="b")
    assert reply(http, state="live") == reply(http, state="a")
    http.delete("/v1/states/live", headers=BOB)


def check_limit(http, files):
    assert [put(http, name, files["a"]).status_code for name in "xyzwx"] == [200, 200, 200, 429, 200]
    assert http.delete("/v1/states/y").status_code == put(http, "w", files["a"]).status_code == 200
    assert [each["id"] for each in http.get("/v1/states").json()["data"]] == ["w", "x", "z"]


def test_the_limit_and_the_names_that_are_not_free(http, files):
    assert put(http, "a", files["b"]).status_code == http.delete("/v1/states/a").status_code == 409
    assert put(http, ".a", files["b"]).status_code == 400
    check_limit(http, files)


def test_a_session_follows_a_replacement_and_outlasts_a_deletion(http, files):
    def check_turn(like, **fields):
        wanted = reply(http, [*history, *b"!"], state=like)
        assert reply(http, "!", session_id="s", **fields) == wanted
        history.extend([*b"!", *wanted])

    history = []
    put(http, "live", files["a"])
    check_turn("a", state="live")
    check_turn("a")
    put(http, "live", files["b"])
    check_turn("b")
    http.delete("/v1/states/live")
    error = post(http, "!", session_id="s").json()["error"]
    assert error["code"] == "state_not_found" and "'live' is not loaded, or has been deleted" in error["message"]
    assert http.put("/v1/sessions/copy", content=http.get("/v1/sessions/s/export").content).json()["turns"] == 3
    put(http, "live", files["a"])
    check_turn("a")
    assert len(http.get("/v1/sessions/s/export").content) > 2 * 2 * 64 * 64 * 4
    http.delete("/v1/states/live")
    check_turn("b", state="b")


def test_a_turn_keeps_the_state_that_it_was_prepared_with(http, files):
    put(http, "live", files["a"])
    request = GenerationRequest(prompts=["!"], params=PARAMS, owner="ada", session_id="racing", state="live")
    generation = http.service.prepare(request)
    put(http, "live", files["b"])
    first = generation.wait()[0].token_ids
    assert first == reply(http, "!", state="a")
    assert reply(http, "?", session_id="racing") == reply(http, [*b"!", *first, *b"?"], state="b")


def test_the_files_that_trainers_write_are_read_as_torch_reads_them(http):
    wkv = torch.randn(2, 2, 64, 64).bfloat16().half().float()
    put(http, "plain", saved(layers(wkv)))
    module = torch.nn.Module()
    module.blocks = torch.nn.ModuleList(torch.nn.ModuleDict({"att": torch.nn.Module()}) for _ in wkv)
    for block, each in zip(module.blocks, wkv, strict=True):
        block.att.time_state = torch.nn.Parameter(each)
    for file in [
        saved(layers(wkv.bfloat16())),
        saved(layers(wkv.double().mT.contiguous().mT)),
        saved({"state_dict": module.state_dict(), "epoch": 3, "losses": [0.5, 0.25], "tag": None}),
        saved(dict(module.named_parameters())),
        safetensors.torch.save({name: each.mT.half().contiguous() for name, each in layers(wkv).items()}),
        safetensors.torch.save({name: each.mT.bfloat16().contiguous() for name, each in layers(wkv).items()}),
    ]:
        assert put(http, "other", file).status_code == 200
        assert reply(http, "a", state="other") == reply(http, "a", state="plain")


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def zipped(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def test_a_bad_file_is_refused_and_changes_nothing(http, files, tmp_path):
    good, wkv = files["a"].read_bytes(), torch.zeros(2, 2, 64, 64)
    other = BaseModelRecord.of("another", open_checkpoint(write_random_model(tmp_path / "another.pth", seed=1)))
    write_tuned_state(tmp_path / "other.pth", wkv, other)
    write_tuned_state(tmp_path / "other.st", wkv, other)
    with zipfile.ZipFile(io.BytesIO(good)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    put(http, "live", good)
    for file, complaint in [
        (tmp_path / "other.pth", "tuned for other weights, those of 'another'"),
        (tmp_path / "other.st", "tuned for other weights"),
        (saved(layers(wkv[:1])), "needs 2 of"),
        (saved(layers(torch.zeros(1).expand(2, 10**4, 10**4, 64))), "needs 2 of"),
        (saved(layers(wkv) | {"x": torch.zeros([1] * 20)}), "has no size"),
        (saved(layers(wkv / 0)), "not finite"),
        (saved({"emb.weight": wkv}), "holds no blocks"),
        (saved(layers(wkv) | {"x": Calls(os.mkdir, str(tmp_path / "ran"))}), "mkdir object"),
        (saved(layers(wkv) | {"x": Calls(bytearray, 2**40)}), "bytearray object"),
        (zipped(members | {name: b"1234" for name in members if "/data/" in name}), "damaged"),
        (zipped({"a/data.pkl": bytes(2**25)}, zipfile.ZIP_DEFLATED), "unpack it"),
        (zipped({f"a/{n}": b"" for n in range(5000)}), "too many members"),
        (good[:-200], "cut off"),
        (files["b"].read_bytes()[:-200], "cut off"),
        (pickle.dumps(Calls(os.mkdir, str(tmp_path / "ran"))), "not a tuned state"),
        (b"", "not a tuned state"),
    ]:
        answer = put(http, "live", file)
        assert answer.status_code == 400 and complaint in answer.json()["error"]["message"]
    assert put(http, "live", bytes(2**21)).status_code == 413
    assert http.get("/v1/states/live").content == good and not (tmp_path / "ran").exists()


def test_from_python_it_outlasts_a_restart_in_private_and_is_checked_against_another_model(model, files, tmp_path):
    options = {"device": "cpu", "dtype": "float32", "max_batch": 1, "data_dir": tmp_path / "data"}
    with LLM(model, states=files, **options) as llm:
        record = llm.states.put("live", files["a"])
        wanted = llm.generate("a", PARAMS, state="a")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "data").glob("*.sqlite3*")} == {0o600}
    other = write_random_model(tmp_path / "other.pth", seed=1)
    with LLM(other, **options) as llm, pytest.raises(RequestError, match="state 'live' was tuned for other weights"):
        llm.generate("a", state="live")
    with LLM(model, **options) as llm:
        assert llm.states.list() == [record] and llm.generate("a", PARAMS, state="live") == wanted
        piece = llm.states.get("live")[30000:30064]
        llm.states.delete("live")
        assert not any(piece in path.read_bytes() for path in (tmp_path / "data").glob("*.sqlite3*"))
        with pytest.raises(RequestError, match="cannot read"):
            llm.states.put("live", tmp_path / "missing.pth")


@pytest.mark.replicas
def test_every_replica_follows_a_change_at_once(model, files, valkey):
    with running(model, files, session_store=valkey.url) as one, running(model, files, session_store=valkey.url) as two:
        for name in "ab":
            put(one, "live", files[name])
            assert reply(two, state="live") == reply(two, state=name)
        assert two.get("/v1/states/live").content == files["b"].read_bytes()
        assert two.get("/v1/states/live", headers=BOB).status_code == 404
        two.delete("/v1/states/live")
        assert post(one, state="live").status_code == 404
        check_limit(one, files)


@pytest.mark.slow
def test_it_outlasts_the_engines_process(model, files):
    before = set(psutil.Process().children())
    with running(model, files, isolated=True) as http:
        put(http, "live", files["a"])
        wanted = reply(http, state="a")
        assert reply(http, state="live") == reply(http, state="live") == wanted
        max(set(psutil.Process().children()) - before, key=lambda child: child.memory_info().rss).kill()
        wait_until(lambda: not http.service.engine.healthy)
        wait_until(lambda: http.service.engine.healthy, 120)
        assert reply(http, state="live") == wanted
        scores = http.post("/v1/score", json={"context": "a", "continuations": ["b", "bc"], "state": "live"}).json()
        assert scores["data"][0]["score"] > scores["data"][1]["score"]

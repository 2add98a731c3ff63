"""Flags, variables and `--config`, as seen by the server that they would start."""

import codecs
import inspect
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from scripted_engine import ScriptedEngine
from server import serve_in_thread

from rwkv7 import LLM, SamplingParams
from rwkv7.chat.template import TEMPLATES
from rwkv7.options.engine import EngineOptions
from rwkv7.options.sessions import SessionOptions
from rwkv7.service.service import Service
from rwkv7.weights.releases import SIZES

CONFIG = """\
# Café
model = "from the file"
max_batch = 4
temperature = 0.5
steps = 9  # which only `tune` takes

[serve]
max-batch = 8
max-body = "1MiB"
session-ttl = 90
prefix-cache = false
allow-host = "a.example"
stop = ["a b", "c"]
state = { poet = "poet.pth" }
logit-bias = { 7 = -1.5 }

[chat]
dtype = "float32"
"""


@pytest.fixture
def serve(run, monkeypatch, tmp_path):
    """What `rwkv7 serve` would load and run with."""
    seen = SimpleNamespace()

    def load(engine, *others, isolated):
        seen.engine, seen.sessions = engine, others[-1]
        info = SimpleNamespace(shape=SIZES["0.1B"], ring_bytes=0)
        return SimpleNamespace(engine=SimpleNamespace(name="m", info=info))

    def serve(*options):
        status, _, err = run("serve", "--port", 0, *options)
        assert status == 0, err
        return SimpleNamespace(**vars(seen))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Service, "load", load)
    monkeypatch.setattr("rwkv7.server.run.run", lambda *given: setattr(seen, "server", given[-1]))
    return serve


def test_the_defaults(serve):
    seen = serve()
    assert (seen.engine, seen.server.sampling) == (EngineOptions(), SamplingParams())
    assert (seen.sessions.data_dir.name, seen.sessions.max_sessions) == ("rwkv7", 10**7)
    assert (seen.server.limits.max_body, seen.server.client_timeout, seen.server.shutdown_grace) == (2**25, 600, 30)


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.encode(),
        CONFIG.replace("\n", " \r\n").encode("utf-8-sig"),
        codecs.BOM_UTF16_LE + CONFIG.replace("\n", "\r\n").encode("utf-16-le"),
        CONFIG.replace("\n", "\r").rstrip().encode(),
    ],
    ids=["plain", "Notepad", "PowerShell", "carriage returns"],
)
def test_a_file_sets_what_the_same_flags_set(serve, saved):
    Path("rwkv7.toml").write_bytes(saved)
    flags = ["--model", "from the file", "--max-batch", 8, "--temperature", 0.5, "--max-body", "1MiB"]
    flags += ["--session-ttl", "90s", "--no-prefix-cache", "--allow-host", "a.example", "--stop", "a b", "--stop", "c"]
    typed, read = serve(*flags, "--state", "poet=poet.pth", "--logit-bias", "7=-1.5"), serve("--config", "rwkv7.toml")
    assert (read.engine, read.sessions) == (typed.engine, typed.sessions)
    assert vars(read.server) | {"keys": None} == vars(typed.server) | {"keys": None}
    assert read.server.sampling == SamplingParams(temperature=0.5, stop=("a b", "c"), logit_bias={7: -1.5})
    assert (read.engine.max_batch, read.engine.states, read.sessions.ttl) == (8, (("poet", "poet.pth"),), 90)


def test_flags_win_over_variables_which_win_over_the_file(serve, monkeypatch):
    Path("rwkv7.toml").write_text(CONFIG, encoding="utf-8")
    for name, value in {"CONFIG": "rwkv7.toml", "MODEL": "variable", "MAX_BATCH": "2", "ALLOW_HOST": "b c"}.items():
        monkeypatch.setenv(f"RWKV7_{name}", value)
    seen = serve("--model", "flag", "--prefix-cache")
    assert (seen.engine.model, seen.engine.max_batch, seen.server.limits.max_body) == ("flag", 2, 2**20)
    assert seen.sessions.prefix_cache and seen.server.hosts == ("b", "c")


def test_a_servers_sampling_options_fill_what_a_request_leaves_open(serve):
    Path("rwkv7.toml").write_text("temperature = 0.25\nmax-tokens = 40")
    sampling, engine = serve("--config", "rwkv7.toml", "--top-k", 7).server.sampling, ScriptedEngine("Hi")
    chat = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0.5, "top_k": None}
    with serve_in_thread(Service(engine, TEMPLATES["world"]), sampling=sampling) as url:
        for route, body in {"completions": {"prompt": "Hi"}, "chat/completions": chat}.items():
            httpx.post(f"{url}/v1/{route}", json=body, trust_env=False).raise_for_status()
    asked = [request.sampling for request in engine.generating]
    assert [(each.temperature, each.max_tokens, each.top_k, each.top_p) for each in asked] == [
        (0.25, 40, 7, 1),
        (0.5, 40, 7, 0.5),
    ]


def test_a_file_reaches_subcommands_and_their_own_flags(run, tmp_path):
    (tmp_path / "a.toml").write_text(
        f"data-dir = '{tmp_path}'\n[sessions]\nowner = 'bob'\n[sessions.show]\njson = true"
    )
    assert "bob has no sessions" in run("sessions", "list", "--config", tmp_path / "a.toml")[2]
    assert run("sessions", "list", "--json", "--config", tmp_path / "a.toml")[1] == "[]\n"


@pytest.mark.parametrize(("table", "limit"), [("", None), ("[eval]\nmax_tokens = 7", 7)])
def test_a_limit_on_replies_does_not_cut_the_text_of_eval(run, tmp_path, monkeypatch, table, limit):
    limits, file = [], tmp_path / "a.toml"
    file.write_text(f"max-tokens = -1\n{table}")
    monkeypatch.setattr("rwkv7.bench.quality.Evaluation", lambda *given: limits.append(given[-1]) or sys.exit())
    run("eval", file, "--model", "missing.pth", "--config", file)
    assert limits == [limit]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read a.toml"),
        ("max-bach = 1", "'max-bach' in a.toml is not an option. Did you mean max-batch?"),
        ("[server]\nport = 1", "'server' in a.toml is not a command. Did you mean serve?"),
        ("[chat]\nport = 1", "'port' in [chat] of a.toml is not an option"),
        ("max_batch = 1\nmax-batch = 2", "sets max-batch twice"),
        ("\napi-key = secret", "line 2"),
        ("max-batch = 1.5", "max-batch in a.toml: it must be a whole number"),
        ("max-batch = true", "must be a number"),
        ("max-body = 'large'", "is not like 512MiB"),
        ("prefix-cache = 'no'", "true or false"),
        ("model = ['a', 'b']", "takes one value"),
        ("model = 'café'", "not UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named(run, tmp_path, monkeypatch, content, cause):
    monkeypatch.chdir(tmp_path)
    if content:
        Path("a.toml").write_text(content, encoding="cp1252")
    status, _, err = run("serve", "--model", "missing.pth", "--port", 0, "--config", "a.toml")
    assert status == 2 and cause in err and "secret" not in err


def test_the_address_that_kubernetes_sets_is_no_port(run, monkeypatch):
    ports = []
    monkeypatch.setenv("RWKV7_PORT", "tcp://10.96.0.7:80")
    monkeypatch.setattr("socket.getaddrinfo", lambda _, port, type: ports.append(port) or sys.exit())
    run("serve", "--model", "missing.pth")
    assert ports == [8000]


def test_each_keyword_of_llm_is_an_option_with_its_default_and_help():
    defaults = vars(EngineOptions()) | vars(SessionOptions()) | {"states": None}
    for name, parameter in inspect.signature(LLM).parameters.items():
        assert parameter.default == defaults[name] and f" {name}: " in LLM.__doc__

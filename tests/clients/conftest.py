"""One real server with the demo model, for all clients. In float32, so that answers can be compared exactly."""

import os
from importlib.resources import files

import httpx
import pytest
import torch
from official import official_model
from safetensors.torch import load_file
from scripted_engine import ScriptedEngine
from server import serve, serve_scripted
from tokenizers import Tokenizer

# The clients read these when they are imported. They are to talk to the test's server and to nothing else.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_UNTRACED = {
    f"{product}_TRACING{version}": "false" for product in ("LANGSMITH", "LANGCHAIN") for version in ("", "_V2")
}


@pytest.fixture(scope="session")
def quiet_environment():
    return _OFFLINE | _UNTRACED | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "OPENAI_API_KEY": "unused"}


@pytest.fixture(autouse=True)
def quiet(monkeypatch, quiet_environment):
    for name, value in quiet_environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    with serve("demo", "--device", "cpu", "--dtype", "float32", "--data-dir", os.fspath(folder)) as server:
        yield server
    assert "Traceback" not in server.log_text, server.log_text


@pytest.fixture
def client(server, quiet):
    """It checks every response and event against OpenAI's own types."""
    import openai

    settings = {"api_key": "unused", "max_retries": 0, "timeout": 60, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **settings) as client:
        yield client


@pytest.fixture(scope="session")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
        yield http


@pytest.fixture(scope="session")
def scripted_server():
    engine = ScriptedEngine()
    with serve_scripted(engine) as http:
        yield engine, http


@pytest.fixture
def scripted(scripted_server):
    """A server whose engine says what the test tells it to: that engine, and a client."""
    engine, _ = scripted_server
    engine.__init__(">Hello", engine.tokenizer)
    return scripted_server


class Judge:
    """The demo model in the official `rwkv` package, with its tokenizer in `tokenizers`."""

    def __init__(self, folder):
        demo = files("rwkv7.weights") / "demo"
        torch.save(load_file(demo / "model.safetensors"), folder / "demo.pth")
        self._model = official_model(folder / "demo.pth")
        tokenizer = Tokenizer.from_file(str(demo / "tokenizer.json"))
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1.0 on

    def encode(self, text):
        return list(self._tokenizer.encode(text).ids)

    def logprobs(self, token_ids):
        """A row for each token, of what follows it."""
        with torch.no_grad():
            return self._model.forward(list(token_ids), None, full_output=True)[0].log_softmax(-1)


@pytest.fixture(scope="session")
def judge(tmp_path_factory):
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # importing the package switches autograd off
        return Judge(tmp_path_factory.mktemp("judge"))

"""A stand-in for the Hugging Face hub on loopback, and a process that knows no other hub."""

import hashlib
import json
import logging
import multiprocessing
import os
import re
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import StringIO
from logging.handlers import BufferingHandler
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import unquote, urlsplit


class StandInHub(ThreadingHTTPServer):
    """Serves `repos`, which maps "owner/repo" to {file name: bytes}. Use it as a context manager.

    `faults` maps a stage, "listing" or "file", to "hang", "stall" (in mid-reply), "drop", "gated" or an HTTP status.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.closing = threading.Event()
        self.reset()

    def reset(self):
        self.repos = {}
        self.faults = {}
        self.requests = []  # the path of every request about a repository
        self.downloads = []  # the name of every file sent whole

    def environment(self, home):
        """The variables that confine a new process to this hub, with its cache under `home`."""
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(Path(home) / "hub"),
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if path.startswith("/api/models/"):
            stage, repo, name = "listing", path.removeprefix("/api/models/"), None
        elif "/resolve/main/" in path:
            stage, (repo, name) = "file", path[1:].split("/resolve/main/")
        else:
            return self._reply(404)
        self.server.requests.append(path)
        files = self.server.repos.get(repo)
        if fault := self.server.faults.get(stage):
            self._fail(fault)
        elif files is None:
            self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
        elif name is None:
            listing = {"id": repo, "sha": _commit(files), "siblings": [{"rfilename": name} for name in files]}
            self._reply(200, json.dumps(listing).encode())
        else:
            self._send_file(files, name)

    do_HEAD = do_GET

    def _fail(self, fault):
        if fault == "hang":
            self.server.closing.wait()
        elif fault == "stall":
            self._reply(200, b" " * 16_000, {"Content-Length": "1000000"})
            self.server.closing.wait()
        elif fault == "gated":
            self._reply(403, headers={"X-Error-Code": "GatedRepo"})
        elif fault != "drop":
            self._reply(fault)

    def _send_file(self, files, name):
        headers = {"X-Repo-Commit": _commit(files)}
        if name not in files:
            return self._reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        content = files[name]
        headers["ETag"] = f'"{hashlib.sha256(content).hexdigest()}"'
        if wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            part = content[: int(wanted[1]) + 1]
            return self._reply(206, part, headers | {"Content-Range": f"bytes 0-{len(part) - 1}/{len(content)}"})
        if self.command == "GET":
            self.server.downloads.append(name)
        self._reply(200, content, headers)

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _commit(files):
    return hashlib.sha1(b"".join(name.encode() + content for name, content in files.items())).hexdigest()


@dataclass
class Outcome:
    model: SimpleNamespace | None  # name, origin, shape, and the tokenizer's number of tokens
    error: str | None
    warnings: list[str]
    stdout: str
    stderr: str


class HubUser(ProcessPoolExecutor):
    """Calls `open_model` in a process of its own, since huggingface_hub reads its environment once, on import."""

    def __init__(self, hub, home):
        environment = hub.environment(home) | {"HF_HUB_DISABLE_PROGRESS_BARS": "0", "TQDM_POSITION": "-1"}
        super().__init__(1, multiprocessing.get_context("spawn"), _set_environment, (environment,))

    def open_model(self, model, tokenizer=None, device="cpu", *, patience=20, offline=False):
        return self.submit(_open_model, model, tokenizer, device, patience, offline).result(timeout=60)


def _set_environment(environment):
    os.environ.update(environment)


def _open_model(model, tokenizer, device, patience, offline):
    from huggingface_hub import constants

    from rwkv7.weights import source
    from rwkv7.weights.errors import LoadError

    assert constants.ENDPOINT.startswith("http://127.0.0.1:")
    summary = error = None
    notices = BufferingHandler(capacity=100)
    with (
        mock.patch.multiple(source, HUB_TIMEOUT=patience, DEFAULT_MODEL_TIMEOUT=patience),
        mock.patch.object(constants, "HF_HUB_OFFLINE", offline),
        mock.patch.object(logging.getLogger("rwkv7"), "handlers", [notices]),
        redirect_stdout(StringIO()) as stdout,
        redirect_stderr(StringIO()) as stderr,
    ):
        try:
            opened = source.open_model(model, tokenizer, device)
            shape, tokens = opened.checkpoint.shape, len(opened.tokenizer.pieces)
            summary = SimpleNamespace(name=opened.name, origin=opened.origin, shape=shape, tokens=tokens)
        except LoadError as refusal:
            error = str(refusal)
    warnings = [record.getMessage() for record in notices.buffer if record.levelno == logging.WARNING]
    return Outcome(summary, error, warnings, stdout.getvalue(), stderr.getvalue())

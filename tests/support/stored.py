"""A server with a scripted engine over a real store, and a look at what that leaves on the disk."""

import contextlib
import subprocess

import httpx
from scripted_engine import ScriptedEngine
from server import serve_in_thread

from rwkv7.chat.template import TEMPLATES
from rwkv7.service.service import Service


@contextlib.contextmanager
def serving(options):
    with (
        contextlib.closing(Service(ScriptedEngine("Fine."), TEMPLATES["g1"], options)) as service,
        serve_in_thread(service) as url,
        httpx.Client(base_url=url, timeout=20, trust_env=False) as http,
    ):
        yield http


def say(http, text, session_id="s", **fields):
    body = {"messages": [{"role": "user", "content": text}], "session_id": session_id}
    return http.post("/v1/chat/completions", json=body | fields)


def said(http, session_id="s"):
    messages = http.get(f"/v1/sessions/{session_id}").raise_for_status().json()["messages"]
    return [message["content"] for message in messages if message["role"] == "user"]


def respond(http, text, previous=None):
    body = {"input": text, "previous_response_id": previous}
    return http.post("/v1/responses", json=body).raise_for_status().json()["id"]


def listed(http, what, **query):
    return http.get(f"/v1/{what}", params=query).raise_for_status().json()["data"]


def on_disk(folder, text):
    """Another process looks, since closing a file in this one would drop SQLite's locks on it."""
    return subprocess.run(["grep", "-rqs", text, folder], check=False).returncode == 0

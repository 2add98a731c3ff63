"""Real servers on free loopback ports."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil

RWKV7 = [sys.executable, "-P", "-m", "rwkv7"]


@dataclass
class Server:
    url: str  # without /v1
    process: subprocess.Popen
    log: Path
    last_words: str | None = None

    @property
    def log_text(self):
        """All that it has printed."""
        return self.log.read_text(errors="replace") if self.last_words is None else self.last_words

    def client(self, key="unused"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=60)


def environment(**variables):
    """This process's environment without the user's own settings, and with the hub switched off."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RWKV7_")}
    # On a busy machine, torch's threads spend longer waiting for each other than a test's small model takes.
    return inherited | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"} | variables


@contextlib.contextmanager
def serve(model, *options, env=None, timeout=300, memory_cap=None):
    """Run `rwkv7 serve --model MODEL OPTIONS` until the block ends. By default it has a data folder of its own.

    `memory_cap` is the bytes that each of its processes may allocate, on Linux.
    """
    command = [*RWKV7, "serve", "--model", str(model), "--port", "0", *options]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "server.log"
        variables = environment(**{"XDG_DATA_HOME": folder} | (env or {}))
        with log.open("wb") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, env=variables)
        try:
            if memory_cap:
                psutil.Process(process.pid).rlimit(psutil.RLIMIT_DATA, (memory_cap, memory_cap))
            server = Server(_wait_for_url(process, log, timeout), process, log)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()
        server.last_words = server.log_text


@contextlib.contextmanager
def serve_in_thread(service, name="m", log=None, port=0, **settings):
    """The server in this process, so that a test can reach into the service. Gives its URL."""
    from rwkv7.options.server import ServerOptions
    from rwkv7.server import run
    from rwkv7.server.address import bind, listen

    server = run.Server(service, name, ServerOptions(**{"shutdown_grace": 1} | settings), log)
    listener = bind("127.0.0.1", port)
    url = listen(listener, 128)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join(20)


@contextlib.contextmanager
def serve_scripted(engine, name="m", template="g1", headers=None, **settings):
    """Serve a scripted engine in this process. Gives a client."""
    import httpx

    from rwkv7.chat.template import TEMPLATES
    from rwkv7.service.service import Service

    with (
        serve_in_thread(Service(engine, TEMPLATES[template]), name, **settings) as url,
        # Without certificates, which take longer to load than most tests take.
        httpx.Client(base_url=url, headers=headers, timeout=20, trust_env=False, verify=False) as http,
    ):
        yield http


def open_request(url, path, body, key="unused"):
    """Send a request on a bare socket, so that the test can stop reading or hang up at any moment."""
    address, data = urlsplit(str(url)), json.dumps(body).encode()
    connection = socket.create_connection((address.hostname, address.port), timeout=20)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def read_metrics(url):
    """Each sample's value, by its name and the values of its labels, such as `rwkv7_errors_total overloaded`."""
    import httpx
    from prometheus_client.parser import text_string_to_metric_families

    text = (
        httpx.get(f"{str(url).rstrip('/')}/metrics", timeout=20, trust_env=False, verify=False).raise_for_status().text
    )
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def load(server):
    metrics = read_metrics(server.url)
    return metrics["rwkv7_requests_running"], metrics["rwkv7_requests_waiting"]


def engine_of(server):
    return max(psutil.Process(server.process.pid).children(), key=lambda child: child.memory_info().rss)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def _wait_for_url(process, log, timeout):
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        if found := re.search(r"^Serving .* at (http://\S+)/v1$", log.read_text(errors="replace"), re.MULTILINE):
            return found[1]
        time.sleep(0.05)
    raise RuntimeError(f"The server did not start:\n{log.read_text(errors='replace')}")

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

RWKV7 = [sys.executable, "-P", "-m", "rwkv7"]


@dataclass
class Server:
    url: str  # without /v1
    process: subprocess.Popen
    log_text: str = ""  # all that it printed, once it has stopped

    def client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=60)


def environment(**variables):
    """This process's environment without the user's own settings, and with the hub switched off."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RWKV7_")}
    # On a busy machine, torch's threads spend longer waiting for each other than a test's small model takes.
    return inherited | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"} | variables


@contextlib.contextmanager
def serve(model, *options, env=None, timeout=300):
    """Run `rwkv7 serve --model MODEL OPTIONS` until the block ends. By default it has a data folder of its own."""
    command = [*RWKV7, "serve", "--model", str(model), "--port", "0", *options]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "server.log"
        variables = environment(**{"XDG_DATA_HOME": folder} | (env or {}))
        with log.open("wb") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, env=variables)
        try:
            server = Server(_wait_for_url(process, log, timeout), process)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()
        server.log_text = log.read_text(errors="replace")


@contextlib.contextmanager
def serve_in_thread(service, name="m", limits=None):
    """The application on uvicorn in this process, so that a test can reach into the service. Gives its URL."""
    import uvicorn

    from rwkv7.server.address import bind, listen
    from rwkv7.server.app import create_app

    server = uvicorn.Server(uvicorn.Config(create_app(service, name, limits), log_config=None))
    listener = bind("127.0.0.1", 0)
    url = listen(listener, 128)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join(20)


def open_request(url, path, body):
    """Send a request on a bare socket, so that the test can stop reading or hang up at any moment."""
    address, data = urlsplit(str(url)), json.dumps(body).encode()
    connection = socket.create_connection((address.hostname, address.port), timeout=20)
    head = b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (path.encode(), len(data))
    connection.sendall(head + data)
    return connection


def _wait_for_url(process, log, timeout):
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        if found := re.search(r"^Serving .* at (http://\S+)/v1$", log.read_text(errors="replace"), re.MULTILINE):
            return found[1]
        time.sleep(0.05)
    raise RuntimeError(f"The server did not start:\n{log.read_text(errors='replace')}")

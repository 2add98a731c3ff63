"""deploy/haproxy.cfg in the real HAProxy, in front of stand-ins that record what reaches them."""

import contextlib
import queue
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import httpx
import pytest
from backends import HAProxy, eventually, free_ports
from server import open_request

pytestmark = pytest.mark.replicas
ADDRESSES = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]


class Replica(ThreadingTCPServer):
    """Answers with its address. A few paths do something else."""

    healthy = daemon_threads = True

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.server.healthy else 503)
            self.end_headers()

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if self.path in ("/crash", "/unavailable", "/silent"):
                self.server.arrived.put(self.path)
            if self.path == "/silent":
                with contextlib.suppress(ConnectionResetError):
                    self.rfile.read()
                self.server.arrived.put("hung up")
            elif self.path != "/crash":
                self.answer(503 if self.path == "/unavailable" else 200)
            if self.path == "/stream":
                self.server.proceed.wait(60)
                self.wfile.write(b"end\n")

        def answer(self, status):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(f"{self.server.server_address[0]}\n".encode())

        def log_message(self, *arguments):
            pass

    def __init__(self, address, arrived):
        super().__init__(address, self.Handler)
        self.arrived, self.proceed = arrived, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.proceed.set()
        self.shutdown()
        self.server_close()


@pytest.fixture
def arrived():
    return queue.Queue()


@pytest.fixture
def replicas(arrived):
    (port,) = free_ports(1)
    with contextlib.ExitStack() as stack:
        yield {each: stack.enter_context(contextlib.closing(Replica((each, port), arrived))) for each in ADDRESSES}


@pytest.fixture
def proxy(replicas, tmp_path):
    with contextlib.closing(HAProxy(tmp_path, ADDRESSES, replicas[ADDRESSES[0]].server_address[1])) as proxy:
        yield proxy


@pytest.fixture
def http(proxy):
    with httpx.Client(base_url=proxy.url, timeout=30, trust_env=False) as http:
        yield http


def homes(http):
    ids = [f"user:{number}" for number in range(90)]
    return {each: http.post("/", headers={"X-Session-Id": each}).raise_for_status().text.strip() for each in ids}


def test_a_session_stays_with_its_replica_and_only_those_of_a_dead_one_move(http, proxy, replicas):
    before = homes(http)
    assert homes(http) == before and all(list(before.values()).count(each) > 15 for each in ADDRESSES)
    for session_id, home in before.items():
        for path in (f"/v1/sessions/{session_id}/append", f"/v1/sessions/{session_id.replace(':', '%3A')}"):
            assert http.post(path).text.strip() == home
    replicas[dead := ADDRESSES[0]].close()
    homes(http)  # which all succeed, before any health check has noticed
    eventually(lambda: dead not in proxy.healthy())
    assert [each for each, home in homes(http).items() if home != before[each]] == [
        each for each, home in before.items() if home == dead
    ]


def test_others_go_by_load_and_a_stream_outlasts_the_draining_of_its_replica(http, proxy, replicas):
    with http.stream("POST", "/stream") as stream:
        busy = next(lines := stream.iter_lines())  # so it was not held back
        assert {http.post("/").text.strip() for _ in range(20)} == set(ADDRESSES) - {busy}
        replicas[busy].healthy = False
        eventually(lambda: busy not in homes(http).values() and busy not in proxy.healthy())
        replicas[busy].proceed.set()
        assert list(lines) == ["end"]


def test_a_request_is_sent_once_and_ends_when_its_client_leaves(http, proxy, arrived):
    for headers in ({}, {"X-Session-Id": "s"}):
        assert [http.post(path, headers=headers).status_code for path in ("/crash", "/unavailable")] == [502, 503]
        assert [arrived.get_nowait() for _ in range(arrived.qsize())] == ["/crash", "/unavailable"]
    with open_request(proxy.url, "/silent", {}):
        assert arrived.get(timeout=30) == "/silent"
    assert arrived.get(timeout=30) == "hung up"
    assert http.get("/metrics").status_code == http.get("/%6detrics").status_code == 404

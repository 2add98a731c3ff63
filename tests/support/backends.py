"""Real Valkey, S3 and HAProxy servers on loopback. A test that needs one which is not on the path is skipped."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import threading
import time
from pathlib import Path

import pytest

DEPLOY = Path(__file__).parents[2] / "deploy"
PASSWORD = "swordfish"


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the path")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def eventually(condition, seconds=120, errors=()):
    """The first true result of `condition`, which may raise `errors` until then."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(*errors):
            if result := condition():
                return result
        time.sleep(0.05)
    result = condition()
    assert result, f"not within {seconds} s"
    return result


class Daemon:
    def __init__(self, folder, command, environment=None):
        self.folder, self._command, self._environment = folder, list(map(str, command)), environment
        self.start()

    def start(self):
        with (self.folder / "output.log").open("ab") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self.folder, env=self._environment
            )
        try:
            eventually(lambda: self.process.poll() is not None or self._ready())
            assert self.process.poll() is None, (self.folder / "output.log").read_text()
        except BaseException:
            self.close()
            raise

    def hang(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def close(self):
        """As in a crash."""
        self.process.kill()
        self.process.wait()


class Valkey(Daemon):
    def __init__(self, folder, *options):
        self._library = pytest.importorskip("valkey")
        (self.port,) = free_ports(1)
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = self._library.Valkey.from_url(self.url, decode_responses=True)
        place = ["--bind", "127.0.0.1", "--port", self.port, "--dir", folder, "--requirepass", PASSWORD]
        super().__init__(folder, [program("valkey-server"), DEPLOY / "valkey.conf", *place, *options])
        self._settings = self.client.config_get("appendonly", "appendfsync", "maxmemory", "maxmemory-policy")

    def reset(self):
        self.resume() if self.process.poll() is None else self.start()
        for name, value in self._settings.items():
            self.client.config_set(name, value)
        self.client.flushall()

    def _ready(self):
        with contextlib.suppress(self._library.ConnectionError):
            return self.client.ping()


class S3(Daemon):
    """SeaweedFS, with a bucket named states. It holds uploads back until 15 seconds after its start."""

    def __init__(self, folder):
        s3fs = pytest.importorskip("s3fs")
        services = [f"-{name}.port{grpc}" for name in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
        self._ports = ports = free_ports(len(services))
        self.environment = {
            "AWS_ENDPOINT_URL": (endpoint := f"http://127.0.0.1:{ports[0]}"),
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        self.client = s3fs.S3FileSystem(
            endpoint_url=endpoint,
            key="test",
            secret=PASSWORD,
            client_kwargs={"region_name": "us-east-1"},
            config_kwargs={"retries": {"total_max_attempts": 1}, "proxies": {}},
            use_listings_cache=False,
        )
        user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": PASSWORD}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        command = [program("weed"), "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-dir=.", "-volume.max=100", "-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=0"]
        command += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]
        command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
        super().__init__(folder, [*command, *map("{}={}".format, services, ports)], {"HOME": str(folder)})

    def close(self):
        super().close()
        for port in self._ports:
            for socket_file in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                socket_file.unlink()

    def new_url(self):
        return f"s3://states/{secrets.token_hex(4)}"

    def names(self, url):
        """Of all the objects under it."""
        return [path.rpartition("/")[2] for path in self.client.find("states", prefix=url.split("/", 3)[3] + "/")]

    def _ready(self):
        with contextlib.suppress(Exception):
            self.client.makedirs("states", exist_ok=True)
            return self.client.pipe_file("states/ready", b"ready")


class HAProxy(Daemon):
    """deploy/haproxy.cfg as it is, with a name server that lists `addresses`."""

    def __init__(self, folder, addresses, replica_port):
        haproxy = program("haproxy")
        self._addresses = addresses
        self._dns = socket.socket(type=socket.SOCK_DGRAM)
        self._dns.bind(("127.0.0.1", 0))
        threading.Thread(target=self._answer_queries, daemon=True).start()
        port, self._statistics_port = free_ports(2)
        self.url = f"http://127.0.0.1:{port}"
        environment = {"LISTEN": f"127.0.0.1:{port}", "NAMESERVER": f"127.0.0.1:{self._dns.getsockname()[1]}"}
        environment |= {"REPLICAS": "replicas.test", "REPLICA_PORT": str(replica_port)}
        (folder / "test.cfg").write_text(f"global\n stats socket 127.0.0.1:{self._statistics_port}\n")
        super().__init__(folder, [haproxy, "-db", "-f", DEPLOY / "haproxy.cfg", "-f", "test.cfg"], environment)

    def healthy(self):
        """The addresses that have passed their last check in both backends."""
        with socket.create_connection(("127.0.0.1", self._statistics_port)) as connection:
            connection.sendall(b"show stat\n")
            names, *rows = (line.split(",") for line in connection.makefile().read().strip().splitlines())
        servers = [dict(zip(names, row, strict=False)) for row in rows]
        up = [s["addr"].split(":")[0] for s in servers if s["status"].startswith("UP") and "L7OK" in s["check_status"]]
        return {address for address in up if up.count(address) == 2}

    def close(self):
        super().close()
        self._dns.close()

    def _ready(self):
        with contextlib.suppress(OSError):
            return self.healthy() == set(self._addresses)

    def _answer_queries(self):
        with contextlib.suppress(OSError):
            while True:
                query, asker = self._dns.recvfrom(512)
                question = query[12 : query.index(0, 12) + 5]
                # The question's name, type A, class IN, a second to live, and four bytes.
                records = [struct.pack(">HHHIH4s", 0xC00C, 1, 1, 1, 4, socket.inet_aton(a)) for a in self._addresses]
                header = query[:2] + struct.pack(">5H", 0x8580, 1, len(records), 0, 0)
                self._dns.sendto(header + question + b"".join(records), asker)

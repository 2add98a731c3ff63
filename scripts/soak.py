"""Keep a server on the demo model under many streams, some given up and some malformed, and check that it lasts.

python scripts/soak.py [--streams 1000] [--minutes 10] [--seed 0] [OPTIONS OF rwkv7 serve]

It fails on any 5xx or broken stream, on a slot that is not returned, on memory that grows, and on a traceback.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlsplit

import psutil
from httptools import HttpResponseParser
from server_process import start_server, wait_for_url

from rwkv7.bench.client import TimedResponse

LEAVING, MALFORMED = 0.2, 0.05  # shares of the requests
MOST_GROWTH = 0.03  # of a process's memory, from the second quarter of the run to the last
PATIENCE_SECONDS = 600  # as long as OpenAI's client waits
KEY = "soak"
WORDS = ("river", "dog", "house", "tree", "book", "cat", "road", "star", "bread", "music")
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
BAD_FIELDS = ({"temperature": -1}, {"stop": 1}, {"logit_bias": {"99999999": 1}}, {"model": "?"}, {"max_tokens": "x"})
ENDINGS = (b"[DONE]", b"message_stop", b"response.completed")


def some_request(rng: random.Random, client: int) -> tuple[str, dict[str, Any]]:
    text = "Hello there. " * rng.choice((0, 0, 0, 8)) + f"What is a {rng.choice(WORDS)}?"
    chat = {"messages": [{"role": "user", "content": text}]}
    route, fields = rng.choice(
        [
            ("chat/completions", chat),
            ("chat/completions", chat | {"session_id": f"s{client}"}),
            ("chat/completions", chat | {"thinking_budget": 4, "logprobs": True}),
            (
                "chat/completions",
                chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            ),
            ("completions", {"prompt": text, "n": rng.choice((1, 2))}),
            ("messages", chat),
            ("responses", {"input": text}),
        ]
    )
    return f"/v1/{route}", fields | {"stream": True, "max_tokens": rng.randint(4, 32)}


def framed(method: str, path: str, body: bytes = b"", key: str = KEY) -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def malformed(rng: random.Random, path: str, fields: dict[str, Any]) -> bytes:
    body = json.dumps(fields).encode()
    return rng.choice(
        [
            framed("POST", path, body[: rng.randrange(len(body))]),
            framed("POST", path, json.dumps(fields | rng.choice(BAD_FIELDS)).encode()),
            framed("POST", path, b"[" * 5000),
            framed("POST", path, body, key="wrong"),
            framed("PUT", "/v1/sessions/imported", rng.randbytes(200)),
            framed("POST", path).replace(b"Length: 0", b"Length: 999999999999"),
            b"This is not HTTP\r\n\r\n",
        ]
    )


class Soak:
    def __init__(self, port: int, server: psutil.Process) -> None:
        self._port = port
        self._processes = {"server": server, "engine": max(server.children(), key=lambda p: p.memory_info().rss)}
        self.outcomes: Counter[str] = Counter()
        self.faults: list[str] = []
        self.memory: dict[str, list[float]] = {name: [] for name in self._processes}  # MiB
        self.sequences: list[float] = []  # running or waiting

    async def run(self, streams: int, seconds: float, seed: int) -> dict[str, float]:
        """Run the clients, and return the metrics once all is quiet."""
        end = time.monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            for client in range(streams):
                group.create_task(self._client(random.Random(f"{seed} {client}"), client, end))
            while time.monotonic() < end:
                await asyncio.sleep(seconds / 120)
                self.sequences.append(in_engine(await self._metrics()))
                for name, process in self._processes.items():
                    self.memory[name].append(process.memory_info().rss / 2**20)
        for _ in range(60):  # sessions read their last replies
            metrics = await self._metrics()
            if not in_engine(metrics):
                break
            await asyncio.sleep(1)
        return metrics

    async def _client(self, rng: random.Random, number: int, end: float) -> None:
        while time.monotonic() < end:
            (path, fields), chance = some_request(rng, number), rng.random()
            request = framed("POST", path, json.dumps(fields).encode())
            try:
                if chance < LEAVING:
                    await self._leave(rng, request)
                elif chance < LEAVING + MALFORMED:
                    request = malformed(rng, path, fields)
                    status, reply = await self._exchange(request)
                    self._note(f"malformed, {status}", 400 <= status < 500, request, reply)
                else:
                    status, reply = await self._exchange(request)
                    whole = any(ending in reply.body for ending in ENDINGS) and b'"error":{' not in reply.body
                    # A session can still be held by the request that this client has just left.
                    self._note(f"read to the end, {status}", (status == 200 and whole) or status == 409, request, reply)
            except OSError as error:
                self.faults.append(f"{error!r} for {request[:300]!r}")

    async def _leave(self, rng: random.Random, request: bytes) -> None:
        stage = rng.choice(("while sending", "while waiting", "in mid-stream", "in mid-stream"))
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(request[: rng.randrange(len(request))] if stage == "while sending" else request)
        received = b""
        if stage == "in mid-stream":
            async with asyncio.timeout(PATIENCE_SECONDS):
                while not (re.search(rb'data: |"error"', received) or reader.at_eof()):
                    received += await reader.read(2**16)
        else:
            await asyncio.sleep(rng.random())
        if received.startswith(b"HTTP/1.1 5"):
            self.faults.append(f"{received[:300]!r} for {request[:300]!r}")
        writer.transport.abort()
        self.outcomes[f"left {stage}"] += 1

    async def _exchange(self, request: bytes) -> tuple[int, TimedResponse]:
        reply = TimedResponse()
        parser = HttpResponseParser(reply)
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.closing(writer):
            writer.write(request)
            async with asyncio.timeout(PATIENCE_SECONDS):
                while not (reply.complete or reader.at_eof()):
                    parser.feed_data(await reader.read(2**16))
        return parser.get_status_code(), reply

    async def _metrics(self) -> dict[str, float]:
        status, reply = await self._exchange(framed("GET", "/health"))
        if status != 200:
            self.faults.append(f"/health gave {status}")
        _, reply = await self._exchange(framed("GET", "/metrics"))
        return {name: float(value) for name, value in re.findall(r"(?m)^(rwkv7_.*) (\S+)$", reply.body.decode())}

    def _note(self, outcome: str, expected: bool, request: bytes, reply: TimedResponse) -> None:
        self.outcomes[outcome] += 1
        if not (expected and reply.complete):
            self.faults.append(f"{outcome}: {bytes(reply.body[-300:])!r} for {request[:300]!r}")


def in_engine(metrics: dict[str, float]) -> float:
    return metrics["rwkv7_requests_running"] + metrics["rwkv7_requests_waiting"]


def report(soak: Soak, metrics: dict[str, float]) -> Iterator[str]:
    """Print the results, and yield what is wrong with them."""
    for outcome, count in sorted(soak.outcomes.items()):
        print(f"{count:>9,} {outcome}")
    print(f"{metrics['rwkv7_completion_tokens_total']:>9,.0f} tokens generated")
    print(f"{median(soak.sequences):>9,.0f} sequences running or waiting, as a median; {in_engine(metrics):.0f} after")
    if in_engine(metrics):
        yield "slots were not returned"
    yield from (f"{count:.0f} of {name}" for name, count in metrics.items() if re.search('status="5|"internal"', name))
    for name, samples in soak.memory.items():
        quarters = [median(samples[len(samples) * i // 4 : len(samples) * (i + 1) // 4]) for i in range(4)]
        print(f"Memory of the {name}, by quarter: {', '.join(f'{size:.1f}' for size in quarters)} MiB")
        if quarters[3] > quarters[1] * (1 + MOST_GROWTH):
            yield f"the {name}'s memory grew"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    arguments, options = parser.parse_known_args()
    with contextlib.suppress(ValueError):  # macOS takes no unlimited number
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        # Small caches, so that they are full early, and whatever grows after that is a leak.
        sizes = ["--max-batch", str(arguments.streams), "--device-cache", "16MiB", "--host-cache", "16MiB"]
        with start_server("demo", ["--api-key", KEY, "--data-dir", f"{folder}/data", *sizes, *options], log) as process:
            port = urlsplit(wait_for_url(process, log)).port
            assert port
            soak = Soak(port, psutil.Process(process.pid))
            metrics = asyncio.run(soak.run(arguments.streams, arguments.minutes * 60, arguments.seed))
        faults = [*report(soak, metrics), *soak.faults]
        faults += re.findall(r"(?m)^Traceback.*\n(?: .*\n)*.*", log.read_text())
    if process.returncode:
        faults.append(f"the server's exit code was {process.returncode}")
    if faults:
        sys.exit("\n".join([f"{len(faults)} faults, among them:", *faults[:20]]))
    print("No faults.")


if __name__ == "__main__":
    main()

"""Memory, and the cost of a turn, on a server with 10,000 sessions and on two with 10. Needs the `test` extra.

    python scripts/many_sessions.py

The servers take one turn each in a random order, so that other work on the machine slows all alike. One of the small
ones first serves a crowd and erases it, since an engine on a CPU can be a little slower after that, whatever it holds.
The demo model's states need about 5 GB in the temporary folder.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import httpx
import psutil
from server_process import start_server, wait_for_url

FEW, BLOCK, ROUNDS, CLIENTS = 10, 20, 15, 32
MIB = 2**20
DEVICE_CACHE, HOST_CACHE = 16 * MIB, 64 * MIB
SETTLING_SECONDS = 3  # by then the last turn's state is in its file


class Server:
    """A running server, which `stack` stops."""

    def __init__(self, model: str, folder: Path, stack: ExitStack) -> None:
        self._folder = folder
        options = ["--data-dir", str(folder), "--device-cache", str(DEVICE_CACHE), "--host-cache", str(HOST_CACHE)]
        log = folder.with_suffix(".log")
        variables = os.environ | {"OMP_NUM_THREADS": "1"}  # torch's threads spin while they wait, which would count
        process = stack.enter_context(start_server(model, options, log, variables))
        self._http = stack.enter_context(
            httpx.Client(base_url=wait_for_url(process, log), timeout=600, trust_env=False)
        )
        server = psutil.Process(process.pid)
        self._processes = [server, *server.children()]

    def turn(self, number: int) -> bool:
        """Take a turn in a session, and return whether it resumed from a state."""
        messages = [{"role": "user", "content": f"What comes after {number:05}?"}]
        body = {"session_id": f"s{number}", "messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        usage = self._http.post("/chat/completions", json=body).raise_for_status().json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    def fill(self, numbers: range) -> None:
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(self.turn, numbers))
        time.sleep(SETTLING_SECONDS)
        memory = sum(process.memory_info().rss for process in self._processes)
        states = sum(file.stat().st_size for file in self._folder.rglob("*.safetensors"))
        log = sum(file.stat().st_size for file in self._folder.glob("sessions.sqlite3*"))
        sizes = f"resident {memory / MIB:,.0f} MiB, state files {states / MIB:,.0f} MiB, log {log / MIB:,.1f} MiB"
        print(f"{numbers.stop:>6,} sessions: {sizes}", flush=True)

    def erase(self, numbers: range) -> None:
        for number in numbers:
            self._http.delete(f"/sessions/s{number}").raise_for_status()

    def processor_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._processes)


def block(turns: Mapping[Server, Sequence[int]]) -> list[float]:
    """Each server's processor milliseconds for a turn, with the reading and writing that follow it."""
    before = {server: server.processor_seconds() for server in turns}
    for index in range(BLOCK):
        for server in random.sample(list(turns), len(turns)):
            if not server.turn(turns[server][index]):
                sys.exit("A history was read again.")
    time.sleep(SETTLING_SECONDS)
    return [1000 * (server.processor_seconds() - before[server]) / BLOCK for server in turns]


def compare(few: Server, used: Server, many: Server, sessions: int) -> None:
    active = [number % FEW for number in range(BLOCK)]
    cases = {
        f"{FEW} of them in use": lambda: active,
        "each turn in another": lambda: random.sample(range(sessions), BLOCK),
    }
    for name, numbers in cases.items():
        base, *others = zip(*(block({few: active, used: active, many: numbers()}) for _ in range(ROUNDS)), strict=True)
        print(f"{FEW} sessions: {statistics.mean(base):.0f} ms of the processor a turn")
        for label, costs in zip(("  after a crowd", f"  {sessions:,}, {name}"), others, strict=True):
            changes = [cost / usual - 1 for cost, usual in zip(costs, base, strict=True)]
            print(
                f"{label}: {statistics.mean(changes):+.1%} ± {statistics.stdev(changes) / ROUNDS**0.5:.1%}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--sessions", type=int, default=10_000, help="at least 200")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        few, used, many = (Server(arguments.model, folder / name, stack) for name in "abc")
        print(f"Budgets: {DEVICE_CACHE // MIB} MiB on the device, {HOST_CACHE // MIB} MiB on the host")
        few.fill(range(FEW))
        used.fill(range(FEW))
        steps = [0, arguments.sessions // 10, arguments.sessions // 2, arguments.sessions]
        for start, stop in pairwise(steps):
            many.fill(range(start, stop))
        crowd = range(FEW, arguments.sessions * 3 // 10)
        used.fill(crowd)
        used.erase(crowd)
        compare(few, used, many, arguments.sessions)


if __name__ == "__main__":
    main()

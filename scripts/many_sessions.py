"""Memory, and the cost of a turn, on a server with 10,000 sessions and on two with 10. Needs the `test` extra.

    python -P scripts/many_sessions.py

The servers take their turns in alternating blocks, so that other work on the machine slows all alike. The two small
ones show how far equal servers differ. The demo model's states need about 4 GB in the temporary folder.
"""

import argparse
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

import httpx
import psutil

FEW, BLOCK, ROUNDS, CLIENTS = 10, 20, 10, 32
MIB = 2**20
DEVICE_CACHE, HOST_CACHE = 16 * MIB, 64 * MIB
SETTLING_SECONDS = 3  # by then the last turn's state is in its file


class Server:
    def __init__(self, model: str, folder: Path) -> None:
        self._folder = folder
        command = [sys.executable, "-P", "-m", "rwkv7", "serve", "--model", model, "--port", "0"]
        command += ["--data-dir", str(folder), "--device-cache", str(DEVICE_CACHE), "--host-cache", str(HOST_CACHE)]
        log = folder.with_suffix(".log")
        variables = os.environ | {"OMP_NUM_THREADS": "1"}  # torch's threads spin while they wait, which would count
        with log.open("wb") as output:
            self._process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=variables)
        while not (found := re.search(r"^Serving .* at (http://\S+/v1)$", log.read_text(), re.MULTILINE)):
            if self._process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.1)
        self._http = httpx.Client(base_url=found[1], timeout=600, trust_env=False)
        self._processes = [self._process, *self._process.children()]

    def close(self) -> None:
        self._http.close()
        self._process.terminate()
        self._process.wait()

    def turn(self, number: int) -> tuple[float, bool]:
        """Its seconds, and whether it resumed from a state."""
        messages = [{"role": "user", "content": f"What comes after {number:05}?"}]
        body = {"session_id": f"s{number}", "messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        started = time.perf_counter()
        usage = self._http.post("/chat/completions", json=body).raise_for_status().json()["usage"]
        return time.perf_counter() - started, usage["prompt_tokens_details"]["cached_tokens"] > 0

    def fill(self, numbers: range) -> None:
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(self.turn, numbers))
        time.sleep(SETTLING_SECONDS)
        memory = sum(process.memory_info().rss for process in self._processes)
        states = sum(file.stat().st_size for file in self._folder.rglob("*.safetensors"))
        log = sum(file.stat().st_size for file in self._folder.glob("sessions.sqlite3*"))
        sizes = f"resident {memory / MIB:,.0f} MiB, state files {states / MIB:,.0f} MiB, log {log / MIB:,.1f} MiB"
        print(f"{numbers.stop:>6,} sessions: {sizes}", flush=True)

    def block(self, numbers: Sequence[int]) -> tuple[list[tuple[float, bool]], float]:
        """Turns one at a time, and the processor's seconds for them, with the files that they leave to be written."""
        before = self._processor_seconds()
        turns = [self.turn(number) for number in numbers]
        time.sleep(SETTLING_SECONDS)
        return turns, self._processor_seconds() - before

    def _processor_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._processes)


def compare(few: Server, twin: Server, many: Server, sessions: int) -> None:
    rng, active = random.Random(0), [number % FEW for number in range(BLOCK)]
    cases = {
        f"{FEW} sessions": (few, lambda: active),
        f"{FEW} sessions, on another server": (twin, lambda: active),
        f"{sessions:,} sessions, {FEW} of them in use": (many, lambda: active),
        f"{sessions:,} sessions, each turn in another": (many, lambda: rng.sample(range(sessions), BLOCK)),
    }
    rounds = [[server.block(numbers()) for server, numbers in cases.values()] for _ in range(ROUNDS)]
    for name, blocks in zip(cases, zip(*rounds, strict=True), strict=True):
        seconds, resumed = zip(*(turn for turns, _ in blocks for turn in turns), strict=True)
        costs = [1000 * cost / BLOCK for _, cost in blocks]
        print(
            f"{name}: median {1000 * statistics.median(seconds):.0f} ms a turn; processor {statistics.mean(costs):.0f} "
            f"± {statistics.stdev(costs) / ROUNDS**0.5:.0f} ms; {sum(resumed)} of {len(resumed)} resumed"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--sessions", type=int, default=10_000, help="at least 200")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        few, twin, many = (stack.enter_context(closing(Server(arguments.model, folder / name))) for name in "abc")
        print(f"Budgets: {DEVICE_CACHE // MIB} MiB on the device, {HOST_CACHE // MIB} MiB on the host")
        few.fill(range(FEW))
        twin.fill(range(FEW))
        steps = [0, arguments.sessions // 10, arguments.sessions // 2, arguments.sessions]
        for start, stop in pairwise(steps):
            many.fill(range(start, stop))
        compare(few, twin, many, arguments.sessions)


if __name__ == "__main__":
    main()

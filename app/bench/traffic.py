"""Traffic like people's: requests of mixed lengths that arrive at random, however far behind the server is."""

import asyncio
import logging
import math
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from httptools import HttpParserError

from rwkv7.bench.client import IncompleteResponse, TimedResponse
from rwkv7.bench.generate import random_prompt
from rwkv7.bench.http import complete, timing_server
from rwkv7.errors import RequestError

log = logging.getLogger(__name__)

_SIGMA = 0.8  # of a length's logarithm: nine in ten lengths lie between 0.2 and 2.7 times the mean


class Arrival(NamedTuple):
    seconds: float  # after the first
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Traffic:
    """A Poisson process of requests, whose lengths are log-normal with the given means."""

    request_rate: float
    requests: int = 1000
    prompt_tokens: int = 600
    output_tokens: int = 230
    seed: int = 0

    def arrivals(self) -> Iterator[Arrival]:
        generator, seconds = random.Random(self.seed), 0.0

        def length(mean: int) -> int:
            return max(round(generator.lognormvariate(math.log(mean) - _SIGMA**2 / 2, _SIGMA)), 1)

        for _ in range(self.requests):
            yield Arrival(seconds, length(self.prompt_tokens), length(self.output_tokens))
            seconds += generator.expovariate(self.request_rate)


@dataclass
class _Tally:
    """The times of the requests that completed, in seconds, and the number of the others by cause."""

    tokens: int = 0
    first_tokens: list[float] = field(default_factory=list)
    pauses: list[float] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)

    def add(self, reply: TimedResponse, due: float, tokens: int) -> None:
        self.tokens += tokens
        self.first_tokens.append(reply.arrivals[0] - due)
        self.pauses += (later - earlier for earlier, later in pairwise(reply.arrivals))

    def fail(self, error: Exception) -> None:
        cause = error.cause if isinstance(error, IncompleteResponse) else type(error).__name__
        if cause not in self.failures:
            log.warning("A request failed (%s): %s", cause, error)
        self.failures[cause] += 1

    def figures(self, seconds: float) -> dict[str, Any]:
        figures = {
            "completed": len(self.first_tokens),
            "failed": self.failures.total(),
            "failures": dict(self.failures),
            "requests_per_second": len(self.first_tokens) / seconds,
            "tokens_per_second": self.tokens / seconds,
        }
        for name, times in (("first_token", self.first_tokens), ("pause", self.pauses)):
            if times:
                figures[f"{name}_ms"], figures[f"{name}_p99_ms"] = (1000 * np.percentile(times, [50, 99])).tolist()
        return figures


def time_traffic(url: str, traffic: Traffic, key: str | None = None) -> dict[str, Any]:
    """Send the traffic to a server, and return the figures by name."""
    with timing_server(url):
        return asyncio.run(_time(url, traffic, key))


async def _time(url: str, traffic: Traffic, key: str | None) -> dict[str, Any]:
    tally = _Tally()

    async def send(arrival: Arrival, due: float) -> None:
        # The prompt's tokens are not seeded, or a second run would find them in the server's prefix cache.
        prompt = random_prompt(arrival.prompt_tokens)
        try:
            tally.add(await complete(url, prompt, arrival.output_tokens, key), due, arrival.output_tokens)
        except (RequestError, OSError, HttpParserError) as error:
            tally.fail(error)

    await complete(url, random_prompt(1), 1, key)  # fails early if the server is not there
    start = time.perf_counter()
    async with asyncio.TaskGroup() as requests:
        for arrival in traffic.arrivals():
            due = start + arrival.seconds
            await asyncio.sleep(due - time.perf_counter())
            requests.create_task(send(arrival, due))
    return tally.figures(time.perf_counter() - start)

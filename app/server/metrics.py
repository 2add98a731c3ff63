"""What `/metrics` reports. A request is counted once, when it ends; a token costs nothing."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from rwkv7.engine.client import Engine
from rwkv7.engine.messages import Usage
from rwkv7.server.exchange import Exchange

_MEDIA_TYPE = "text/plain; version=0.0.4"
_ENGINE_SECONDS = 0.5  # a longer step leaves a scrape with the figures from before it
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKEN_BUCKETS = (0.0005, 0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5)


class Metrics(Collector):
    """Only the event loop counts and collects, so the counts are plain numbers."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._usage: Usage | None = None
        self._asker = ThreadPoolExecutor(1)  # its own, as the others are all taken just when the figures matter
        self._open: set[Exchange] = set()
        self._requests: dict[tuple[str, int], int] = {}
        self._errors: dict[str, int] = {}
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = self._hits = self._misses = 0

        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...] = _BUCKETS) -> Histogram:
            return Histogram(f"rwkv7_{name}_seconds", about, buckets=buckets, registry=registry)

        self._duration = histogram("request_duration", "Of requests that ran the model.")
        self._first_token = histogram("time_to_first_token", "From a stream's arrival, waiting included.")
        self._later_token = histogram("time_per_output_token", "A stream's mean, after its first.", _TOKEN_BUCKETS)

    def begin(self, exchange: Exchange) -> None:
        self._open.add(exchange)

    def count(self, exchange: Exchange, route: str) -> None:
        """Call this when it has ended."""
        self._open.remove(exchange)
        labels = route, exchange.status
        self._requests[labels] = self._requests.get(labels, 0) + 1
        self._completion_tokens += exchange.completion_tokens
        if exchange.error:
            self._errors[exchange.error] = self._errors.get(exchange.error, 0) + 1
        if not exchange.prompt_tokens:
            return
        self._prompt_tokens += exchange.prompt_tokens
        self._cached_tokens += exchange.cached_tokens
        self._hits += exchange.cached_tokens > 0
        self._misses += exchange.cached_tokens == 0
        self._duration.observe(exchange.seconds)
        if (first := exchange.first_token_seconds) is not None:
            self._first_token.observe(first)
            if not exchange.error and (later := exchange.completion_tokens / len(exchange.replies) - 1) > 0:
                self._later_token.observe((exchange.seconds - first) / later)

    async def respond(self, request: Request) -> Response:
        loop = asyncio.get_running_loop()
        self._usage = await loop.run_in_executor(self._asker, self._engine.recent_usage, _ENGINE_SECONDS)
        return Response(generate_latest(self._registry), media_type=_MEDIA_TYPE)

    def collect(self) -> Iterator[Metric]:
        yield from self._counters()
        yield GaugeMetricFamily("rwkv7_engine_healthy", "0 once it has stopped or stalled.", self._engine.healthy)
        if self._usage:
            yield from _gauges(self._usage)

    def _counters(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("rwkv7_http_requests", "Requests that have ended.", labels=["route", "status"])
        for (route, status), count in self._requests.items():
            requests.add_metric([route, str(status)], count)
        errors = CounterMetricFamily("rwkv7_errors", "Requests that failed, also in mid-stream.", labels=["code"])
        for code, count in self._errors.items():
            errors.add_metric([code], count)
        yield from (requests, errors)
        # With those of open streams, or a long reply would show as a spike at its end.
        generated = self._completion_tokens + sum(len(r.token_ids) for each in self._open for r in each.replies)
        yield CounterMetricFamily("rwkv7_completion_tokens", "Generated tokens.", generated)
        yield CounterMetricFamily("rwkv7_prompt_tokens", "Prompt tokens, with histories.", self._prompt_tokens)
        yield CounterMetricFamily("rwkv7_cached_tokens", "Prompt tokens that were not read again.", self._cached_tokens)
        yield CounterMetricFamily("rwkv7_cache_hits", "Requests that resumed from a cached state.", self._hits)
        yield CounterMetricFamily("rwkv7_cache_misses", "Requests that read all of their prompts.", self._misses)


def _gauges(usage: Usage) -> Iterator[Metric]:
    yield GaugeMetricFamily("rwkv7_requests_waiting", "Sequences that wait for a slot or a state.", usage.waiting)
    yield GaugeMetricFamily("rwkv7_requests_running", "Sequences that have a slot.", usage.slots - usage.free_slots)
    yield GaugeMetricFamily("rwkv7_slots", "The most sequences that run at once.", usage.slots)
    used = GaugeMetricFamily("rwkv7_state_cache_used_bytes", "Idle states.", labels=["tier"])
    budget = GaugeMetricFamily("rwkv7_state_cache_budget_bytes", "Room for idle states.", labels=["tier"])
    for tier, room in (("device", usage.device), ("host", usage.host)):
        used.add_metric([tier], room.used)
        budget.add_metric([tier], room.budget)
    yield from (used, budget)

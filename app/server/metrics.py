"""What `/metrics` reports. A request is counted once, when it ends; a token costs nothing."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from rwkv7 import thread_offload
from rwkv7.engine.client import Engine
from rwkv7.engine.messages import EngineStats
from rwkv7.server.request_record import RequestRecord

_ENGINE_SECONDS = 0.5  # a longer step leaves a scrape with the figures from before it
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKEN_BUCKETS = (0.0005, 0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5)


class Metrics(Collector):
    """Counts requests, and asks the engine for its gauges. Only the event loop uses it, so it needs no lock."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stats: EngineStats | None = None
        self._open: set[RequestRecord] = set()
        self._requests: Counter[tuple[str, int]] = Counter()
        self._errors: Counter[str] = Counter()
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = self._hits = self._misses = 0
        self._accepted = self._rejected = 0

        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...] = _BUCKETS) -> Histogram:
            return Histogram(f"rwkv7_{name}_seconds", about, buckets=buckets, registry=registry)

        self._duration = histogram("request_duration", "Of requests that ran the model.")
        self._first_token = histogram("time_to_first_token", "From a stream's arrival, waiting included.")
        self._later_token = histogram("time_per_output_token", "A stream's mean, after its first.", _TOKEN_BUCKETS)

    def begin(self, record: RequestRecord) -> None:
        self._open.add(record)

    def count(self, record: RequestRecord, route: str) -> None:
        """Count a request that has ended."""
        self._open.remove(record)
        self._requests[route, record.status] += 1
        self._completion_tokens += record.completion_tokens
        for reply in record.replies:
            self._accepted += reply.accepted_prediction_tokens
            self._rejected += reply.rejected_prediction_tokens
        if record.error:
            self._errors[record.error] += 1
        if not record.prompt_tokens:
            return
        self._prompt_tokens += record.prompt_tokens
        self._cached_tokens += record.cached_tokens
        self._hits += record.cached_tokens > 0
        self._misses += record.cached_tokens == 0
        self._duration.observe(record.seconds)
        if record.first_token_seconds is not None:
            self._first_token.observe(record.first_token_seconds)
            later_tokens = record.completion_tokens / len(record.replies) - 1
            if later_tokens > 0 and not record.error:
                self._later_token.observe((record.seconds - record.first_token_seconds) / later_tokens)

    async def scrape(self) -> bytes:
        self._stats = await thread_offload.monitoring.run(self._engine.recent_stats, _ENGINE_SECONDS)
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._counters()
        yield GaugeMetricFamily("rwkv7_engine_healthy", "0 once it has stopped or stalled.", self._engine.healthy)
        if self._stats:
            yield from _gauges(self._stats)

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
        yield CounterMetricFamily("rwkv7_accepted_prediction_tokens", "Guessed tokens that were right.", self._accepted)
        yield CounterMetricFamily("rwkv7_rejected_prediction_tokens", "Guessed tokens that were wrong.", self._rejected)


def _gauges(stats: EngineStats) -> Iterator[Metric]:
    yield GaugeMetricFamily("rwkv7_requests_waiting", "Sequences that wait for a slot or a state.", stats.waiting)
    yield GaugeMetricFamily("rwkv7_requests_running", "Sequences that have a slot.", stats.slots - stats.free_slots)
    yield GaugeMetricFamily("rwkv7_slots", "The most sequences that run at once.", stats.slots)
    used = GaugeMetricFamily("rwkv7_state_cache_used_bytes", "Idle states.", labels=["tier"])
    budget = GaugeMetricFamily("rwkv7_state_cache_budget_bytes", "Room for idle states.", labels=["tier"])
    for tier, room in (("device", stats.device), ("host", stats.host)):
        used.add_metric([tier], room.used)
        budget.add_metric([tier], room.budget)
    yield from (used, budget)

"""Prometheus metrics. No label takes a value from a caller, so the number of series is bounded."""

from collections.abc import Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from nccl_tuner.vocabulary import Status

_ROUTES = {"/v1/decisions": "decisions", "/v1/plans": "plans", "/v1/rewards": "rewards"}
_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.decisions = Counter(
            "tuner_decisions", "Decisions and probes sent, repeats included.", registry=self.registry
        )
        self.load = Gauge(
            "tuner_load", "The share in use of the room for calls. At 1, calls get 503.", registry=self.registry
        )
        rewards = Counter("tuner_rewards", "Rewards received.", ["status"], registry=self.registry)
        latency = Histogram(
            "tuner_request_seconds",
            "Time to answer.",
            ["route", "code"],
            buckets=_BUCKETS_SECONDS,
            registry=self.registry,
        )
        # Finding a series by its labels costs more than counting in it.
        self._rewards = {status: rewards.labels(status) for status in Status}
        self._latency = cache(latency.labels)

    def count_rewards(self, statuses: Sequence[Status]) -> None:
        for status in set(statuses):
            self._rewards[status].inc(statuses.count(status))

    def count_request(self, path: str, code: int, seconds: float) -> None:
        route = _ROUTES.get(path, "other")
        self._latency(route, code).observe(seconds)

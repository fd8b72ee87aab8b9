"""Prometheus metrics. No label takes a value from a caller, so the number of series is fixed."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, ProcessCollector

from tuner.vocabulary import Status


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.decisions = Counter("tuner_decisions", "Decisions sent, repeats included.", registry=self.registry)
        rewards = Counter("tuner_rewards", "Rewards received.", ["status"], registry=self.registry)
        self._rewards = {status: rewards.labels(status) for status in Status}

    def count_rewards(self, statuses: Sequence[Status]) -> None:
        for status in set(statuses):
            self._rewards[status].inc(statuses.count(status))

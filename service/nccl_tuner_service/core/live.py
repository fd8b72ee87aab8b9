"""Workloads in memory, and how they are restored from a snapshot and the log after it."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from nccl_tuner.context import Context
from nccl_tuner.errors import NotFoundError
from nccl_tuner.learning import policies
from nccl_tuner.learning.policies import Policy
from nccl_tuner.vocabulary import MAX_BATCH, Collective
from nccl_tuner_service.controls import Controls, Ruling, rule
from nccl_tuner_service.records import LoggedDecision, Stamp, WorkloadRecord
from nccl_tuner_service.storage.database import LocalError
from nccl_tuner_service.storage.store import Store

CACHE_BYTES = 600 * 10**6
ENTRY_SECONDS = 6e-6  # About what it takes to read one entry of the log and show it to a policy.


class DamagedError(LocalError):
    """A workload's policy cannot be loaded."""


@dataclass
class Live:
    record: WorkloadRecord
    policy: Policy
    tail_seconds: float = 0.0
    """About how long the log since the policy's snapshot would take to replay."""
    awaited: dict[Stamp, LoggedDecision] = field(default_factory=dict)
    """Some recent decisions that have no reward, so that most rewards need no query."""

    def expect(self, decisions: Iterable[LoggedDecision]) -> None:
        if len(self.awaited) > MAX_BATCH:  # These jobs do not report.
            self.awaited.clear()
        self.awaited.update((decision.id.stamp, decision) for decision in decisions)

    def ruling(self, collective: Collective, index: int, fleet: Controls) -> Ruling:
        """What the controls would make of a request like the latest in a bucket."""
        bucket = self.policy.evidence[collective].buckets[index]
        asked = Context(collective, round(2**index * math.exp(bucket.x)), bucket.latest_mask(collective))
        return rule(asked, self.record.controls, fleet)

    def size_bytes(self) -> int:
        buckets = sum(len(series.buckets) for series in self.policy.evidence.values())
        texts, controls = chain(*self.record.workload.fingerprint.items()), self.record.controls
        rules = len(controls.pins) + len(controls.bans) + len(controls.frozen or ())
        return 6000 + 3800 * buckets + 400 * len(self.awaited) + 500 * rules + sum(map(str.__sizeof__, texts))


class Cache:
    """The workloads that were used last. One that is taken out is gone until it is put back."""

    def __init__(self) -> None:
        self._held = OrderedDict[str, tuple[Live, int]]()
        self._bytes = 0

    def take(self, workload_id: str) -> Live | None:
        live, size = self._held.pop(workload_id, (None, 0))
        self._bytes -= size
        return live

    def unsaved(self) -> list[str]:
        """Those with a log to replay since their snapshot, the latest first."""
        return [id_ for id_, (live, _) in reversed(self._held.items()) if live.tail_seconds]

    def put(self, live: Live) -> None:
        self._held[live.record.id] = live, (size := live.size_bytes())
        self._bytes += size
        while self._bytes > CACHE_BYTES:
            self.take(next(iter(self._held)))


def load(store: Store, record: WorkloadRecord, cached: Live | None = None) -> Live:
    """The snapshot and the log after it, or only the log since `cached` if another replica has just added to that."""
    version, state = store.snapshot(record.id)
    if cached and version <= cached.record.version < record.version:
        live, version = Live(record, cached.policy, cached.tail_seconds, cached.awaited), cached.record.version
    else:
        try:
            live = Live(record, policies.load(record.settings.name, state))
        except ValueError:
            cure = "restore a backup, or reset it"
            raise DamagedError(f"the saved policy of workload {record.id} is damaged: {cure}") from None
    if version < record.version:
        replay(store, live, after=version)
    return live


def replay(store: Store, live: Live, after: Stamp) -> None:
    """Show the policy the log after a stamp, in order."""
    decided, rewarded = store.tail(live.record.id, after)
    events = {decision.id.stamp: (decision, None) for decision in decided} | {
        decision.reward.stamp: (decision, decision.reward) for decision in rewarded if decision.reward
    }
    live.expect(decision for decision in decided if not decision.reward)
    for _, (decision, reward) in sorted(events.items()):
        if reward is None:
            live.policy.record(decision.choice)
        else:
            live.policy.learn(decision.choice, reward.time_us)
            live.awaited.pop(decision.id.stamp, None)
    live.tail_seconds += ENTRY_SECONDS * len(events)


def existing(store: Store, workload_id: str) -> WorkloadRecord:
    record = store.workload(workload_id)
    if record is None or record.deleted:
        raise NotFoundError(f"there is no workload with the id {workload_id[:40]!r}")
    return record


def named(store: Store, name_or_id: str) -> list[WorkloadRecord]:
    if records := store.workloads(name_or_id, after="", limit=None):
        return records
    if (record := store.workload(name_or_id)) and not record.deleted:
        return [record]
    raise NotFoundError(f"no workload has the name or id {name_or_id!r}")

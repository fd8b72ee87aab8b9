"""Workloads in memory: loaded from the database, changed inside one transaction, and written back."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from service.controls import Controls
from service.records import Event, Stamp, WorkloadRecord
from service.storage.store import Store
from tuner import policies
from tuner.errors import InvalidInputError, NotFoundError, UnavailableError
from tuner.policies import Policy
from tuner.workload import Workload

SNAPSHOT_EVERY = 2048  # Log entries. It bounds what a load replays.


class DamagedError(UnavailableError):
    """One workload cannot be loaded. The others still can."""


@dataclass
class Live:
    record: WorkloadRecord
    policy: Policy
    tail: int = 0
    """Log entries since the policy's snapshot."""


Cache = OrderedDict[str, Live]


def load(store: Store, record: WorkloadRecord, cached: Live | None = None) -> Live:
    """The snapshot and the log after it, or only the log since `cached` if another replica has just added to that."""
    version, state = store.snapshot(record.id)
    if cached and version <= cached.record.version < record.version:
        return Live(record, cached.policy, cached.tail + replay(store, record.id, cached.policy, cached.record.version))
    try:
        policy = policies.load(record.settings.name, state)
    except ValueError:
        raise DamagedError(f"the saved policy of workload {record.id} is damaged: restore a backup") from None
    return Live(record, policy, tail=replay(store, record.id, policy, after=version))


def replay(store: Store, workload_id: str, policy: Policy, after: Stamp) -> int:
    """Show a policy the log after a stamp, in order, and return the number of entries."""
    decided, rewarded = store.tail(workload_id, after)
    events = {decision.id.stamp: (decision.choice, None) for decision, _ in decided} | {
        reward.stamp: (decision.choice, reward) for decision, reward in rewarded if reward
    }
    for _, (choice, reward) in sorted(events.items()):
        if reward is None:
            policy.record(choice)
        else:
            policy.learn(choice, reward.time_us)
    return len(events)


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


class Session:
    """One write transaction. It takes workloads out of the cache, and only a commit puts them back.

    So a transaction that fails leaves nothing in memory that the database does not have.
    """

    def __init__(self, store: Store, cache: Cache, max_workloads: int) -> None:
        self.store, self._max_workloads = store, max_workloads
        self.events: list[Event] = []
        self.now: Stamp = time.time_ns() // 1000
        self.taken: dict[str, Live] = {}
        self._cache = cache
        self._changed: dict[str, Live] = {}

    @cached_property
    def fleet(self) -> Controls:
        return self.store.fleet()

    @cached_property
    def _workloads(self) -> int:
        return self.store.count_workloads()

    def take(self, ids: Iterable[str]) -> None:
        """Bring into `taken` those of these workloads that have a row. Another process may have changed them."""
        for id_, version in self.store.versions(set(ids) - self.taken.keys()).items():
            cached = self._cache.pop(id_, None)
            if cached and cached.record.version == version:
                self.taken[id_] = cached
            elif record := self.store.workload(id_):
                self.taken[id_] = load(self.store, record, cached)

    def find(self, workload_id: str) -> Live:
        self.take([workload_id])
        existing(self.store, workload_id)
        return self.taken[workload_id]

    def open(self, workload: Workload) -> Live:
        """The workload, created if it is new or was deleted."""
        id_ = workload.id
        if id_ not in self.taken:
            self.take([id_])
        live = self.taken.get(id_)
        if (live is None or live.record.deleted) and self._workloads >= self._max_workloads:
            raise InvalidInputError(f"workload: the service is at its limit of {self._max_workloads} workloads")
        if live is None:
            record = WorkloadRecord(id_, workload, deleted=True)
            self.store.add_workload(record)
            live = self.taken[id_] = Live(record, policies.create(record.settings))
        if live.record.deleted:
            live.record.deleted, live.record.since = False, self.stamp(live)
            self._workloads += 1
            self._seed(live)
            self.snapshot(live)
        return live

    def stamp(self, live: Live, count: int = 1) -> Stamp:
        """Mark a workload as changed, and return the first of `count` new stamps."""
        first = max(live.record.version + 1, self.now)
        live.record.version = first + count - 1
        live.tail += count
        self._changed[live.record.id] = live
        return first

    def note(self, live: Live | None, what: str, **detail: object) -> None:
        """Record an event for a workload, which marks it as changed, or for the fleet."""
        stamp = self.stamp(live) if live else max(self.now, self.events[-1].stamp + 1 if self.events else 0)
        self.events.append(event := Event(live.record.id if live else "", stamp, what, detail))
        self.store.add_events([event])

    def snapshot(self, live: Live) -> None:
        self.store.save_snapshot(live.record.id, live.record.version, policies.dump(live.policy))
        live.tail = 0

    def flush(self) -> None:
        for live in self._changed.values():
            if live.tail >= SNAPSHOT_EVERY:
                self.snapshot(live)
        self.store.update_workloads(live.record for live in self._changed.values())
        self._changed.clear()

    def _seed(self, live: Live) -> None:
        """The same workload without a fingerprint is weak evidence for one that has one."""
        if live.record.workload.fingerprint:
            bare = replace(live.record.workload, fingerprint={}).id
            self.take([bare])
            if source := self.taken.get(bare):
                live.policy.evidence = {c: series.as_hint() for c, series in source.policy.evidence.items()}

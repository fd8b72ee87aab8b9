"""One write transaction: workloads are taken from the cache or the database, changed, and written back."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning import policies
from nccl_tuner.workload import Workload
from nccl_tuner_service.controls import Controls
from nccl_tuner_service.core.live import ENTRY_SECONDS, Cache, DamagedError, Live, existing, load
from nccl_tuner_service.records import Event, Stamp, WorkloadRecord
from nccl_tuner_service.storage.store import Store

LONGEST_TAIL_SECONDS = 0.004  # Then a snapshot is taken. It costs a tenth of this, and keeps every load short.


class Session:
    """Only a commit puts workloads back, so a transaction that fails leaves nothing in memory that is not on disk."""

    def __init__(self, store: Store, cache: Cache, max_workloads: int) -> None:
        self.store, self._cache, self._max_workloads = store, cache, max_workloads
        self.events: list[Event] = []
        self.now: Stamp = time.time_ns() // 1000
        self.taken: dict[str, Live] = {}
        self._sought: set[str] = set()
        # What `flush` has to write.
        self._stamped: dict[str, Live] = {}
        self._created: set[str] = set()
        self._altered: set[str] = set()
        self._to_snapshot: dict[str, Live] = {}

    @cached_property
    def fleet(self) -> Controls:
        return self.store.fleet()

    @cached_property
    def _workloads(self) -> int:
        return self.store.count_workloads()

    def take(self, ids: Iterable[str]) -> None:
        """Bring into `taken` those of these workloads that have a row. Another process may have changed them."""
        wanted = set(ids) - self._sought
        self._sought |= wanted
        for id_, version in self.store.versions(wanted).items():
            cached = self._cache.take(id_)
            if cached and cached.record.version == version:
                self.taken[id_] = cached
            elif record := self.store.workload(id_):
                self.taken[id_] = load(self.store, record, cached)

    def find(self, workload_id: str) -> Live:
        self.take([workload_id])
        existing(self.store, workload_id)
        return self.taken[workload_id]

    def find_to_forget(self, workload_id: str) -> Live:
        """Also one whose policy is damaged."""
        try:
            return self.find(workload_id)
        except DamagedError:
            record = existing(self.store, workload_id)
            return self.taken.setdefault(workload_id, Live(record, policies.create(record.settings)))

    def open(self, workload: Workload) -> Live:
        """The workload, created if it is new or was deleted."""
        self.take([id_ := workload.id])
        if (live := self.taken.get(id_)) and not live.record.deleted:
            return live
        if self._workloads >= self._max_workloads:
            raise InvalidInputError(f"workload: the service is at its limit of {self._max_workloads} workloads")
        self._workloads += 1
        (self._altered if live else self._created).add(id_)
        record = live.record if live else WorkloadRecord(id_, workload)
        live = self.taken[id_] = Live(record, policies.create(record.settings))
        record.deleted, record.since = False, self.stamp(live)
        self._seed(live)
        self.snapshot(live)
        return live

    def stamp(self, live: Live, count: int = 1) -> Stamp:
        """Return the first of `count` new stamps, and see that the workload's version and counts are written."""
        record = live.record
        first = max(record.version + 1, self.now)
        record.version = first + count - 1
        live.tail_seconds += ENTRY_SECONDS * count
        self._stamped[record.id] = live
        return first

    def note(self, live: Live | None, what: str, **detail: object) -> None:
        """Record an event for the fleet, or for a workload, whose settings and controls are then written too."""
        stamp = self.stamp(live) if live else max(self.now, self.events[-1].stamp + 1 if self.events else 0)
        self.events.append(event := Event(live.record.id if live else "", stamp, what, detail))
        self.store.add_events([event])
        self._altered.add(event.workload_id)

    def snapshot(self, live: Live) -> None:
        self._to_snapshot[live.record.id] = live

    def flush(self) -> None:
        stamped = self._stamped.items()
        self.store.add_workloads(live.record for id_, live in stamped if id_ in self._created)
        self.store.rewrite_workloads(live.record for id_, live in stamped if id_ in self._altered)
        self.store.advance_workloads(live.record for id_, live in stamped if id_ not in self._created)
        due = self._to_snapshot | {id_: live for id_, live in stamped if live.tail_seconds > LONGEST_TAIL_SECONDS}
        self.store.save_snapshots([(id_, live.record.version, policies.dump(live.policy)) for id_, live in due.items()])
        for live in due.values():
            live.tail_seconds = 0
        self._stamped, self._created, self._altered, self._to_snapshot = {}, set(), set(), {}

    def _seed(self, live: Live) -> None:
        """The same workload without a fingerprint is weak evidence for one that has one."""
        if live.record.workload.fingerprint:
            self.take([bare := replace(live.record.workload, fingerprint={}).id])
            if source := self.taken.get(bare):
                live.policy.evidence = {c: series.as_hint() for c, series in source.policy.evidence.items()}

"""One write transaction: workloads are taken from the cache or the database, changed, and written back."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning import policies
from nccl_tuner.learning.evidence import summary
from nccl_tuner.workload import Workload
from nccl_tuner_service.controls import Controls
from nccl_tuner_service.core.cache import Cache
from nccl_tuner_service.core.loading import REPLAY_SECONDS_PER_ROW, LoadedWorkload, existing, load
from nccl_tuner_service.records import FLEET, Event, SavedSummary, Snapshot, Stamp, WorkloadRecord, now
from nccl_tuner_service.storage.store import Store

LONGEST_TAIL_SECONDS = 0.006  # Then a snapshot is taken. It costs a tenth of this, and keeps every load short.
TAIL_SECONDS_PER_SAVED_BYTE = 1e-7  # The same for a large workload, whose snapshot costs more.
SNAPSHOTS_BETWEEN_SUMMARIES = 5  # A rebuild replays the log since the last summary.


@dataclass
class _Unwritten:
    """What `flush` has to write, by workload id."""

    stamped: dict[str, LoadedWorkload] = field(default_factory=dict)
    """All that have changed, if only in their versions and counts."""
    created: set[str] = field(default_factory=set)
    altered: set[str] = field(default_factory=set)
    """Those whose whole row must be written again."""
    snapshots: dict[str, LoadedWorkload] = field(default_factory=dict)


class Transaction:
    """Only a commit puts workloads back, so a transaction that fails leaves nothing in memory that is not on disk."""

    def __init__(self, store: Store, cache: Cache, max_workloads: int) -> None:
        self.store = store
        self.now = now()
        self.events: list[Event] = []
        self.taken: dict[str, LoadedWorkload] = {}
        self._cache = cache
        self._max_workloads = max_workloads
        self._looked_up: set[str] = set()
        self._unwritten = _Unwritten()

    @cached_property
    def fleet(self) -> Controls:
        return self.store.fleet()

    @cached_property
    def _workload_count(self) -> int:
        return self.store.count_workloads()

    def take(self, ids: Iterable[str]) -> None:
        """Bring into `taken` those of these workloads that have a row. Another process may have changed them."""
        wanted = set(ids) - self._looked_up
        self._looked_up |= wanted
        for workload_id, version in self.store.lock_workloads(wanted).items():
            cached = self._cache.take(workload_id)
            if cached and cached.record.version == version:
                self.taken[workload_id] = cached
                continue
            record = self.store.workload(workload_id)
            if record:
                self.taken[workload_id] = load(self.store, record, cached)

    def active(self, workload_id: str) -> LoadedWorkload | None:
        """A workload that has been taken, unless it is marked as deleted."""
        loaded = self.taken.get(workload_id)
        if loaded is None or loaded.record.deleted:
            return None
        return loaded

    def find(self, workload_id: str) -> LoadedWorkload:
        """Take a workload that must exist."""
        self.take([workload_id])
        existing(self.store, workload_id)
        return self.taken[workload_id]

    def find_or_create(self, workload: Workload) -> LoadedWorkload:
        """Take a workload, creating it if it is new or was deleted."""
        self.take([workload.id])
        return self.active(workload.id) or self._create(workload)

    def stamp(self, loaded: LoadedWorkload, count: int = 1) -> Stamp:
        """Return the first of `count` new stamps, and see that the workload's version and counts are written."""
        record = loaded.record
        first = max(record.version + 1, self.now)
        record.version = first + count - 1
        loaded.tail_seconds += REPLAY_SECONDS_PER_ROW * count
        self._unwritten.stamped[record.id] = loaded
        return first

    def note(self, loaded: LoadedWorkload, what: str, **detail: object) -> None:
        """Record an event for a workload, whose settings and controls are then written too."""
        self._add_event(Event(loaded.record.id, self.stamp(loaded), what, detail))
        self._unwritten.altered.add(loaded.record.id)

    def note_for_fleet(self, what: str, **detail: object) -> None:
        previous = self.events[-1].stamp if self.events else 0
        self._add_event(Event(FLEET, max(previous + 1, self.now), what, detail))

    def save_fleet(self, controls: Controls) -> None:
        self.store.save_fleet(controls)
        self.fleet = controls

    def snapshot(self, loaded: LoadedWorkload) -> None:
        """Have the next `flush` save the workload's policy."""
        self._unwritten.snapshots[loaded.record.id] = loaded

    def summarise(self, loaded: LoadedWorkload) -> None:
        """And its summary too, as is needed when the log will no longer lead to its evidence."""
        loaded.snapshots_until_summary = 0
        self.snapshot(loaded)

    def flush(self) -> None:
        unwritten = self._unwritten
        records = [loaded.record for loaded in unwritten.stamped.values()]
        self.store.add_workloads(record for record in records if record.id in unwritten.created)
        self.store.rewrite_workloads(record for record in records if record.id in unwritten.altered)
        self.store.advance_workloads(record for record in records if record.id not in unwritten.created)

        for loaded in unwritten.stamped.values():
            if loaded.tail_seconds > max(LONGEST_TAIL_SECONDS, TAIL_SECONDS_PER_SAVED_BYTE * loaded.saved_bytes):
                self.snapshot(loaded)
        self._save(unwritten.snapshots.values())
        self._unwritten = _Unwritten()

    def _save(self, workloads: Iterable[LoadedWorkload]) -> None:
        snapshots = []
        summaries = []
        for loaded in workloads:
            record = loaded.record
            policy_version = policies.version(record.settings.name)
            state = policies.dump(loaded.policy)
            snapshots.append(Snapshot(record.id, record.version, policy_version, state))
            loaded.saved_bytes = len(state)
            loaded.tail_seconds = 0
            loaded.snapshots_until_summary -= 1
            if loaded.snapshots_until_summary < 0:
                summaries.append(SavedSummary(record.id, record.version, summary.dump(loaded.policy.evidence)))
                loaded.snapshots_until_summary = SNAPSHOTS_BETWEEN_SUMMARIES
        self.store.replace_snapshots(snapshots)
        self.store.replace_summaries(summaries)

    def _add_event(self, event: Event) -> None:
        self.events.append(event)
        self.store.add_event(event)

    def _create(self, workload: Workload) -> LoadedWorkload:
        if self._workload_count >= self._max_workloads:
            raise InvalidInputError(f"workload: the service is at its limit of {self._max_workloads} workloads")
        self._workload_count += 1

        deleted = self.taken.get(workload.id)
        if deleted:
            record = deleted.record
            record.deleted = False
            self._unwritten.altered.add(record.id)
        else:
            record = WorkloadRecord(workload.id, workload)
            self._unwritten.created.add(record.id)

        loaded = LoadedWorkload(record, policies.create(record.settings))
        self.taken[record.id] = loaded
        record.since = self.stamp(loaded)
        self._seed(loaded)
        self.snapshot(loaded)
        return loaded

    def _seed(self, loaded: LoadedWorkload) -> None:
        """The same workload without a fingerprint is weak evidence for one that has one."""
        workload = loaded.record.workload
        if not workload.fingerprint:
            return
        source_id = replace(workload, fingerprint={}).id
        self.take([source_id])
        source = self.taken.get(source_id)
        if source:
            evidence = source.policy.evidence
            loaded.policy.evidence = {collective: series.as_hint() for collective, series in evidence.items()}

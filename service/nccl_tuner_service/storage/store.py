"""Every query. Records go in and records come out; rows stay here."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from sqlalchemy import Connection, Table, bindparam, delete, exists, func, insert, or_, select, update

from nccl_tuner.context import Choice, Context
from nccl_tuner.learning.policies import SETTINGS
from nccl_tuner.vocabulary import ACTIONS, Action, Collective, Mask, Outcome
from nccl_tuner.workload import Workload
from nccl_tuner_service.controls import Controls
from nccl_tuner_service.records import (
    Answer,
    DecisionId,
    Event,
    Imported,
    LoggedDecision,
    Reward,
    Stamp,
    WorkloadRecord,
)
from nccl_tuner_service.storage.prepared import Prepared
from nccl_tuner_service.storage.schema import answers, decisions, events, fleet, imported, rewards, snapshots, workloads

_ENTRIES = (
    select(decisions, rewards.c.stamp, rewards.c.time_us, rewards.c.outcome)
    .outerjoin(rewards, (rewards.c.workload_id == decisions.c.workload_id) & (rewards.c.decision == decisions.c.stamp))
    .where(decisions.c.workload_id == bindparam("workload_id"))
)
_ENTRIES_AT = _ENTRIES.where(decisions.c.stamp.in_(bindparam("stamps")))
_TAILS = [_ENTRIES.where(table.c.stamp > bindparam("after")) for table in (decisions, rewards)]
_WORKLOAD = select(workloads).where(workloads.c.id == bindparam("workload_id"))
_SNAPSHOT = select(snapshots.c.version, snapshots.c.state).where(snapshots.c.workload_id == bindparam("workload_id"))
_TEXT = {name: name.value for name in (*Collective, *Action, *Outcome)}  # Drivers are slow to bind a subclass.
_MOST_VALUES = 900  # Older SQLite takes 999 parameters in a statement.

# Replicas lock rows in one order, so that they do not deadlock. SQLite's transaction has locked everything already.
_VERSIONS = Prepared(
    1,
    lambda rows: (
        select(workloads.c.id, workloads.c.version)
        .where(workloads.c.id.in_(chain(*rows)))
        .order_by(workloads.c.id)
        .with_for_update()
    ),
)
_ANSWERS = Prepared(
    2, lambda rows: select(answers).where(or_(*((answers.c.workload_id == w) & (answers.c.key == k) for w, k in rows)))
)
_ADVANCE = Prepared(
    4,
    lambda rows: (
        update(workloads)
        .values(dict(zip(("version", "decisions", "rewards"), rows[0], strict=False)))
        .where(workloads.c.id == rows[0][3])
    ),
)
_FLEET = Prepared(
    0, lambda _: select(fleet).where(fleet.c.number == select(func.max(fleet.c.number)).scalar_subquery())
)
_DROP_SNAPSHOTS = Prepared(1, lambda rows: delete(snapshots).where(snapshots.c.workload_id.in_(chain(*rows))))
_APPEND = {table: Prepared(len(table.c), insert(table).values) for table in (snapshots, decisions, rewards, answers)}


class Store:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def versions(self, ids: Iterable[str]) -> dict[str, Stamp]:
        """Also locks these workloads until the transaction ends."""
        return dict(_VERSIONS.run(self.connection, [(id_,) for id_ in sorted(ids)]))

    def fleet(self) -> Controls:
        self._fleet_number, saved = (_FLEET.run(self.connection, [()]) or [(0, {})])[0]
        # Only PostgreSQL's driver reads JSON by itself.
        return Controls.model_validate_json(saved) if isinstance(saved, str) else Controls.model_validate(saved)

    def save_fleet(self, controls: Controls) -> None:
        """Follows `fleet`. If another replica has saved since, the two clash on the key and this one starts again."""
        self.connection.execute(insert(fleet), {"number": self._fleet_number + 1, "controls": controls.model_dump()})

    def count_workloads(self) -> int:
        return self.connection.execute(select(func.count()).where(~workloads.c.deleted)).scalar_one()

    def recent(self, name: str | None, skip: int, limit: int) -> list[WorkloadRecord]:
        query = _listed(name).order_by(workloads.c.version.desc()).offset(skip).limit(limit)
        return [_record(row) for row in self.connection.execute(query)]

    def workload(self, id_: str) -> WorkloadRecord | None:
        row = self.connection.execute(_WORKLOAD, {"workload_id": id_}).first()
        return _record(row) if row else None

    def workloads(self, name: str | None, after: str, limit: int | None) -> list[WorkloadRecord]:
        query = _listed(name).where(workloads.c.id > after)
        return [_record(row) for row in self.connection.execute(query.order_by(workloads.c.id).limit(limit))]

    def add_workloads(self, records: Iterable[WorkloadRecord]) -> None:
        self._insert(workloads, [{"id": record.id, **vars(record.workload), **_changing(record)} for record in records])

    def rewrite_workloads(self, records: Iterable[WorkloadRecord]) -> None:
        for record in records:
            self.connection.execute(update(workloads).where(workloads.c.id == record.id), _changing(record))

    def advance_workloads(self, records: Iterable[WorkloadRecord]) -> None:
        """Write only what decisions and rewards change."""
        _ADVANCE.run_each(self.connection, [(r.version, r.decisions, r.rewards, r.id) for r in records])

    def snapshot(self, workload_id: str) -> tuple[Stamp, str]:
        version, state = self.connection.execute(_SNAPSHOT, {"workload_id": workload_id}).one()
        return version, state

    def save_snapshots(self, states: Sequence[tuple[str, Stamp, str]]) -> None:
        _DROP_SNAPSHOTS.run(self.connection, [state[:1] for state in states])
        _APPEND[snapshots].run(self.connection, states)

    def answers(self, keys: Iterable[tuple[str, str]]) -> list[Answer]:
        """Those of these (workload id, key) pairs that have been answered."""
        return [Answer(*row) for row in _ANSWERS.run(self.connection, list(keys))]

    def keys(self, workload_id: str, first: Stamp, last: Stamp) -> dict[Stamp, str]:
        """By the stamp of their first decision, which lies in this range."""
        within = answers.c.workload_id == workload_id, answers.c.first.between(first, last)
        return dict(self.connection.execute(select(answers.c.first, answers.c.key).where(*within)).all())

    def entries(self, workload_id: str, stamps: Sequence[Stamp]) -> Iterator[LoggedDecision]:
        for start in range(0, len(stamps), _MOST_VALUES):
            yield from self._entries(_ENTRIES_AT, workload_id, stamps=stamps[start : start + _MOST_VALUES])

    def entries_of(self, answer: Answer) -> list[LoggedDecision]:
        query = _ENTRIES.where(decisions.c.stamp.between(answer.first, answer.first + answer.size - 1))
        return self._entries(query.order_by(decisions.c.stamp), answer.workload_id)

    def last_deleted(self, workload_id: str) -> Stamp:
        deletions = events.c.workload_id == workload_id, events.c.what == "delete"
        return self.connection.scalar(select(func.max(events.c.stamp)).where(*deletions)) or 0

    def latest(self, workload_id: str, after: Stamp, limit: int) -> list[LoggedDecision]:
        query = _ENTRIES.where(decisions.c.stamp > after).order_by(decisions.c.stamp.desc())
        return self._entries(query.limit(limit), workload_id)

    def following(self, workload_id: str, after: Stamp, limit: int) -> list[LoggedDecision]:
        return self._entries(
            _ENTRIES.where(decisions.c.stamp > after).order_by(decisions.c.stamp).limit(limit), workload_id
        )

    def tail(self, workload_id: str, after: Stamp) -> tuple[list[LoggedDecision], list[LoggedDecision]]:
        """The entries that were decided after this stamp, and those that were rewarded after it."""
        decided, rewarded = (self._entries(query, workload_id, after=after) for query in _TAILS)
        return decided, rewarded

    def add_decisions(self, logged: Iterable[LoggedDecision]) -> None:
        rows = [
            (
                *d.id,
                d.position,
                _TEXT[d.choice.context.collective],
                d.choice.context.size_bytes,
                _bits(d.choice.context.mask),
                _TEXT[d.choice.action],
                d.choice.probability,
            )
            for d in logged
        ]
        _APPEND[decisions].run(self.connection, rows)

    def add_rewards(self, logged: Iterable[Reward]) -> None:
        rows = [
            (r.decision_id.workload_id, r.stamp, r.decision_id.stamp, r.time_us, r.outcome and _TEXT[r.outcome])
            for r in logged
        ]
        _APPEND[rewards].run(self.connection, rows)

    def add_answers(self, given: Iterable[Answer]) -> None:
        _APPEND[answers].run(self.connection, list(given))

    def imported(self, workload_id: str) -> Counter[Imported]:
        rows = self.connection.execute(select(imported).where(imported.c.workload_id == workload_id))
        return Counter({Imported(Collective(c), size, Action(a), time): n for _, c, size, a, time, n in rows})

    def replace_imported(self, workload_id: str, times: Counter[Imported]) -> None:
        self.connection.execute(delete(imported).where(imported.c.workload_id == workload_id))
        self._insert(imported, [{"workload_id": workload_id, **t._asdict(), "repeats": n} for t, n in times.items()])

    def add_events(self, happened: Iterable[Event]) -> None:
        self._insert(events, [event._asdict() for event in happened])

    def events(self, workload_id: str | None, limit: int) -> list[Event]:
        query = select(events) if workload_id is None else select(events).where(events.c.workload_id == workload_id)
        return [Event(*row) for row in self.connection.execute(query.order_by(events.c.stamp.desc()).limit(limit))]

    def with_decisions_before(self, before: Stamp) -> list[str]:
        old = select(decisions.c.stamp).where(decisions.c.workload_id == workloads.c.id, decisions.c.stamp < before)
        return list(self.connection.scalars(select(workloads.c.id).where(old.exists())))

    def needed_by_snapshot(self, workload_id: str, before: Stamp) -> bool:
        """Whether restoring the policy takes a decision from before this stamp, or a late reward for one."""
        version = self.snapshot(workload_id)[0]
        late = _ENTRIES.where(rewards.c.stamp > version, rewards.c.decision < before).limit(1)
        return bool(self._entries(late, workload_id)) or any(
            entry.id.stamp < before for entry in self.following(workload_id, version, 1)
        )

    def prune(self, workload_id: str, before: Stamp, most: int) -> int:
        """Remove the oldest decisions with their rewards and keys, and return how many."""
        own = select(decisions.c.stamp).where(decisions.c.workload_id == workload_id, decisions.c.stamp < before)
        stamps = list(self.connection.scalars(own.order_by(decisions.c.stamp).limit(most)))
        for column in (answers.c.first, rewards.c.decision, decisions.c.stamp) if stamps else ():
            table: Any = column.table
            self.connection.execute(delete(table).where(table.c.workload_id == workload_id, column <= stamps[-1]))
        self.connection.execute(
            delete(events).where(
                events.c.workload_id == workload_id, events.c.what == "change", events.c.stamp < before
            )
        )
        return len(stamps)

    def erase_log(self, workload_id: str) -> None:
        """Remove a workload's rewards, and every decision that no key needs."""
        call = answers.c.workload_id == workload_id, answers.c.first == decisions.c.stamp - decisions.c.position
        self.connection.execute(delete(decisions).where(decisions.c.workload_id == workload_id, ~exists().where(*call)))
        self.connection.execute(delete(rewards).where(rewards.c.workload_id == workload_id))

    def _insert(self, table: Table, rows: list[dict[str, Any]]) -> None:
        if rows:
            self.connection.execute(insert(table), rows)

    def _entries(self, query: Any, workload_id: str, **values: object) -> list[LoggedDecision]:
        return [_entry(row) for row in self.connection.execute(query, {"workload_id": workload_id, **values}).all()]


def _listed(name: str | None) -> Any:
    query = select(workloads).where(~workloads.c.deleted)
    return query if name is None else query.where(workloads.c.name == name)


def _changing(record: WorkloadRecord) -> dict[str, Any]:
    plain = ("version", "since", "decisions", "rewards", "deleted")
    return {"settings": record.settings.model_dump(), "controls": record.controls.model_dump(exclude_defaults=True)} | {
        name: getattr(record, name) for name in plain
    }


def _record(row: Any) -> WorkloadRecord:
    return WorkloadRecord(
        id=row.id,
        workload=Workload(row.name, row.nodes, row.ranks, row.fingerprint),
        settings=SETTINGS.validate_python(row.settings),
        controls=Controls.model_validate(row.controls),
        version=row.version,
        since=row.since,
        decisions=row.decisions,
        rewards=row.rewards,
        deleted=row.deleted,
    )


def _entry(row: Sequence[Any]) -> LoggedDecision:
    workload_id, stamp, position, collective, size_bytes, bits, action, probability, rewarded, time_us, outcome = row
    id_ = DecisionId(workload_id, stamp)
    choice = Choice(Context(Collective(collective), size_bytes, _mask(bits)), Action(action), probability)
    reward = None if rewarded is None else Reward(id_, time_us, outcome and Outcome(outcome), stamp=rewarded)
    return LoggedDecision(id_, position, choice, reward)


@lru_cache(maxsize=1024)
def _bits(mask: Mask) -> int:
    return sum(1 << action.number for action in mask)


@lru_cache(maxsize=1024)
def _mask(bits: int) -> Mask:
    return tuple(action for action in ACTIONS if bits >> action.number & 1)

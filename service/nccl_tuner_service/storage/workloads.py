"""Queries on workloads and the fleet's controls."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, bindparam, func, insert, select, update

from nccl_tuner.learning.policies import SETTINGS
from nccl_tuner.workload import Workload
from nccl_tuner_service.controls import Controls
from nccl_tuner_service.records import Stamp, WorkloadRecord
from nccl_tuner_service.storage.schema import fleet, workloads
from nccl_tuner_service.storage.statements import Queries, Values, chunks

_SELECT_WORKLOAD = select(workloads).where(workloads.c.id == bindparam("workload_id"))
_INSERT_WORKLOAD = insert(workloads)
_UPDATE_WORKLOAD = update(workloads).where(workloads.c.id == bindparam("workload_id"))
# Replicas lock rows in one order, so that they do not deadlock. SQLite's transaction has locked everything already.
_LOCK_WORKLOADS = (
    select(workloads.c.id, workloads.c.version)
    .where(workloads.c.id.in_(bindparam("ids")))
    .order_by(workloads.c.id)
    .with_for_update()
)

_SELECT_FLEET = select(fleet).order_by(fleet.c.number.desc()).limit(1)


class WorkloadQueries(Queries):
    _fleet_number = 0
    """That of the row which `fleet` read last."""

    def lock_workloads(self, ids: Iterable[str]) -> dict[str, Stamp]:
        """Lock those that exist until the transaction ends, and return their versions."""
        versions: dict[str, Stamp] = {}
        for chunk in chunks(sorted(ids)):
            rows = self.connection.execute(_LOCK_WORKLOADS, {"ids": chunk}).all()
            versions |= {row.id: row.version for row in rows}
        return versions

    def workload(self, workload_id: str) -> WorkloadRecord | None:
        """Also one that was deleted."""
        row = self.connection.execute(_SELECT_WORKLOAD, {"workload_id": workload_id}).first()
        return _record(row) if row else None

    def workloads(self, name: str | None, after: str, limit: int | None) -> list[WorkloadRecord]:
        """In the order of their ids."""
        query = select(workloads).where(_listed(name), workloads.c.id > after).order_by(workloads.c.id).limit(limit)
        return [_record(row) for row in self.connection.execute(query)]

    def recent(self, name: str | None, skip: int, limit: int) -> list[WorkloadRecord]:
        """The most recently active first."""
        query = select(workloads).where(_listed(name)).order_by(workloads.c.version.desc()).offset(skip).limit(limit)
        return [_record(row) for row in self.connection.execute(query)]

    def count_workloads(self) -> int:
        return self.connection.execute(select(func.count()).where(_listed(name=None))).scalar_one()

    def add_workloads(self, records: Iterable[WorkloadRecord]) -> None:
        rows = [{"id": record.id, **vars(record.workload), **_mutable_columns(record)} for record in records]
        self._execute_many(_INSERT_WORKLOAD, rows)

    def rewrite_workloads(self, records: Iterable[WorkloadRecord]) -> None:
        rows = [{"workload_id": record.id, **_mutable_columns(record)} for record in records]
        self._execute_many(_UPDATE_WORKLOAD, rows)

    def advance_workloads(self, records: Iterable[WorkloadRecord]) -> None:
        """Write only what decisions and rewards change."""
        rows = [{"workload_id": record.id, **_counter_columns(record)} for record in records]
        self._execute_many(_UPDATE_WORKLOAD, rows)

    def fleet(self) -> Controls:
        row = self.connection.execute(_SELECT_FLEET).first()
        if row is None:
            return Controls()
        self._fleet_number = row.number
        return Controls.model_validate(row.controls)

    def save_fleet(self, controls: Controls) -> None:
        """Follows `fleet`. If another replica has saved since, the two clash on the key and this one starts again."""
        self.connection.execute(insert(fleet), {"number": self._fleet_number + 1, "controls": controls.model_dump()})


def _listed(name: str | None) -> ColumnElement[bool]:
    """Not deleted, and of this name if one is given."""
    if name is None:
        return ~workloads.c.deleted
    return ~workloads.c.deleted & (workloads.c.name == name)


def _counter_columns(record: WorkloadRecord) -> Values:
    return {"version": record.version, "decisions": record.decisions, "rewards": record.rewards}


def _mutable_columns(record: WorkloadRecord) -> Values:
    return {
        "settings": record.settings.model_dump(),
        "controls": record.controls.model_dump(exclude_defaults=True),
        "since": record.since,
        "deleted": record.deleted,
        **_counter_columns(record),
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

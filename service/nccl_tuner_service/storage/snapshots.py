"""Queries on what stands in for the log: summaries, snapshots of policies, and the plans made since."""

from collections.abc import Iterable, Sequence

from pydantic import TypeAdapter
from sqlalchemy import Table, bindparam, delete, insert, select

from nccl_tuner.context import Context
from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner_service.records import PlanCall, SavedSummary, Snapshot, Stamp
from nccl_tuner_service.storage.schema import plans, snapshots, summaries
from nccl_tuner_service.storage.statements import Queries, chunks

_SELECT = {table: select(table).where(table.c.workload_id == bindparam("id")) for table in (snapshots, summaries)}
_DELETE = {
    table: delete(table).where(table.c.workload_id.in_(bindparam("ids"))) for table in (snapshots, summaries, plans)
}
_INSERT = {table: insert(table) for table in (snapshots, summaries, plans)}
_PLANS_AFTER = select(plans).where(plans.c.workload_id == bindparam("id"), plans.c.stamp > bindparam("after"))

# For each request: its collective, size, mask and calls, and the plan's `run`.
_REQUESTS = TypeAdapter(list[tuple[Collective, int, int, int, Action]])


class SnapshotQueries(Queries):
    def snapshot(self, workload_id: str) -> Snapshot | None:
        row = self.connection.execute(_SELECT[snapshots], {"id": workload_id}).first()
        return Snapshot(row.workload_id, row.version, row.policy_version, row.state) if row else None

    def replace_snapshots(self, latest: Sequence[Snapshot]) -> None:
        self._delete(snapshots, [snapshot.workload_id for snapshot in latest])
        self._execute_many(_INSERT[snapshots], [snapshot._asdict() for snapshot in latest])

    def summary(self, workload_id: str) -> SavedSummary | None:
        row = self.connection.execute(_SELECT[summaries], {"id": workload_id}).first()
        return SavedSummary(row.workload_id, row.version, row.content) if row else None

    def replace_summaries(self, latest: Sequence[SavedSummary]) -> None:
        """The plans that they have taken in are not needed any more."""
        ids = [summary.workload_id for summary in latest]
        self._delete(summaries, ids)
        self._delete(plans, ids)
        self._execute_many(_INSERT[summaries], [summary._asdict() for summary in latest])

    def add_plan_calls(self, calls: Iterable[PlanCall]) -> None:
        rows = []
        for call in calls:
            requests = [
                (context.collective, context.size_bytes, self.bits.pack_mask(context.mask), context.calls, run)
                for context, run in zip(call.contexts, call.runs, strict=True)
            ]
            content = _REQUESTS.dump_json(requests).decode()
            rows.append({"workload_id": call.workload_id, "stamp": call.stamp, "requests": content})
        self._execute_many(_INSERT[plans], rows)

    def plan_calls_after(self, workload_id: str, after: Stamp) -> list[PlanCall]:
        calls = []
        for row in self.connection.execute(_PLANS_AFTER, {"id": workload_id, "after": after}).all():
            contexts = []
            runs = []
            for collective, size_bytes, mask, count, run in _REQUESTS.validate_json(row.requests):
                contexts.append(Context(collective, size_bytes, self.bits.unpack_mask(mask), count))
                runs.append(run)
            calls.append(PlanCall(workload_id, row.stamp, contexts, runs))
        return calls

    def _delete(self, table: Table, workload_ids: Sequence[str]) -> None:
        for ids in chunks(workload_ids):
            self.connection.execute(_DELETE[table], {"ids": ids})

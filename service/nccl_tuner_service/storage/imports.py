"""Queries on the times that were measured elsewhere and imported."""

from collections import Counter

from sqlalchemy import delete, insert, select

from nccl_tuner.learning.observations import ImportedTime
from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner_service.storage.schema import imported
from nccl_tuner_service.storage.statements import Queries


class ImportQueries(Queries):
    def imported(self, workload_id: str) -> Counter[ImportedTime]:
        """Each time, with how often it was measured."""
        times: Counter[ImportedTime] = Counter()
        for row in self.connection.execute(select(imported).where(imported.c.workload_id == workload_id)):
            time = ImportedTime(
                Collective(row.collective), row.size_bytes, Action(row.action), row.time_us, row.default_us or None
            )
            times[time] = row.repeats
        return times

    def replace_imported(self, workload_id: str, times: Counter[ImportedTime]) -> None:
        self.connection.execute(delete(imported).where(imported.c.workload_id == workload_id))
        rows = [
            {"workload_id": workload_id, **time._asdict(), "default_us": time.default_us or 0.0, "repeats": repeats}
            for time, repeats in times.items()
        ]
        self._execute_many(insert(imported), rows)

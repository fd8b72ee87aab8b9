"""Queries on events: what operators did, which actions failed, and when timings changed."""

from sqlalchemy import delete, func, insert, select

from nccl_tuner_service.records import Event, Stamp
from nccl_tuner_service.storage.schema import events
from nccl_tuner_service.storage.statements import Queries


class EventQueries(Queries):
    def add_event(self, event: Event) -> None:
        self.connection.execute(insert(events), event._asdict())

    def events(self, workload_id: str | None, limit: int) -> list[Event]:
        """One workload's, or with None everyone's. Newest first."""
        query = select(events).order_by(events.c.stamp.desc()).limit(limit)
        if workload_id is not None:
            query = query.where(events.c.workload_id == workload_id)
        return [Event(*row) for row in self.connection.execute(query)]

    def last_deleted(self, workload_id: str) -> Stamp:
        """0 if the workload never was."""
        query = select(func.max(events.c.stamp)).where(events.c.workload_id == workload_id, events.c.what == "delete")
        return self.connection.scalar(query) or 0

    def prune_changes(self, workload_id: str, before: Stamp) -> None:
        """Remove old changes of timing. Other events are kept for good."""
        old = delete(events).where(
            events.c.workload_id == workload_id, events.c.what == "change", events.c.stamp < before
        )
        self.connection.execute(old)

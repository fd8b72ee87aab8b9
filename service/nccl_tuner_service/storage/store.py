"""Every query, on one transaction. Records go in and records come out; rows stay in this package."""

from nccl_tuner_service.storage.events import EventQueries
from nccl_tuner_service.storage.imports import ImportQueries
from nccl_tuner_service.storage.log import LogQueries
from nccl_tuner_service.storage.snapshots import SnapshotQueries
from nccl_tuner_service.storage.workloads import WorkloadQueries


class Store(WorkloadQueries, SnapshotQueries, LogQueries, ImportQueries, EventQueries):
    """`Database.read` and `Database.write` hand one out. Every method behaves alike on SQLite and PostgreSQL."""

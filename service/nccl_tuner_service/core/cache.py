"""Keeps the workloads that were used last in memory, within a budget of bytes."""

import sys
from collections import OrderedDict

from nccl_tuner_service.core.loading import LoadedWorkload

CACHE_BYTES = 600 * 10**6

# About what each part of a loaded workload takes.
_WORKLOAD_BYTES = 6000
_BYTES_PER_SAVED_BYTE = 3  # A policy, against its snapshot.
_DECISION_BYTES = 400
_RULE_BYTES = 500


class Cache:
    """A workload that is taken out is gone until it is put back."""

    def __init__(self) -> None:
        self._workloads: OrderedDict[str, LoadedWorkload] = OrderedDict()  # The least recently used comes first.
        self._bytes_of: dict[str, int] = {}
        self._total_bytes = 0

    def take(self, workload_id: str) -> LoadedWorkload | None:
        self._total_bytes -= self._bytes_of.pop(workload_id, 0)
        return self._workloads.pop(workload_id, None)

    def put(self, loaded: LoadedWorkload) -> None:
        size_bytes = _estimated_bytes(loaded)
        self._workloads[loaded.record.id] = loaded
        self._bytes_of[loaded.record.id] = size_bytes
        self._total_bytes += size_bytes
        while self._total_bytes > CACHE_BYTES:
            least_recent = next(iter(self._workloads))
            self.take(least_recent)

    def unsaved(self) -> list[str]:
        """The ids of those with a log to replay since their snapshot, the latest first."""
        return [loaded.record.id for loaded in reversed(self._workloads.values()) if loaded.tail_seconds]


def _estimated_bytes(loaded: LoadedWorkload) -> int:
    controls = loaded.record.controls
    fingerprint = loaded.record.workload.fingerprint
    rules = len(controls.pins) + len(controls.bans) + len(controls.frozen or ())
    return (
        _WORKLOAD_BYTES
        + _BYTES_PER_SAVED_BYTE * loaded.saved_bytes
        + _DECISION_BYTES * len(loaded.awaiting_reward)
        + _RULE_BYTES * rules
        + sum(map(sys.getsizeof, [*fingerprint.keys(), *fingerprint.values()]))
    )

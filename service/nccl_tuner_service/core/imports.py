"""Teaching workloads from measurements that were made elsewhere."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner.workload import Workload
from nccl_tuner_service.core.transaction import Transaction
from nccl_tuner_service.records import ImportedTime, WorkloadRecord


class Import(NamedTuple):
    workload: Workload
    times: Counter[ImportedTime]


def teach(transaction: Transaction, imports: Sequence[Import]) -> list[tuple[WorkloadRecord, int]]:
    """Returns how many times were new. One that equals an earlier import's in every digit is the same measurement."""
    results = []
    for workload, times in imports:
        loaded = transaction.find_or_create(workload)
        known = transaction.store.imported(loaded.record.id)
        if new := times - known:
            known += new
            transaction.store.replace_imported(loaded.record.id, known)
            sweeps: dict[Collective, dict[tuple[int, Action], list[float]]] = defaultdict(lambda: defaultdict(list))
            for collective, size_bytes, action, time_us in known.elements():
                sweeps[collective][size_bytes, action].append(time_us)
            for collective in {time.collective for time in new}:
                loaded.policy.take_in(collective, sweeps[collective])
            transaction.note(loaded, "import", times=new.total())
            transaction.snapshot(loaded)
        results.append((loaded.record, new.total()))
    return results

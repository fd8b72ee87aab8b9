"""Teaching workloads from measurements that were made elsewhere."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nccl_tuner.learning.observations import ImportedTime
from nccl_tuner.workload import Workload
from nccl_tuner_service.core.transaction import Transaction
from nccl_tuner_service.records import WorkloadRecord

Times = Counter[ImportedTime]


class Import(NamedTuple):
    workload: Workload
    times: Times


class Taught(NamedTuple):
    record: WorkloadRecord
    new: int
    repeated: int


def teach(transaction: Transaction, imports: Sequence[Import]) -> list[Taught]:
    """A time that equals an earlier import's in every digit is the same measurement."""
    results = []
    for offer in imports:
        loaded = transaction.find_or_create(offer.workload)
        known = transaction.store.imported(loaded.record.id)
        merged = _merged(known, offer.times)
        new = merged.total() - known.total()
        if merged != known:
            transaction.store.replace_imported(loaded.record.id, merged)
            loaded.policy.take_in(list(merged.elements()), list((merged - known).elements()))
            transaction.note(loaded, "import", times=new)
            transaction.summarise(loaded)
        results.append(Taught(loaded.record, new, offer.times.total() - new))
    return results


def _merged(known: Times, offered: Times) -> Times:
    """Each time counts once. One that was known alone may now join a comparison, but none joins two."""
    alone = _without_pairing(known) | _without_pairing(offered)
    merged: Times = Counter()
    for time, repeats in (known | offered).items():
        if time.default_us is not None:
            bare = time._replace(default_us=None)
            merged[time] = min(repeats, alone[bare])
            alone[bare] -= merged[time]
    return merged + alone


def _without_pairing(times: Times) -> Times:
    bare: Times = Counter()
    for time, repeats in times.items():
        bare[time._replace(default_us=None)] += repeats
    return bare

"""Teaching workloads from measurements that were made elsewhere."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner.workload import Workload
from nccl_tuner_service.core.session import Session
from nccl_tuner_service.records import Imported, WorkloadRecord


class Lesson(NamedTuple):
    workload: Workload
    times: Counter[Imported]


def teach(session: Session, lessons: Sequence[Lesson]) -> list[tuple[WorkloadRecord, int]]:
    """Returns how many times were new. One that equals an earlier import's in every digit is the same measurement."""
    results = []
    for workload, times in lessons:
        live = session.open(workload)
        known = session.store.imported(live.record.id)
        if new := times - known:
            known += new
            session.store.replace_imported(live.record.id, known)
            sweeps: dict[Collective, dict[tuple[int, Action], list[float]]] = defaultdict(lambda: defaultdict(list))
            for collective, size_bytes, action, time_us in known.elements():
                sweeps[collective][size_bytes, action].append(time_us)
            for collective in {time.collective for time in new}:
                live.policy.take_in(collective, sweeps[collective])
            session.note(live, "import", times=new.total())
            session.snapshot(live)
        results.append((live.record, new.total()))
    return results

from contextlib import closing

import pytest

from nccl_tuner import Workload
from nccl_tuner_service.records import AnsweredKey, Snapshot, WorkloadRecord
from nccl_tuner_service.storage.database import Database
from nccl_tuner_service.storage.statements import MAX_BOUND_VALUES


@pytest.fixture
def store(new_db):
    with closing(Database(new_db())) as database, database.write() as store:
        yield store


def test_a_key_is_found_only_with_its_own_workload(store):
    answered = {
        (workload_id, str(key)): AnsweredKey(workload_id, str(key), b"digest", first=key, size=1)
        for workload_id in "ab"
        for key in range(100)
    }
    store.add_answered_keys(answered.values())
    for wanted in ({("a", "1"), ("b", "2")}, {("ab"[key % 2], str(key)) for key in range(100)}):
        assert store.answered_keys(wanted | {("c", "1")}) == {pair: answered[pair] for pair in wanted}


def test_more_workloads_than_one_statement_can_bind(store):
    workloads = [Workload(f"job-{number}", 1, 8) for number in range(2 * MAX_BOUND_VALUES + 1)]
    versions = {workload.id: number for number, workload in enumerate(workloads)}
    store.add_workloads(WorkloadRecord(workload.id, workload, version=versions[workload.id]) for workload in workloads)
    assert store.lock_workloads(versions) == versions

    for state in ("first", "second"):
        store.replace_snapshots(
            [Snapshot(workload_id, version, "", state) for workload_id, version in versions.items()]
        )
    assert store.snapshot(workloads[-1].id).state == "second"

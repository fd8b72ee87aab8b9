import itertools
import random
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from nccl_tuner import Client, Request, Reward, UnavailableError, Workload
from nccl_tuner.learning import policies
from nccl_tuner_service.core import loading
from nccl_tuner_service.server import Server
from nccl_tuner_service.storage.database import Database
from tests.support import MIB, serving

REQUESTS = [Request("allreduce", 2**power) for power in range(14, 26)]


def rewards_for(decisions):
    return [Reward(d.id, time_us=random.uniform(95, 105) * (1 if d.action == "tree/ll" else 2)) for d in decisions]


def load_until_killed(url, workload, prefix, decided, rewarded, progress):
    with Client(url, timeout=60, retries=0) as client, suppress(UnavailableError):
        for epoch in itertools.count():
            key = f"{prefix}/{epoch}"
            decisions = decided[workload, key] = client.decide_batch(workload, REQUESTS, key=key)
            rewards = rewards_for(decisions)
            assert set(client.reward_batch(rewards)) == {"applied"}
            rewarded.append(rewards)
            progress.release()


def test_twenty_kills_under_load_lose_nothing_that_was_acknowledged(tmp_path):
    db = tmp_path / "tuner.db"
    rng = random.Random(0)
    workloads = [Workload(f"w{i}", 1, 8) for i in range(3)]
    decided = {}
    rewarded = []
    for life in range(20):
        progress = threading.Semaphore(0)
        with ThreadPoolExecutor(6) as pool, serving(db) as (_, url):
            jobs = [
                pool.submit(load_until_killed, url, workloads[i % 3], f"{life}/{i}", decided, rewarded, progress)
                for i in range(6)
            ]
            assert all(progress.acquire(timeout=60) for _ in range(rng.randint(20, 60)))
        for job in jobs:
            job.result()

    with serving(db) as (_, url), Client(url, timeout=60) as client:
        for (workload, key), decisions in decided.items():
            assert client.decide_batch(workload, REQUESTS, key=key) == decisions
        for rewards in rewarded:
            assert set(client.reward_batch(rewards)) == {"duplicate"}
        assert {size["leader"] for workload in workloads for size in client.inspect(workload)["sizes"]} == {"tree/ll"}
    ids = [decision.id for decisions in decided.values() for decision in decisions]
    assert len(set(ids)) == len(ids)

    # The state that came through every crash is that of a policy which saw the whole log and never stopped.
    with closing(Database(str(db))) as database, database.read() as store:
        for workload in workloads:
            record = store.workload(workload.id)
            assert store.snapshot(workload.id).version > record.since
            unbroken = loading.LoadedWorkload(record, policies.create(record.settings))
            loading.caught_up(store, unbroken, seen=0)
            assert policies.dump(loading.load(store, record).policy) == policies.dump(unbroken.policy)


def test_sigterm_leaves_one_whole_file_with_no_log_to_replay(tmp_path, workload):
    with serving(tmp_path / "tuner.db") as (process, url), Client(url) as client:
        client.reward(client.decide(workload, "allreduce", MIB).id, time_us=5)
        learned = client.inspect(workload)
        process.send_signal(signal.SIGTERM)
        process.wait(timeout=60)
    assert [path.name for path in tmp_path.iterdir()] == ["tuner.db"]
    with closing(sqlite3.connect(tmp_path / "tuner.db", isolation_level=None)) as connection:
        connection.execute("DELETE FROM rewards")
    with Server(str(tmp_path / "tuner.db")).in_background() as url, Client(url) as client:
        assert client.inspect(workload) == learned


def test_a_failed_commit_is_a_503_and_leaves_no_trace_in_memory(db, client, workload):
    client.set_policy(workload, "sweep")
    first = client.decide(workload, "allreduce", MIB)
    with closing(sqlite3.connect(db, isolation_level=None)) as connection:
        connection.execute("CREATE TRIGGER full BEFORE UPDATE ON workloads BEGIN SELECT RAISE(ABORT, 'disk full'); END")
        try:
            with Client(client.url, retries=0) as impatient:
                with pytest.raises(UnavailableError, match="disk full"):
                    impatient.decide(workload, "allreduce", MIB)
                with pytest.raises(UnavailableError, match="disk full"):
                    impatient.reward(first.id, time_us=5)
        finally:
            connection.execute("DROP TRIGGER full")
    assert client.reward(first.id, time_us=5) == "applied"
    assert client.decide(workload, "allreduce", MIB).action == "ring/ll"
    assert client.inspect(workload)["decisions"] == 2


def test_one_broken_workload_does_not_fail_the_calls_beside_it(tmp_path, workload):
    db = tmp_path / "tuner.db"
    broken = replace(workload, ranks=99)
    with Server(str(db)).in_background() as url, Client(url) as client:
        client.decide(broken, "allreduce", MIB)
    with closing(sqlite3.connect(db, isolation_level=None)) as connection:
        connection.execute("UPDATE workloads SET controls = '\"damaged\"'")

    def succeeds(which):
        with suppress(UnavailableError), Client(url, retries=0) as caller:
            return bool(caller.decide(which, "allreduce", MIB))
        return False

    with Server(str(db)).in_background() as url, Client(url) as client, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(succeeds, [workload, broken] * 20)) == [True, False] * 20
        assert client.inspect(workload)["decisions"] == 20

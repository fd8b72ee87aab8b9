import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from nccl_tuner import Client, Request, Reward, UnavailableError, Workload
from nccl_tuner.learning import policies
from nccl_tuner_service.core import cache, loading
from nccl_tuner_service.server import Server
from nccl_tuner_service.storage.database import Database
from tests.postgres import running
from tests.support import MIB, free_port, serving

REQUESTS = [Request("allreduce", 2**power) for power in range(16, 22)]


@pytest.mark.parametrize("cached", [0, 10**6])
def test_two_replicas_act_as_one(postgres, workload, monkeypatch, cached):
    monkeypatch.setattr(cache, "CACHE_BYTES", cached)
    db = postgres.new_database()
    with Server(db).in_background() as a, Server(db).in_background() as b, Client(a) as one, Client(b) as two:
        one.set_policy(workload, "sweep")
        decisions = [c.decide(workload, "allreduce", MIB, key=str(i)) for i, c in enumerate([one, two, one, two, one])]
        assert len({decision.action for decision in decisions}) == 5
        assert two.decide(workload, "allreduce", MIB, key="4") == decisions[4]
        assert [c.reward(decisions[0].id, time_us=5) for c in (two, one)] == ["applied", "duplicate"]
        two.reset(workload)
        assert one.decide(workload, "allreduce", MIB).action == "default"
        two.control("off", None)
        assert one.decide(workload, "allreduce", MIB).action == "default"


def test_replicas_and_the_database_crash_under_load_and_lose_nothing():
    ports = [free_port(), free_port()]
    workloads = [Workload(f"w{i}", 1, 8) for i in range(3)]
    answers = {}
    statuses = []
    progress = threading.Semaphore(0)
    stop = threading.Event()

    def insist(call, rng):
        while True:
            with (
                suppress(UnavailableError),
                Client(f"http://127.0.0.1:{rng.choice(ports)}", retries=0, timeout=60) as client,
            ):
                return call(client)
            stop.wait(0.05)

    def rank(number):
        """Two ranks ask with each key, and both send its rewards."""
        rng = random.Random(number)
        workload = workloads[number // 2]
        for epoch in itertools.takewhile(lambda _: not stop.is_set(), map(str, itertools.count())):
            decisions = insist(lambda c, key=epoch: c.decide_batch(workload, REQUESTS, key=key), rng)
            assert answers.setdefault((workload, epoch), decisions) == decisions
            rewards = [
                Reward(d.id, time_us=rng.uniform(95, 105) * (1 if d.action == "tree/ll" else 2)) for d in decisions
            ]
            statuses.extend(zip(decisions, insist(lambda c, sent=rewards: c.reward_batch(sent), rng), strict=True))
            progress.release()

    with running() as postgres, ExitStack() as stack:
        db = postgres.new_database()
        with ThreadPoolExecutor(6) as pool:
            replicas = list(pool.map(lambda port: stack.enter_context(serving(db, port))[0], ports))
            ranks = [pool.submit(rank, number) for number in range(6)]
            try:
                for victim in (0, "database", 1, 0, "database", None):
                    assert all(progress.acquire(timeout=60) for _ in range(60))
                    if victim == "database":
                        postgres.crash()
                        postgres.start()
                    elif victim is not None:
                        replicas[victim].kill()
                        replicas[victim].wait()
                        replicas[victim] = stack.enter_context(serving(db, ports[victim]))[0]
                    while progress.acquire(blocking=False):
                        pass
            finally:
                stop.set()
        for job in ranks:
            job.result()

        applied = [decision.id for decision, status in statuses if status == "applied"]
        assert len(applied) == len(set(applied))
        assert {status for _, status in statuses} == {"applied", "duplicate"}
        with (
            closing(Database(db)) as database,
            database.read() as store,
            Client(f"http://127.0.0.1:{ports[0]}") as client,
        ):
            for workload in workloads:
                given = {d.id for (owner, _), decisions in answers.items() if owner is workload for d in decisions}
                assert {entry["id"] for entry in client.history(workload) if entry["time_us"]} == given
                detail = client.inspect(workload)
                assert (
                    sum(a["rewards"] for size in detail["sizes"] for a in size["actions"])
                    == len(given)
                    == detail["decisions"]
                )
                unbroken = loading.LoadedWorkload(
                    store.workload(workload.id), policies.create(policies.DefaultSettings())
                )
                loading.caught_up(store, unbroken, seen=0)
                assert policies.dump(loading.load(store, unbroken.record).policy) == policies.dump(unbroken.policy)

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import pytest

from nccl_tuner import Client, KeyConflictError, Request, Reward
from nccl_tuner.vocabulary import ACTIONS
from tests.support import MIB, http


def at_once(url, copies, call):
    barrier = Barrier(copies)

    def one(_):
        with Client(url, timeout=60, retries=0) as client:
            barrier.wait()
            return call(client)

    with ThreadPoolExecutor(copies) as pool:
        return list(pool.map(one, range(copies)))


def test_the_wire_format(url, workload):
    request = {"collective": "allreduce", "size_bytes": 25 * MIB, "allowed": ["ring/simple", "tree/ll128"]}
    body = {"workload": {"name": workload.name, "nodes": 2, "ranks": 16}, "requests": [request]}
    (decision,) = http("POST", f"{url}/v1/decisions", body).json()["decisions"]
    assert decision == {"id": decision["id"], "action": "default", "probability": pytest.approx(1)}
    reply = http("POST", f"{url}/v1/rewards", {"rewards": [{"id": decision["id"], "busbw": 182.4}]})
    assert reply.json() == {"results": [{"id": decision["id"], "status": "applied"}]}


def test_64_concurrent_callers_with_one_key_get_one_answer(url, client, workload):
    client.set_policy(workload, "textbook")
    requests = [Request("allreduce", 2**power) for power in range(10, 30)]
    answers = at_once(url, 64, lambda caller: tuple(caller.decide_batch(workload, requests, key="epoch-1")))
    assert len(set(answers)) == 1
    assert client.inspect(workload)["decisions"] == 20


def test_concurrent_first_requests_make_one_workload_and_distinct_ids(url, client, workload):
    assert len(set(at_once(url, 16, lambda caller: caller.decide(workload, "allreduce", MIB).id))) == 16
    assert [summary["decisions"] for summary in client.workloads(workload.name)] == [16]


def test_eight_concurrent_copies_of_a_reward_count_once(url, client, workload):
    decision = client.decide(workload, "allreduce", MIB)
    assert sorted(at_once(url, 8, lambda caller: caller.reward(decision.id, busbw=9))) == ["applied"] + 7 * [
        "duplicate"
    ]
    assert sum(action["rewards"] for action in client.inspect(workload)["sizes"][0]["actions"]) == 1


def test_each_reward_in_a_batch_has_its_own_status(client, workload):
    known = client.decide(workload, "allreduce", MIB).id
    ids = [known, "nonsense", known, known[:-14] + "f" * 14, "", known.upper()]
    statuses = client.reward_batch([Reward(id_, time_us=5) for id_ in ids])
    assert statuses == ["applied", "unknown", "duplicate", "unknown", "unknown", "unknown"]


def test_a_key_compares_requests_after_normalising(client, workload):
    first = client.decide(workload, "allgather", MIB, key="k")
    assert client.decide(workload, "All_Gather", MIB, allowed=["Ring/Simple", "RING/LL", "ring/ll"], key="k") == first
    for other in (Request("allgather", MIB + 1), Request("reduce", MIB), Request("allgather", MIB, [])):
        with pytest.raises(KeyConflictError):
            client.decide_batch(workload, [other], key="k")
    assert client.decide(replace(workload, ranks=32), "allgather", MIB, key="k").id != first.id


def test_a_full_batch_is_answered_in_order_and_within_each_mask(client, workload):
    client.set_policy(workload, "textbook")
    requests = [Request("allreduce", 1 + i * 2**30, [ACTIONS[i % 22]]) for i in range(1024)]
    decisions = client.decide_batch(workload, requests, key="full")
    assert all(d.action in ("default", *r.allowed) for d, r in zip(decisions, requests, strict=True))
    assert {d.probability for d in decisions} == {1, 0.5}
    assert client.decide_batch(workload, requests, key="full") == decisions
    assert set(client.reward_batch([Reward(d.id, algbw=3) for d in decisions])) == {"applied"}


def test_the_three_units_mean_the_same(client, workload):
    a, b, c = client.decide_batch(workload, [Request("allreduce", 10**6)] * 3, key="k")
    client.reward_batch([Reward(a.id, time_us=100), Reward(b.id, algbw=10), Reward(c.id, busbw=18.75)])
    assert [logged["time_us"] for logged in client.lookup(workload, "k")] == pytest.approx([100] * 3)


def test_not_applied_teaches_nothing(client, workload):
    assert client.reward(client.decide(workload, "allreduce", MIB).id, outcome="not_applied") == "applied"
    assert {action["busbw"] for action in client.inspect(workload)["sizes"][0]["actions"]} == {None}


@pytest.mark.parametrize("already_rewarded", [False, True])
def test_a_failed_action_is_withheld_from_its_collective_until_cleared(client, workload, already_rewarded):
    def drawn(collective, size=MIB):
        return {d.action: d.id for d in client.decide_batch(workload, [Request(collective, size, ["ring/ll"])] * 64)}

    client.set_policy(workload, "textbook")
    ids = drawn("allreduce").values()
    if already_rewarded:
        client.reward_batch([Reward(id_, time_us=9) for id_ in ids])
    client.reward_batch([Reward(id_, outcome="failed") for id_ in ids])
    client.reset(workload)
    assert client.inspect(workload)["controls"]["failed"] == [
        {"action": "ring/ll", "collective": "allreduce", "size_bytes": None}
    ]
    assert drawn("allreduce", 8).keys() == {"default"}
    assert drawn("allgather").keys() == {"default", "ring/ll"}
    client.control("clear", workload)
    assert drawn("allreduce").keys() == {"default", "ring/ll"}


def test_a_reward_counts_for_14_days(client, workload, monkeypatch):
    first, second = client.decide_batch(workload, [Request("allreduce", MIB)] * 2)
    now = time.time_ns()
    for decision, days, status in ((first, 13.9, "applied"), (second, 14.1, "expired")):
        monkeypatch.setattr(time, "time_ns", lambda days=days: now + int(days * 86_400e9))
        assert client.reward(decision.id, time_us=5) == status


def test_ids_are_not_reused_when_the_clock_steps_back(client, workload, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 1_700_000_000 * 10**9)
    before = client.decide(workload, "allreduce", MIB)
    client.delete(workload)
    monkeypatch.setattr(time, "time_ns", lambda: 1_600_000_000 * 10**9)
    assert client.decide(workload, "allreduce", MIB).id > before.id


def test_health_metrics_and_docs(url, client, workload):
    def applied():
        lines = http("GET", f"{url}/metrics").data.decode().splitlines()
        return next(float(line.split()[1]) for line in lines if 'rewards_total{status="applied"}' in line)

    before = applied()
    client.reward(client.decide(workload, "allreduce", MIB).id, time_us=5)
    assert applied() == before + 1
    assert http("GET", f"{url}/healthz").status == http("GET", f"{url}/docs").status == 200
    paths = http("GET", f"{url}/openapi.json").json()["paths"]
    assert all(operation["description"] for path in paths.values() for operation in path.values())

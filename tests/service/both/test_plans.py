from concurrent.futures import ThreadPoolExecutor

import pytest

from nccl_tuner import Client, InvalidInputError, KeyConflictError, Request, Reward, Time
from nccl_tuner.learning import policies
from nccl_tuner_service.core import transaction
from nccl_tuner_service.records import DAY, now
from nccl_tuner_service.server import Server
from tests.service.both.test_upkeep import counts
from tests.support import MIB, http, serving

REQUESTS = [Request("allreduce", MIB, calls=5000), Request("allreduce", 64 * MIB, calls=500)]
RATIOS = {"default": 1.0, "ring/ll": 1.8, "ring/simple": 1.0, "tree/ll": 1.5, "tree/simple": 0.7}


def epoch(client, workload, key=None):
    plans = client.plan_batch(workload, REQUESTS, key=key)
    for request, plan in zip(REQUESTS, plans, strict=True):
        default_us = request.size_bytes / 1e4
        rewards = [Reward(p.id, time_us=RATIOS[p.action] * default_us, default_us=default_us) for p in plan.probes]
        assert set(client.reward_batch(rewards)) <= {"applied"}
    return plans


def runs(plans):
    return [plan.run for plan in plans]


def test_the_wire_format_is_the_contracts(url, client, workload):
    request = {"collective": "allreduce", "size_bytes": 25 * MIB, "allowed": ["tree/ll128"], "calls": 4650}
    (plan,) = http("POST", f"{url}/v1/plans", {"workload": vars(workload), "requests": [request]}).json()["plans"]
    probe = plan["probes"][0]
    assert (plan["run"], list(plan), list(probe), probe["action"]) == (
        "default",
        ["run", "probes"],
        ["id", "action"],
        "tree/ll128",
    )

    rewards = {"rewards": [{"id": probe["id"], "time_us": 310.0, "default_us": 402.0}] * 2}
    results = http("POST", f"{url}/v1/rewards", rewards).json()["results"]
    assert [result["status"] for result in results] == ["applied", "duplicate"]
    logged = next(client.history(workload))
    assert (logged.id, logged.probe, logged.calls, logged.time_us, logged.default_us) == (
        probe["id"],
        True,
        4650,
        310,
        402,
    )
    assert client.plan(workload, **request).run == "tree/ll128"


def test_a_job_finds_proves_and_exports_its_winner(client, workload):
    assert runs(epoch(client, workload)) == ["default", "default"]
    for _ in range(40):
        plans = epoch(client, workload)
    assert runs(plans) == [row.action for row in client.export(workload.name).rows] == ["tree/simple"] * 2
    detail = client.inspect(workload)
    assert 0.3 < detail.gain.low < 1 / 0.7 - 1 < detail.gain.high
    assert 0.35 < detail.net_gain < 1 / 0.7 - 1
    assert [(size.calls, size.settled) for size in detail.sizes] == [(41 * 5000, True), (41 * 500, True)]


def test_evidence_from_imports_and_decisions_serves_plans(client, workload):
    client.teach({workload: [Time("allreduce", MIB, action, 100 * ratio) for action, ratio in RATIOS.items()]})
    assert client.plan(workload, "allreduce", MIB).run == "tree/simple"
    for _ in range(30):
        decision = client.decide(workload, "allgather", MIB)
        client.reward(decision.id, time_us=60 if decision.action == "ring/simple" else 100)
    assert client.plan(workload, "allgather", MIB).run == "ring/simple"


def test_a_key_gets_one_answer_at_once_later_and_after_a_reset_or_a_deletion(client, workload):
    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(lambda _: client.plan_batch(workload, REQUESTS, key="first"), range(8))
    assert others == [first] * 7
    assert [logged.id for logged in client.lookup(workload, "first")] == [p.id for plan in first for p in plan.probes]
    later = [epoch(client, workload, key=str(number)) for number in range(20)]
    for forget in (client.reset, client.delete):
        forget(workload)
        assert client.plan_batch(workload, REQUESTS, key="first") == first
        assert [client.plan_batch(workload, REQUESTS, key=str(number)) for number in range(20)] == later
    assert runs(later[-1]) == ["tree/simple"] * 2


def test_a_key_is_refused_for_other_calls_or_the_other_route(client, workload):
    client.plan(workload, "allreduce", MIB, key="key")
    with pytest.raises(KeyConflictError):
        client.plan(workload, "allreduce", MIB, key="key", calls=2)
    with pytest.raises(KeyConflictError):
        client.decide(workload, "allreduce", MIB, key="key")


def test_controls_govern_both_the_run_and_the_probes(client, workload):
    (failing, *_) = client.plan_batch(workload, REQUESTS)[0].probes
    client.reward(failing.id, outcome="failed")
    client.control("ban", workload, action="ring/ll")
    for _ in range(15):
        plans = epoch(client, workload)
        used = {*runs(plans), *(probe.action for plan in plans for probe in plan.probes)}
        assert not used & {failing.action, "ring/ll"}
    client.control("clear", workload)
    for control, action, expected in (("pin", "tree/ll", "tree/ll"), ("off", None, "default")):
        client.control(control, workload, action=action)
        assert [(plan.run, plan.probes) for plan in epoch(client, workload)] == [(expected, [])] * 2


@pytest.mark.parametrize("name", sorted(policies.POLICIES))
def test_every_policy_answers(client, workload, name):
    client.set_policy(workload, name)
    played = [epoch(client, workload) for _ in range(12)]
    assert runs(played[0]) == ["default"] * 2
    assert {run for plans in played for run in runs(plans)} <= {"default", "tree/simple"}
    assert (client.inspect(workload).rewards == 0) == (name == "always_default")


@pytest.mark.parametrize("calls", [0, -1, 1.5, "3", True, 10**13])
def test_calls_must_be_a_count(client, workload, calls):
    with pytest.raises(InvalidInputError, match=r"requests\[0\].calls"):
        client.plan(workload, "allreduce", MIB, calls=calls)


def test_default_us_needs_a_measurement_beside_it(client):
    for fields in ({}, {"outcome": "failed"}):
        with pytest.raises(InvalidInputError, match=r"rewards\[0\]"):
            client.reward("any", default_us=5, **fields)


def test_plans_survive_a_kill(new_db, workload):
    db = new_db()
    with serving(db) as (_, url), Client(url, timeout=60) as client:
        played = [epoch(client, workload, key=str(number)) for number in range(25)]
        before = client.inspect(workload)
    with Server(db).in_background() as url, Client(url, timeout=60) as client:
        assert client.inspect(workload) == before
        assert [client.plan_batch(workload, REQUESTS, key=str(number)) for number in range(25)] == played


def test_keys_with_no_probes_are_pruned_and_their_calls_still_count(new_db, workload, monkeypatch):
    db = new_db()
    with monkeypatch.context() as patch, Server(db).in_background() as url, Client(url) as client:
        patch.setattr(transaction, "now", lambda: now() - 40 * DAY)
        for _ in range(3):
            assert client.plan(workload, "allreduce", MIB, allowed=[], calls=7).probes == []
    assert counts(db)["answers"] == 3
    with Server(db).in_background() as url, Client(url) as client:
        while counts(db)["answers"]:
            client.fleet()
        assert client.inspect(workload).sizes[0].calls == 21

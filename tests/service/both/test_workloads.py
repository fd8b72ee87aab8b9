from dataclasses import replace

import pytest

from nccl_tuner import InvalidInputError, NotFoundError, Request, Reward
from tests.support import MIB, http


def teach(client, workload, rounds=40, fast="tree/simple"):
    """Returns the actions that were drawn. `fast` takes half the time of the others."""
    actions = []
    for _ in range(rounds):
        decision = client.decide(workload, "allreduce", 16 * MIB)
        client.reward(decision.id, time_us=500 if decision.action == fast else 1000)
        actions.append(decision.action)
    return actions


def test_inspection_shows_what_was_measured_and_learned(client, workload):
    drawn = teach(client, workload, rounds=150)
    state = client.inspect(workload)
    (size,) = state["sizes"]
    actions = {action["action"]: action for action in size["actions"]}
    assert (size["size_bytes"], size["leader"], size["settled"]) == (16 * MIB, "tree/simple", True)
    assert actions["tree/simple"]["busbw"] == pytest.approx(16 * MIB / 500e3 * 1.875)
    assert actions["tree/simple"]["probability"] > 0.99
    assert actions["tree/simple"]["preference"] > actions["default"]["preference"]
    assert all(action["decisions"] == action["rewards"] == drawn.count(name) for name, action in actions.items())
    assert 0 < state["gain"]["low"] < 1 < state["gain"]["high"]
    assert state["exploring_cost"] == pytest.approx(1 - drawn.count("tree/simple") / 150)


def test_a_workload_with_no_rewards_claims_nothing(client, workload):
    client.decide(workload, "allreduce", MIB)
    state = client.inspect(workload)
    assert (state["gain"], state["exploring_cost"], state["sizes"][0]["settled"]) == (None, None, False)


def test_listing_filters_by_name_and_pages(url, client, workload):
    variants = [workload, replace(workload, ranks=32), replace(workload, fingerprint={"gpu": "H100"})]
    for variant in variants:
        client.decide(variant, "allreduce", MIB)
    ids = sorted(variant.id for variant in variants)
    assert [summary["id"] for summary in client.workloads(workload.name)] == ids
    page = http("GET", f"{url}/v1/workloads?name={workload.name}&after={ids[0]}&limit=1").json()
    assert [summary["id"] for summary in page["workloads"]] == ids[1:2]


def test_awkward_text_stays_text(client, workload):
    text = "a/b?c=d&e#f %2F '; DROP TABLE workloads; -- [bold] 模型"
    workload = replace(workload, name=workload.name + text, fingerprint={text: text})
    decision = client.decide(workload, "allreduce", MIB, key=text)
    assert client.workloads(workload.name)[0]["fingerprint"] == {text: text}
    assert client.lookup(workload, text)[0]["id"] == decision.id


def test_decisions_are_looked_up_by_key_or_newest_first(url, client, workload):
    a, b = client.decide_batch(workload, [Request("allreduce", 8, []), Request("reduce", 16, [])], key="job/1")
    c = client.decide(workload, "allreduce", 32, key="job/0")
    client.reward(b.id, outcome="not_applied")
    found = [(d["id"], d["size_bytes"], d["allowed"], d["outcome"]) for d in client.lookup(workload, "job/1")]
    assert found == [(a.id, 8, ["default"], None), (b.id, 16, ["default"], "not_applied")]
    latest = http("GET", f"{url}/v1/workloads/{workload.id}/decisions?limit=2").json()["decisions"]
    assert [d["id"] for d in latest] == [c.id, b.id]
    assert [d["key"] for d in latest] == ["job/0", "job/1"]
    with pytest.raises(NotFoundError, match="job/2"):
        client.lookup(workload, "job/2")


def test_a_new_policy_inherits_the_measurements(client, workload):
    client.set_policy(workload, "sweep", repeats=2)
    teach(client, workload, 10)
    client.set_policy(workload, "default")
    assert teach(client, workload, 1) == ["tree/simple"]


def test_the_same_settings_again_and_bad_settings_change_nothing(client, workload):
    client.set_policy(workload, "textbook", step_size=0.4, baseline="exponential")
    teach(client, workload, 5)
    before = client.inspect(workload)
    client.set_policy(workload, "textbook", step_size=0.4, baseline="exponential")
    with pytest.raises(InvalidInputError, match="temperature"):
        client.set_policy(workload, "textbook", temperature=0)
    with pytest.raises(InvalidInputError, match="passes"):
        client.set_policy(workload, "ppo", passes=True)
    assert client.inspect(workload) == before
    assert before["policy"]["step_size"] == 0.4


def test_a_reset_forgets_what_was_learned_but_keeps_keys_and_settings(client, workload):
    client.set_policy(workload, "ucb1")
    teach(client, workload, 10)
    keyed = client.decide(workload, "allreduce", MIB, key="k")
    client.reset(workload)
    assert client.decide(workload, "allreduce", MIB, key="k") == keyed
    assert client.reward(keyed.id, time_us=5) == "expired"
    state = client.inspect(workload)
    assert (state["sizes"], state["rewards"], state["policy"]["name"]) == ([], 0, "ucb1")


def test_deleting_a_workload_cannot_split_ranks_that_share_a_key(client, workload):
    client.set_policy(workload, "textbook")
    requests = [Request("allreduce", MIB)] * 20
    keyed = client.decide_batch(workload, requests, key="k")
    client.delete(workload)
    assert client.decide_batch(workload, requests, key="k") == keyed
    assert client.reward_batch([Reward(keyed[0].id, time_us=5)]) == ["unknown"]
    assert client.workloads(workload.name) == []
    for call in (client.inspect, client.reset, client.delete):
        with pytest.raises(NotFoundError):
            call(workload)
    client.decide(workload, "allreduce", MIB)
    state = client.inspect(workload)
    assert (state["decisions"], state["policy"]["name"]) == (1, "default")
    assert len(client.lookup(workload)) == len(list(client.history(workload))) == 1


@pytest.mark.parametrize("fast", ["tree/simple", "ring/simple"])
def test_a_workload_without_a_fingerprint_is_weak_evidence_for_those_with_one(client, workload, fast):
    teach(client, workload, fast="tree/simple")
    drawn = teach(client, replace(workload, fingerprint={"nccl": "2.30"}), fast=fast)
    assert (drawn[0], drawn[-1]) == ("tree/simple", fast)
    assert teach(client, replace(workload, ranks=32, fingerprint={"nccl": "2.30"}), 1) == ["default"]

import random
from dataclasses import replace

import pytest

from nccl_tuner import InvalidInputError, NotFoundError, Request, Reward
from tests.support import MIB, cli, printed

SAFE = {"default", "ring/ll", "ring/simple", "tree/ll", "tree/simple"}


@pytest.fixture
def restless(client, workload):
    client.set_policy(workload, "epsilon_greedy", epsilon=1)
    return workload


def drawn(client, workload, collective="allreduce", size=MIB, allowed=None):
    return {d.action for d in client.decide_batch(workload, [Request(collective, size, allowed)] * 200)}


def teach(client, workload, fast):
    for _ in range(3):
        decisions = client.decide_batch(workload, [Request("allreduce", MIB)] * 60)
        client.reward_batch([Reward(d.id, time_us=50 if d.action == fast else 100) for d in decisions])


def test_a_pin_applies_where_it_is_aimed_and_allowed(client, restless):
    client.control("pin", restless, action="tree/ll128")
    client.control("pin", restless, action="Ring/LL", collective="allreduce", size_bytes=25 * MIB)
    assert drawn(client, restless, allowed=["tree/ll128", "ring/ll"]) == {"tree/ll128"}
    assert drawn(client, restless) == {"default"}
    assert drawn(client, restless, size=30 * MIB) == {"ring/ll"}
    assert client.decide(restless, "allreduce", 30 * MIB).probability == 1
    client.control("unpin", restless, action="tree/ll128")
    assert (drawn(client, restless), drawn(client, restless, size=30 * MIB)) == (SAFE, {"ring/ll"})


def test_bans_for_a_workload_and_for_the_fleet_outrank_pins_and_reach_the_export(client, restless):
    teach(client, restless, "tree/simple")
    client.control("ban", restless, action="ring/ll", collective="allgather")
    client.control("ban", None, action="tree/simple")
    try:
        assert drawn(client, restless) == SAFE - {"tree/simple"}
        assert drawn(client, restless, "allgather") == {"default", "ring/simple"}
        assert client.export(restless.name)["rows"] == []
        client.control("pin", restless, action="tree/simple")
        assert drawn(client, restless) == {"default"}
    finally:
        client.control("unban", None)
    assert drawn(client, restless) == {"tree/simple"}
    assert [row["action"] for row in client.export(restless.name)["rows"]] == ["tree/simple"]


def test_a_frozen_workload_keeps_its_leaders_whatever_it_measures(client, restless):
    teach(client, restless, "tree/ll")
    client.control("freeze", restless)
    decisions = client.decide_batch(restless, [Request("allreduce", MIB)] * 500)
    client.reward_batch([Reward(d.id, time_us=400) for d in decisions])
    client.control("freeze", restless)
    assert (drawn(client, restless), drawn(client, restless, size=64)) == ({"tree/ll"}, {"default"})
    assert drawn(client, restless, allowed=["ring/ll"]) == {"default"}
    assert [(e["what"], e["detail"].get("time_factor")) for e in client.events(restless)[:2]] == [
        ("change", 8),
        ("freeze", None),
    ]
    client.control("unfreeze", restless)
    assert drawn(client, restless) == SAFE


def test_the_off_switch_answers_default_everywhere(url, client, restless):
    client.control("pin", restless, action="ring/ll")
    assert "switched off" in printed("control", "off", "--fleet", "--url", url)
    try:
        assert drawn(client, restless) == drawn(client, replace(restless, ranks=8)) == {"default"}
        assert "The fleet is switched off" in printed("status", "--url", url)
    finally:
        client.control("on", None)
    assert drawn(client, restless) == {"ring/ll"}
    assert [(e["what"], e["workload_id"]) for e in client.events(limit=2)] == [("on", None), ("off", None)]


def test_no_run_of_controls_leaves_allowed_or_changes_an_answered_key(client, restless):
    rng = random.Random(0)
    answered = {}
    for i in range(80):
        control = rng.choice(["freeze", "unfreeze", "pin", "pin", "unpin", "ban", "unban", "clear", "off", "on"])
        action = {"action": rng.choice(["ring/ll", "tree/ll128", "pat/simple"])} if control in ("pin", "ban") else {}
        client.control(control, restless, **action)
        requests = [Request("allreduce", MIB, rng.sample(["ring/ll", "tree/ll128", "pat/simple"], 2)) for _ in range(4)]
        # The client raises if an action was not allowed.
        answered[str(i)] = requests, client.decide_batch(restless, requests, key=str(i))
        client.reward(answered[str(i)][1][0].id, **rng.choice([{"time_us": 9.0}] * 9 + [{"outcome": "failed"}]))
        key = rng.choice(list(answered))
        requests, decisions = answered[key]
        assert client.decide_batch(restless, requests, key=key) == decisions


def test_the_command_line_controls_every_workload_of_a_name_and_each_order_is_logged_once(url, client, restless):
    other = replace(restless, ranks=8)
    client.decide(other, "allreduce", MIB)
    for _ in range(2):
        text = printed("control", "ban", restless.name, "--action", "ring/ll", "--size", "1M", "--url", url)
    assert text.count("bans ring/ll near 1 MiB") == 2
    assert printed("events", restless.name, "--url", url).count("action=ring/ll size_bytes=1048576") == 2
    assert "needs an action" in cli("control", "pin", restless.name, "--url", url).stderr


@pytest.mark.parametrize(
    ("control", "fleet", "fields", "cause"),
    [
        ("ban", False, {"action": "default"}, "cannot be banned"),
        ("freeze", True, {}, "needs a workload"),
        ("off", False, {"collective": "reduce"}, "takes no action"),
        ("melt", False, {}, "control: "),
    ],
)
def test_a_senseless_order_is_refused(client, restless, control, fleet, fields, cause):
    with pytest.raises(InvalidInputError, match=cause):
        client.control(control, None if fleet else restless, **fields)
    with pytest.raises(NotFoundError):
        client.control("freeze", "nobody")

"""A policy's state is only a cache. What was measured outlives any change to it."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from nccl_tuner import Client, Reward
from nccl_tuner_service.server import Server
from tests.service.both.test_plans import REQUESTS, epoch, runs
from tests.support import MIB, ROOT, http, serving


def learned(client, workload):
    detail = client.inspect(workload)
    measured = {
        (size.collective, size.size_bytes, action.action): (action.rewards, action.comparisons, round(action.time_us))
        for size in detail.sizes
        for action in size.actions
        if action.time_us
    }
    rows = [(row.action, row.min_bytes, row.max_bytes) for row in client.export(workload.name).rows]
    log = [(logged.id, logged.allowed) for logged in client.history(workload)]
    return [size.leader for size in detail.sizes], measured, round(detail.net_gain, 3), rows, log


def train(client, workload):
    plans = [epoch(client, workload, key=str(number)) for number in range(30)]
    for _ in range(60):
        decision = client.decide(workload, "allgather", MIB)
        client.reward_batch([Reward(decision.id, time_us=60 if decision.action == "ring/simple" else 100)])
    return plans


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_renaming_a_policys_fields_and_adding_an_action_loses_nothing(tmp_path, workload):
    db = tmp_path / "tuner.db"
    with serving(db) as (_, url), Client(url, timeout=60) as client:
        plans = train(client, workload)
        before = learned(client, workload)
    assert set(before[0]) == {"tree/simple", "ring/simple"}

    later = shutil.copytree(ROOT / "tuner" / "nccl_tuner", tmp_path / "later" / "nccl_tuner")
    edit(later / "learning" / "policies" / "default" / "policy.py", "coaches", "mentors")
    edit(later / "vocabulary.py", '    RING = "ring"\n', '    MESH = "mesh"\n    RING = "ring"\n')
    edit(later / "vocabulary.py", '    RING_LL = "ring/ll"\n', '    MESH_LL = "mesh/ll"\n    RING_LL = "ring/ll"\n')
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(later.parent), os.environ.get("PYTHONPATH", "")])}
    with serving(db, env=env) as (_, url), Client(url, timeout=60) as client:
        assert learned(client, workload) == before
        assert client.plan_batch(workload, REQUESTS, key="29") == plans[29]
        assert runs(epoch(client, workload)) == ["tree/simple"] * 2
        request = {"collective": "allreduce", "size_bytes": MIB, "allowed": ["mesh/ll"], "calls": 10**6}
        (plan,) = http("POST", f"{url}/v1/plans", {"workload": vars(workload), "requests": [request]}).json()["plans"]
        assert {probe["action"] for probe in plan["probes"]} == {"mesh/ll"}


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE snapshots SET state = 'damaged'",
        "UPDATE snapshots SET state = '{}', policy_version = 'another'",
        "DELETE FROM snapshots",
        "UPDATE summaries SET content = 'damaged'",
    ],
)
def test_one_damaged_copy_loses_nothing(tmp_path, workload, damage):
    db = str(tmp_path / "tuner.db")
    with Server(db).in_background() as url, Client(url) as client:
        train(client, workload)
        before = learned(client, workload)
    with closing(sqlite3.connect(db, isolation_level=None)) as connection:
        connection.execute(damage)
    with Server(db).in_background() as url, Client(url) as client:
        assert learned(client, workload) == before


def test_with_both_copies_gone_the_log_teaches_it_again(tmp_path, workload):
    db = str(tmp_path / "tuner.db")
    with Server(db).in_background() as url, Client(url) as client:
        train(client, workload)
        leaders, measured, _, rows, _ = learned(client, workload)
    with closing(sqlite3.connect(db, isolation_level=None)) as connection:
        connection.executescript("DELETE FROM snapshots; DELETE FROM summaries")
    with Server(db).in_background() as url, Client(url) as client:
        assert runs(client.plan_batch(workload, REQUESTS)) == ["tree/simple"] * 2
        again = learned(client, workload)
    assert (again[0], again[1], again[3]) == (leaders, measured, rows)

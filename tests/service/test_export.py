import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from nccl_tuner import InvalidInputError, NotFoundError, Request, Reward, Time
from tests.plugin.host import costs_of
from tests.support import MIB, cli

TIMES = {"default": 100, "ring/simple": 100, "ring/ll": 180, "tree/simple": 70, "tree/ll": 150}


def teach(client, workload, times_by_size, collective="allreduce", rounds=30, noise=0.01):
    rng = np.random.default_rng(0)
    requests = [Request(collective, size, list(times)) for size, times in times_by_size.items()]
    for _ in range(rounds):
        decisions = client.decide_batch(workload, requests)
        times = [times[d.action] for d, times in zip(decisions, times_by_size.values(), strict=True)]
        client.reward_batch(
            [Reward(d.id, time_us=t * rng.lognormal(0, noise)) for d, t in zip(decisions, times, strict=True)]
        )


def exported(url, *arguments):
    done = cli("export", *arguments, "--url", url)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def rows(client, workload):
    return [(row["action"], row["min_bytes"], row["max_bytes"]) for row in client.export(workload.name)["rows"]]


def test_the_plugin_runs_the_exported_table_near_measured_sizes_only(url, client, workload, load, tmp_path):
    client.set_policy(workload, "sweep", repeats=5)
    teach(client, workload, {MIB: TIMES, 2 * MIB: TIMES, 8 * MIB: TIMES | {"tree/simple": 130}, 64 * MIB: TIMES})
    text = exported(url, workload.name)
    assert "NVIDIA's example" in text
    assert exported(url, workload.id, "--output", tmp_path / "table") == ""
    assert (tmp_path / "table").read_text() == text
    assert rows(client, workload) == [("tree/simple", 741456, 2965820), ("tree/simple", 47453133, 94906265)]

    host = load(text)
    comm = host.create(nodes=2, ranks=16)
    forced = [size for size in (0.5, 1, 1.5, 2, 4, 8, 32, 64, 128) if "tree" in comm.run("allreduce", int(size * MIB))]
    assert forced == [1, 1.5, 2, 64]
    assert comm.choose("allreduce", MIB, costs_of(TIMES.keys() - {"default"})) == ("tree/simple", 0)
    assert host.create(nodes=1, ranks=8).run("allreduce", MIB) == "ring/simple"


def test_nothing_is_exported_without_evidence(url, client, workload, load):
    client.set_policy(workload, "sweep")
    assert rows(client, workload) == []
    teach(client, workload, {MIB: TIMES | {"tree/simple": 97}}, rounds=5, noise=0)
    assert client.inspect(workload)["sizes"][0]["leader"] == "tree/simple"
    assert rows(client, workload) == []
    assert load(exported(url, workload.name)).create() is not None
    assert "NCCL_" not in exported(url, workload.name, "--format", "env")


def test_it_keeps_to_the_latest_allowed_less_failures(client, workload):
    times = TIMES | {"tree/ll128": 40}
    client.set_policy(workload, "sweep", repeats=5)
    teach(client, workload, {MIB: times})
    assert rows(client, workload)[0][0] == "tree/ll128"
    decision = client.decide(workload, "allreduce", MIB)
    assert rows(client, workload)[0][0] == decision.action == "tree/simple"
    client.reward(decision.id, outcome="failed")
    assert rows(client, workload) == []
    assert client.export(workload.name)["launch"] == []


def test_workloads_that_would_claim_one_row_are_listed(url, client, workload):
    old, new, other_shape = (
        replace(workload, fingerprint={"nccl": v}, ranks=r) for v, r in (("27", 16), ("30", 16), ("30", 8))
    )
    teach(client, old, {MIB: TIMES})
    teach(client, other_shape, {MIB: TIMES})
    assert len(rows(client, workload)) == 2
    teach(client, new, {MIB: TIMES | {"tree/simple": 130}})
    with pytest.raises(InvalidInputError, match="same rows"):
        client.export(workload.name)
    refused = cli("export", workload.name, "--url", url)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert [w.id in refused.stderr for w in (old, new, other_shape)] == [True, True, False]
    assert len(json.loads(exported(url, old.id, other_shape.id, "--format", "json"))["rows"]) == 2
    with pytest.raises(NotFoundError):
        client.export("no such workload")


def test_env_names_the_general_set_first_and_never_ll128(url, client, workload):
    hostile = replace(workload, name=f"{workload.name}'; echo $(pwd) \u2028 `id`")
    client.set_policy(hostile, "sweep", repeats=5)
    teach(client, hostile, dict.fromkeys((MIB, 8 * MIB), TIMES | {"tree/ll128": 40, "nvls/simple": 30}), rounds=40)
    script = exported(url, hostile.name, "--format", "env") + 'echo "$NCCL_ALGO" "$NCCL_PROTO"'
    assert subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.split() == [
        "ring,tree,collnetdirect,collnetchain,nvls,nvlstree,pat;allreduce:tree",
        "ll,simple;allreduce:simple",
    ]
    teach(client, hostile, {MIB: {"default": 50, "ring/ll128": 50, "ring/simple": 90}}, collective="allgather")
    assert "NCCL_" not in exported(url, hostile.name, "--format", "env")


def test_env_weighs_every_size(client, workload):
    client.set_policy(workload, "sweep", repeats=5)
    large = {action: 100 * time for action, time in (TIMES | {"tree/simple": 110}).items()}
    teach(client, workload, {MIB: TIMES, 256 * MIB: large})
    assert len(rows(client, workload)) == 1
    assert client.export(workload.name)["launch"] == []


def test_a_winner_that_is_left_out_is_named_with_the_reason(url, client, workload):
    times = {"default": 100, "nvls/simple": 50, "tree/simple": 70}
    client.teach({workload: [Time("allreduce", MIB, action, time_us) for action, time_us in times.items()] * 3})
    done = cli("export", workload.name, "--url", url)
    assert ",tree,simple," in done.stdout
    assert all("nvls/simple is faster" in text and "`allowed`" in text for text in (done.stdout, done.stderr))
    assert "not allowed at present: nvls/simple" in cli("status", workload.name, "--url", url).stdout

    client.decide(workload, "allreduce", MIB, allowed=list(times))
    client.control("off", workload)
    text = cli("export", workload.name, "--url", url).stdout
    assert ("control" in text, "No action has been shown" in text, "allreduce," in text) == (True, False, False)


@pytest.mark.parametrize("objection", ["allowed", "ban", "a twin's failure"])
def test_sizes_and_workloads_with_no_measurements_still_have_a_say(client, workload, objection):
    teach(client, workload, {MIB: TIMES})
    assert [choice["action"] for choice in client.export(workload.name)["launch"]] == ["tree/simple"]
    if objection == "allowed":
        client.decide(workload, "allreduce", 1024 * MIB, allowed=["ring/simple"])
    elif objection == "ban":
        client.control("ban", workload, action="tree/simple", size_bytes=256 * MIB)
    else:
        twin = replace(workload, fingerprint={"gpu": "other"})
        client.decide(twin, "allreduce", 8)
        client.control("pin", twin, action="tree/simple")
        client.reward(client.decide(twin, "allreduce", 8).id, outcome="failed")
        with pytest.raises(InvalidInputError, match=twin.id):
            client.export(workload.name)
        return
    assert client.export(workload.name)["launch"] == []
    assert [action for action, *_ in rows(client, workload)] == ["tree/simple"]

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


def sweeps(times_by_size, runs=5, noise=0.005, seed=0):
    rng = np.random.default_rng(seed)
    return [
        Time("allreduce", size, action, time_us * rng.lognormal(0, noise), f"run {run}")
        for run in range(runs)
        for size, times in times_by_size.items()
        for action, time_us in times.items()
    ]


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


def test_five_quiet_comparisons_prove_five_per_cent_and_times_with_no_label_prove_nothing(url, client, workload):
    measured = sweeps({MIB: {"default": 105, "tree/simple": 100}})
    client.teach({workload: [time._replace(run=None) for time in measured]})
    assert rows(client, workload) == []
    assert client.inspect(workload).gain is None
    assert "Not proven: tree/simple looks faster" in exported(url, workload.name)

    (taught,) = client.teach({workload: measured})
    assert taught.new == 0
    assert rows(client, workload) == [("tree/simple", 741456, 1482910)]


def test_importing_one_sweep_again_and_again_proves_nothing(client, workload):
    for copy in range(5):
        client.teach({workload: [time._replace(run=str(copy)) for time in sweeps({MIB: TIMES}, runs=1)]})
    assert rows(client, workload) == []


@pytest.mark.parametrize("runs", [1, 3, 8])
def test_noisy_sweeps_of_equal_actions_export_nothing_nineteen_times_in_twenty(client, workload, runs):
    equal = {2**power: dict.fromkeys(TIMES, 100) for power in range(10, 31)}
    twins = [replace(workload, name=f"{workload.name}-{seed}") for seed in range(20)]
    client.teach({twin: sweeps(equal, runs, noise=0.1, seed=seed) for seed, twin in enumerate(twins)})
    assert sum(bool(rows(client, twin)) for twin in twins) <= 1


@pytest.mark.parametrize("route", ["import", "decisions"])
def test_sizes_in_one_octave_each_get_their_own_winner(client, workload, route):
    times = {
        800_000: {"default": 100, "ring/simple": 115, "tree/simple": 70},
        1_000_000: {"default": 100, "ring/simple": 110, "tree/simple": 110},
        MIB: {"default": 100, "ring/simple": 80, "tree/simple": 110},
    }
    if route == "import":
        client.teach({workload: sweeps(times)})
    else:
        client.set_policy(workload, "epsilon_greedy", epsilon=1.0)
        teach(client, workload, times, rounds=100)
    assert rows(client, workload) == [("tree/simple", 741456, 894427), ("ring/simple", 1024001, 1482910)]
    assert client.control("freeze", workload).frozen == []


def test_one_pass_over_many_close_sizes_is_one_comparison(client, workload):
    """The action's pass may have met a quieter moment than that of `default`."""
    times = [
        Time("allreduce", size_bytes, action, time_us, run="1")
        for size_bytes in range(MIB, MIB + 300_000, 10_000)
        for action, time_us in (("default", 100), ("tree/simple", 80))
    ]
    client.teach({workload: times})
    assert rows(client, workload) == []


def test_a_request_that_allows_only_default_takes_nothing_away(client, workload):
    teach(client, workload, {MIB: TIMES}, rounds=100)
    before = rows(client, workload)
    client.decide_batch(workload, [Request("allreduce", size, allowed=[]) for size in (MIB, MIB + 1)])
    assert rows(client, workload) == before == [("tree/simple", 741456, 1482910)]
    assert [rule.action for rule in client.control("freeze", workload).frozen] == ["tree/simple"]


@pytest.mark.parametrize("case", ["only default", "no default", "switched off"])
def test_what_was_not_compared_is_not_measured(url, client, workload, case):
    if case == "no default":
        client.teach({workload: sweeps({MIB: {"ring/ll": 100, "tree/simple": 50}})})
    else:
        teach(client, workload, {MIB: TIMES if case == "switched off" else {"default": 100}})
    if case == "switched off":
        client.control("off", workload)
    detail = client.inspect(workload)
    assert (detail.gain, detail.sizes[0].gain, detail.sizes[0].settled) == (None, None, False)
    assert "not measured" in cli("status", workload.name, "--url", url).stdout


def test_default_is_settled_once_every_other_action_is_ruled_out(url, client, workload):
    client.teach({workload: sweeps({MIB: TIMES | {"tree/simple": 110}})})
    detail = client.inspect(workload)
    assert (detail.gain.high, detail.sizes[0].settled) == (0, True)
    assert "ruled out" in cli("status", workload.name, "--url", url).stdout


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
    teach(client, old, {MIB: TIMES}, rounds=100)
    teach(client, other_shape, {MIB: TIMES}, rounds=100)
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
    client.teach({workload: sweeps({MIB: times})})
    assert rows(client, workload)[0][0] == "nvls/simple"
    client.decide(workload, "allreduce", MIB)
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
    teach(client, workload, {MIB: TIMES}, rounds=100)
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

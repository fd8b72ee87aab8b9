import json
import re
from dataclasses import replace

import pytest

from nccl_tuner import Request
from tests.support import MIB, cli, measured_table, printed


def test_the_demo_shows_a_gain_says_it_is_simulated_and_leaves_nothing_behind(tmp_path):
    text = printed("demo", cwd=tmp_path)
    assert text.startswith("Simulated")
    assert re.search(r"1150 +25 MiB +ring/simple +[\d.]+ +tree/simple +[\d.]+ +\+4\d\.\d%", text)
    assert "Cost of learning" in text
    assert re.search(r"Probes: \d+.* [\d.]+% of the time", text)
    assert re.search(r"service proves.*: \+\d\d\.\d% \(\+\d\d\.\d% to .*\nTrue gain.*: \+4\d\.\d%", text)
    assert not list(tmp_path.iterdir())


def test_the_demo_prints_the_fields_of_simulate_and_a_proven_gain_near_the_true_one():
    demo = json.loads(printed("demo", "--json"))
    simulated = json.loads(printed("simulate", "--rounds", 2, "--json"))
    assert demo.keys() - simulated.keys() == {"probes", "probing_cost", "gain", "true_gain"}
    assert demo.keys() > simulated.keys()
    assert demo["sizes"][0].keys() == {"calls", *simulated["sizes"][0]}
    assert 0 < demo["probing_cost"] < demo["time_lost"] < 0.03
    assert 0.3 < demo["gain"]["low"] < demo["gain"]["high"]
    assert demo["gain"]["estimate"] == pytest.approx(demo["true_gain"], abs=0.08)


def test_300_rounds_over_http_find_the_best_actions_on_real_timings(url):
    table = measured_table("a6000-4gpu")
    result = json.loads(printed("simulate", "--url", url, "--table", table, "--rounds", 300, "--noise", 0.02, "--json"))
    assert result["learned_over_best"] < 0.03
    assert result["default_over_best"] == pytest.approx(0.2, abs=0.02)


def test_a_seed_fixes_a_simulation():
    arguments = ["simulate", "--cluster", "collnet", "--sizes", "64K,25MiB,1.5g", "--rounds", 40, "--drift", "--json"]
    first, again, other = (json.loads(printed(*arguments, "--seed", seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert [row["size_bytes"] for row in first["sizes"]] == [65536, 25 * MIB, 1536 * MIB]


def test_policies_are_compared_with_intervals():
    arguments = [
        "simulate",
        "--sizes",
        "1M,256M",
        "--seeds",
        3,
        "--policy",
        "all",
        "--policy",
        "ppo:clip=null,passes=1",
    ]
    rows = json.loads(printed(*arguments, "--json"))["policies"]
    assert (len(rows), rows[0]["policy"]) == (9, "default")
    assert all(row["margin"] >= 0 for row in rows)
    assert re.search(r"thompson +[\d.]+% +± [\d.]+%", printed(*arguments, "--rounds", 10))


def test_simulated_rewards_never_reach_a_real_workload(url, client, workload):
    real = replace(workload, nodes=1, ranks=4)
    client.decide(real, "allreduce", MIB)
    printed("simulate", "--url", url, "--workload", real.name, "--rounds", 3, "--policy", "ucb1:width=0.1")
    found = {summary["rewards"]: summary["policy"] for summary in client.workloads(real.name)}
    assert found == {0: {"name": "default"}, 63: {"name": "ucb1", "width": 0.1}}


def test_status_lists_and_details_workloads(url, client, workload):
    workload = replace(workload, name=f"[bold]{workload.name}:smile:")
    client.reward(client.decide(workload, "allreduce", 25 * MIB).id, busbw=182.4)
    assert workload.name in printed("status", "--url", url)
    assert re.search(r"allreduce +25 MiB +default +182.4 +1 +no", printed("status", workload.name, "--url", url))
    assert json.loads(printed("status", workload.id, "--url", url, "--json")) == {
        "workloads": [client.inspect(workload)],
        "fleet": client.fleet(),
    }


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve --host 0.0.0.0", "only loopback"),
        ("serve --port {port}", "Address already in use"),
        ("serve --port 0 --db .", "cannot use the database"),
        ("serve --port 99999", "--port"),
        ("status nobody --url {url}", "no workload"),
        ("status --url localhost", "http://"),
        ("simulate --table missing.csv", "missing.csv: No such file"),
        ("simulate --cluster tpu", "pcie, nvswitch"),
        ("simulate --sizes 1X", "--sizes"),
        ("simulate --policy textbook:step_size=-1", "step_size"),
        ("import", "FILE"),
        ("import x.log", "--workload NAME, or --headroom"),
        ("import x.log --dry-run --action ring/fast", "unknown protocol"),
        ("replay --pattern moe", "ddp, fsdp, tp"),
        ("replay --pattern ddp --report no/such/folder.html", "cannot write"),
        ("evaluate", "LOG file or --workload"),
        ("log nobody --url {url}", "no workload"),
        ("smulate", "No such command"),
    ],
)
def test_an_error_is_one_line(tmp_path, url, command, cause):
    result = cli(*command.format(url=url, port=url.rpartition(":")[2]).split(), cwd=tmp_path)
    assert result.returncode in (1, 2)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())


def test_policy_reset_and_delete(url, client, workload):
    twin = replace(workload, ranks=32)
    for one in (workload, twin):
        client.decide(one, "allreduce", 1024)
    assert "its settings are width" in cli("policy", workload.name, "ucb1:widht=1", "--url", url).stderr
    printed("policy", workload.name, "ucb1:width=0.5", "--url", url)
    for command in ("reset", "delete"):
        assert twin.id in cli(command, workload.name, "--url", url).stderr
    assert [(w["policy"]["width"], w["decisions"]) for w in client.workloads(workload.name)] == [(0.5, 1)] * 2
    printed("delete", twin.id, "--url", url)
    printed("reset", workload.name, "--url", url)
    assert [(w["id"], w["decisions"]) for w in client.workloads(workload.name)] == [(workload.id, 0)]


def test_the_log_shows_what_ran_at_a_step_in_each_launch(url, client, workload):
    for key in ("a/step-9", "b/step-20", "a/step-59", "by hand", "a/step-109", "c/step-101"):
        client.decide_batch(workload, [Request("allreduce", 8), Request("allreduce", 1024)], key=key)
    lines = printed("log", workload.name, "--step", 100, "--url", url).splitlines()
    assert [json.loads(line)["key"] for line in lines] == ["a/step-59"] * 2 + ["b/step-20"] * 2

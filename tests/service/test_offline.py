"""The offline tools, through the command line and a real service."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest

from nccl_tuner import Collective, Request, Time, Workload
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.simulation.disturbances import Noise
from nccl_tuner_offline.simulation.job import Job, run
from nccl_tuner_offline.simulation.planned_job import PlannedJob, run_on_plans
from nccl_tuner_offline.simulation.tuners import RemoteTuner
from tests.offline.perf_logs import DEBUG, log
from tests.support import MIB, cli, printed, rendered

PCIE = CLUSTERS["pcie"].timings(Collective.ALLREDUCE)


def sweep(timings):
    rng = np.random.default_rng(0)
    return [
        Time("allreduce", size, action, float(time_us * rng.lognormal(0, 0.02)))
        for size, row in zip(timings.sizes, timings.times_us, strict=True)
        for action, time_us in [*zip(timings.actions, row, strict=True)] * 2
    ]


@pytest.fixture
def table(tmp_path):
    pairs = {action: action.replace("/", ",").replace("default", "default,default") for action in PCIE.actions}
    rows = [f"allreduce,1,4,{time.size_bytes},{pairs[time.action]},{time.time_us}\n" for time in sweep(PCIE)]
    (tmp_path / "table.csv").write_text(
        "collective,nodes,ranks,size_bytes,algorithm,protocol,time_us\n" + "".join(rows)
    )
    return tmp_path / "table.csv"


def taught(url, workload, *arguments):
    result = json.loads(printed("import", *arguments, "--workload", workload.name, "--url", url, "--json"))
    return [(w["nodes"], w["ranks"], w["new"], w["repeated"]) for w in result["workloads"]]


def test_a_dry_run_needs_no_service_and_prints_a_table_that_reads_back(tmp_path):
    (path := tmp_path / "=cmd().log").write_text(log())
    text = printed("import", path, "--dry-run", "--action", "Tree", "--url", "http://127.0.0.1:1")
    first = next(csv.DictReader(io.StringIO(text)))
    assert ",".join(first) == "dataset,collective,nodes,ranks,size_bytes,algorithm,protocol,channels,run,time_us"
    assert ",".join(first.values()) == "'=cmd(),allreduce,2,4,1024,tree,default,,run1-oop,12.5"
    (tmp_path / "again").write_text(text)
    assert printed("import", tmp_path / "again", "--dry-run") == text


def test_headroom_and_json_need_no_service_either(table):
    assert "longer than the fastest" in printed("import", table, "--headroom", "--url", "http://127.0.0.1:1")
    first = json.loads(printed("import", table, "--dry-run", "--json"))["measurements"][0]
    assert (first["size_bytes"], first["algorithm"], first["ranks"]) == (1024, "default", 4)


def test_logs_that_ran_different_pairs_cannot_all_be_default(tmp_path):
    for algorithm in ("RING", "NVLS"):
        ran = f"{DEBUG}AllReduce: 1024 Bytes -> Algo {algorithm} proto SIMPLE channel{{Lo..Hi}}={{0..0}}\n"
        (tmp_path / f"{algorithm}.log").write_text(log(end=f"\n{ran}"))
    refused = cli("import", *sorted(tmp_path.iterdir()), "--action", "default", "--dry-run")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "ran nvls/simple and ring/simple at 1024 bytes" in refused.stderr


@pytest.mark.parametrize(("flags", "expected"), [([], []), (["--together"], ["tree/simple"])])
def test_three_passes_prove_a_row_if_each_was_imported_together(url, client, workload, tmp_path, flags, expected):
    for number in range(3):
        rows = f"allreduce,1,4,{MIB},default,default,10{number}\nallreduce,1,4,{MIB},tree,simple,7{number}\n"
        (tmp_path / "pass.csv").write_text("collective,nodes,ranks,size_bytes,algorithm,protocol,time_us\n" + rows)
        taught(url, workload, tmp_path / "pass.csv", *flags)
    assert [row.action for row in client.export(workload.name).rows] == expected


def test_a_file_counts_once_under_any_name_and_a_bad_one_changes_nothing(url, client, workload, table, tmp_path):
    (tmp_path / "a.log").write_text(log())
    (tmp_path / "copy.log").write_text(log().replace("\n", "\r\n"))
    (tmp_path / "bad.log").write_text(log().replace("81.5", "815"))
    refused = cli(
        "import", table, tmp_path / "bad.log", "--action", "default", "--workload", workload.name, "--url", url
    )
    assert (refused.returncode, "bad.log" in refused.stderr, client.workloads(workload.name)) == (1, True, [])

    logs = tmp_path / "a.log", tmp_path / "copy.log", "--action", "default"
    assert taught(url, workload, table, *logs) == [(1, 4, 210, 0), (2, 4, 6, 0)]
    before = client.inspect(Workload(workload.name, 1, 4))
    assert taught(url, workload, table) == [(1, 4, 0, 210)]
    assert client.inspect(before["id"]) == before
    client.reset(before["id"])
    assert (
        taught(url, workload, table, "--fingerprint", "gpu=A6000") == taught(url, workload, table) == [(1, 4, 210, 0)]
    )


def test_an_import_teaches_at_once_but_never_widens_what_is_allowed(client, workload):
    times = {"default": 100.0, "ring/simple": 60.0, "ring/ll128": 20.0}
    runs = [Time("allreduce", MIB, action, t + i, f"run{i}") for action, t in times.items() for i in range(3)]
    client.teach({workload: runs})
    # The plugin takes only what NCCL offers, so an exported row needs no job's permission. A decision does.
    assert [row["action"] for row in client.export(workload.name)["rows"]] == ["ring/ll128"]
    assert client.inspect(workload)["sizes"][0]["leader"] == "ring/ll128"
    drawn = [client.decide(workload, "allreduce", MIB).action for _ in range(30)]
    assert "ring/ll128" not in drawn
    assert drawn.count("ring/simple") >= 28  # The two safe actions that the import left out may each get a trial.
    assert client.decide(workload, "allreduce", MIB, allowed=list(times)).action == "ring/ll128"


def test_an_import_does_not_outrank_what_jobs_have_measured(client, workload):
    played = run(Job(PCIE, [32 * MIB], 40, [Noise(0.02)]), RemoteTuner(client, workload), 0)
    client.teach({workload: sweep(replace(PCIE, times_us=PCIE.times_us[:, ::-1]))})
    assert [size["leader"] for size in client.inspect(workload)["sizes"]] == played.learned == ["tree/simple"]


@pytest.mark.parametrize("fingerprint", [{}, {"gpu": "A6000"}])
def test_a_job_that_starts_taught_loses_under_a_third_and_recovers_from_a_stale_sweep(client, workload, fingerprint):
    def losses(suffix, swept, rounds):
        own = replace(workload, name=workload.name + suffix)
        if swept:
            client.teach({own: sweep(swept)})
        job = Job(PCIE, PCIE.sizes[::2], rounds, [Noise(0.02)])
        return run(job, RemoteTuner(client, replace(own, fingerprint=fingerprint)), 0).losses

    assert losses("warm", PCIE, 50).mean() < losses("cold", None, 50).mean() / 3
    stale = losses("stale", replace(PCIE, times_us=PCIE.times_us[:, [0, 4, 1, 2, 3]]), 300)
    assert stale[0] > 0.2
    assert np.median(stale[-50:]) < 0.02


def test_calibrate_prints_its_error_and_nccls(table):
    result = json.loads(printed("calibrate", table, "--like", "pcie", "--json"))
    assert result["held_out"]["median_error"] < 0.04 < 0.15 < result["nccl_model"]["median_error"]
    assert result["held_out"]["near_best"] > 0.85 > result["default_near_best"]
    assert "held out" in printed("calibrate", table)


@pytest.mark.parametrize("pattern", ["ddp", "fsdp", "tp"])
def test_replay_gives_step_time_and_break_even(pattern):
    arguments = "--compute-ms", 200, "--policy", "default", "--policy", "always_default", "--json"
    result = json.loads(printed("replay", "--pattern", pattern, "--cluster", "collnet", *arguments))
    tuned, untuned = result["policies"]
    assert 200 < result["best_step_ms"] <= tuned["final_step_ms"] * 1.001
    assert (untuned["step_ms"], untuned["break_even_step"]) == (result["default_step_ms"], None)
    assert (tuned["gain"] > 0) == bool(tuned["break_even_step"])


def test_the_log_exports_whole_and_can_be_evaluated_and_replayed(url, client, workload, table, tmp_path):
    policy = "--policy", "epsilon_greedy:epsilon=0.5"
    printed("simulate", "--table", table, "--sizes", "1M,2M,8M,32M", "--url", url, "--workload", workload.name, *policy)
    (path := tmp_path / "log.jsonl").write_text(printed("log", workload.name, "--url", url))
    ids = [json.loads(line)["id"] for line in path.read_text().splitlines()]
    assert (len(set(ids)), sorted(ids)) == (1200, ids)

    printed("export", workload.name, "--url", url, "--output", tmp_path / "learned")
    targets = "--table", tmp_path / "learned", "--action", "ring/ll", "--json"
    result = printed("evaluate", path, *targets)
    assert result == printed("evaluate", "--workload", workload.name, "--url", url, *targets)
    learned, slow = json.loads(result)["targets"]
    assert slow["doubly_robust"]["high"] < -0.4 < 0.15 < learned["doubly_robust"]["low"]

    replayed = json.loads(printed("replay", path, "--table", table, "--json"))
    assert (replayed["calls"], replayed["calls_per_step"]) == (1200, 4)
    assert replayed["policies"][0]["break_even_step"] < 1500

    path.write_text("".join(path.read_text().splitlines(keepends=True)[:20]))
    declined = cli("evaluate", path, "--action", "tree/ll")
    assert (declined.returncode, "cannot be judged" in declined.stdout) == (3, True)


def test_a_job_on_plans_is_replayed_from_its_totals_and_its_probes_are_never_judged_as_decisions(
    url, client, workload, tmp_path
):
    job = PlannedJob(PCIE, {4096: 100, 32 * MIB: 1000}, 30, [Noise(0.02)])
    tuner = RemoteTuner(client, replace(workload, nodes=1, ranks=4))
    played = run_on_plans(job, tuner, 0)
    assert tuner.leaders(job.contexts())[1] == "tree/simple"

    replayed = json.loads(printed("replay", "--workload", workload.name, "--url", url, "--json"))
    assert replayed["calls_per_step"] == 22
    assert replayed["default_step_ms"] == pytest.approx(played.default_us[0] / 50 / 1e3, rel=0.01)
    assert 0 < replayed["policies"][0]["probing_ms"] < 0.01 * replayed["default_step_ms"]

    path = tmp_path / "log.jsonl"
    path.write_text(printed("log", workload.name, "--url", url))
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(lines) == played.probes
    assert all(line["probe"] and line["default_us"] and line["calls"] in (100, 1000) for line in lines)
    refused = cli("replay", path)
    assert (refused.returncode, "use --workload" in refused.stderr) == (1, True)
    declined = cli("evaluate", path, "--policy", "default", "--report", tmp_path / "report.html")
    assert (declined.returncode, "only probes" in declined.stdout) == (3, True)


def test_replay_asks_for_the_length_of_a_step_where_no_probe_shows_an_epoch(url, client, workload):
    client.plan(workload, "allreduce", MIB, allowed=[], calls=500)
    arguments = "replay", "--workload", workload.name, "--url", url
    assert "give --calls-per-step" in cli(*arguments).stderr
    assert "Collectives per step: 10." in printed(*arguments, "--calls-per-step", 10)


def test_replay_takes_a_call_for_decisions_as_an_epoch(url, client, workload):
    client.decide_batch(workload, [Request("allreduce", 8, calls=50), Request("allreduce", MIB, calls=450)])
    result = cli("replay", "--workload", workload.name, "--url", url)
    assert "epoch of 500 calls" in result.stderr
    assert "Collectives per step: 10." in result.stdout


def test_the_log_at_a_step_never_passes_probes_off_as_what_ran(url, client, workload):
    assert client.plan(workload, "allreduce", MIB, calls=5000, key="a/step-1").probes
    result = cli("log", workload.name, "--step", 100, "--url", url)
    assert (result.stdout, "not logged" in result.stderr) == ("", True)


def test_a_report_is_one_page_that_a_browser_draws_with_users_text_as_text(url, workload, table, tmp_path):
    printed("simulate", "--sizes", "1M,8M", "--rounds", 40, "--url", url, "--workload", workload.name)
    (hostile := tmp_path / "<img src=x>$a$.conf").write_text("# nothing")
    with table.open("a") as file:
        file.write("allreduce,1,4,1024,tree,default,9.5\n")
    commands = {
        "import": (table, "--dry-run"),
        "calibrate": (table,),
        "simulate": ("--sizes", "1M,8M", "--rounds", 30),
        "replay": ("--pattern", "fsdp", "--steps", 500),
        "evaluate": ("--workload", workload.name, "--url", url, "--policy", "default", "--table", hostile),
    }
    pages = {}
    for command, arguments in commands.items():
        printed(command, *arguments, "--report", tmp_path / f"{command}.html")
        page = pages[command] = (tmp_path / f"{command}.html").read_text()
        assert all(part in page for part in ("Bus bandwidth of", ">fastest<", "Time lost while learning", "thompson"))
        assert not any(part in page for part in ("<script", "<img", 'href="http', "@import"))
    assert "<td>tree/default</td>" in pages["import"]
    assert "&lt;img src=x&gt;$a$.conf" in rendered((tmp_path / "evaluate.html").as_uri(), tmp_path)

"""Each test is a scenario, which every rank runs, and then the checks on what the ranks did."""

from collections import Counter
from types import SimpleNamespace

import pytest

from tests.hook.results import FAST_TREE, favourite, pairs
from tests.support import MIB

torch = pytest.importorskip("torch")

from nccl_tuner.torch import pytorch  # noqa: E402
from tests.hook.job import true_times  # noqa: E402


def details(client, workload):
    return [client.inspect(summary["id"]) for summary in client.workloads(workload.name)]


def allowed(client, workload):
    """Every `allowed` that the service was sent, with its collective."""
    return [
        (entry["collective"], set(entry["allowed"]))
        for summary in client.workloads(workload.name)
        for entry in client.lookup(summary["id"], limit=1024)
    ]


def three_kinds_of_group(job):
    job.start(fingerprint={"fabric": "simulated"})
    world = job.communicator(tuner=4, profiler=4)
    tensor = job.communicator(10 + job.rank // 2, [(0, 1), (2, 3)][job.rank // 2])
    data = job.communicator(20 + job.rank % 2, [(0, 2), (1, 3)][job.rank % 2])
    for step in job.steps(400):
        world("allreduce", 25 * MIB + 4096 * (step % 7))
        world("allreduce", 2 * MIB)
        world("broadcast", MIB)
        tensor("allgather", 8 * MIB, {"ring/simple": 200, "ring/ll128": 120})
        data("reducescatter", 8 * MIB, {"ring/simple": 200, "ring/ll128": 400})


def test_a_job_finds_its_groups_and_learns_the_best_action_for_each(play, client, workload):
    first, *_ = results = play(three_kinds_of_group)
    late = first.ran[1, 0][-3 * 160 :]  # Long enough that the runs of `default` which prove the leader are a minority.
    for ran in (late[0::3], late[1::3]):
        times, chosen = true_times(*ran[0][:2]), Counter(pair for *_, pair in ran).most_common(1)[0][0]
        assert times[chosen] < 1.1 * min(times.values()) < 0.9 * next(iter(times.values()))
    assert len({pair for *_, pair in first.ran[1, 0][2::3]}) == 1
    assert (favourite(first, 10, 160), favourite(first, 20, 160)) == ("ring/ll128", "ring/simple")

    found = {(d["ranks"], d["fingerprint"]["layout"], d["fingerprint"]["fabric"]): d for d in details(client, workload)}
    assert {key: [size["collective"] for size in d["sizes"]] for key, d in found.items()} == {
        (4, "stride 1", "simulated"): ["allreduce", "allreduce"],
        (2, "stride 1", "simulated"): ["allgather"],
        (2, "stride 2", "simulated"): ["reducescatter"],
    }
    # Only the shortest time over ranks is free of waiting.
    measured = {a["action"]: a["time_us"] for a in found[2, "stride 1", "simulated"]["sizes"][0]["actions"]}
    assert measured["ring/ll128"] == pytest.approx(120, rel=0.03)
    assert all(d["rewards"] >= d["decisions"] - len(d["sizes"]) for d in found.values())
    assert "allgather near 8388608 bytes on 2 ranks: ring/ll128 last ran" in first.log[-1]
    assert all(not result.log for result in results[1:])


def plain(job, **options):
    job.start(**options)
    world = job.communicator()
    for _ in job.steps(160):
        world("allreduce", MIB, FAST_TREE)


def test_the_log_names_the_step_from_which_each_decision_ran(play, client, workload):
    ran = [pair for *_, pair in play(plain)[0].ran[1, 0]]
    [detail] = details(client, workload)
    logged = {int(e["key"].rpartition("/step-")[2]): e["action"] for e in client.history(detail["id"]) if e["time_us"]}
    assert len(set(logged.values())) > 1
    for step, action in logged.items():
        assert set(ran[step : step + 8]) == {"ring/simple" if action == "default" else action}


def shadow(job):
    plain(job, shadow=True)


def test_shadow_mode_measures_and_changes_nothing(play, client, workload):
    assert favourite(play(plain)[0]) == "tree/simple"
    [before] = details(client, workload)
    assert set(pairs(play(shadow)[0])) == {"ring/simple"}
    [after] = details(client, workload)
    rewards = [d["sizes"][0]["actions"][0]["rewards"] for d in (before, after)]
    assert rewards[1] > rewards[0] + 5


def late_communicator(job):
    job.start()
    world, late = job.communicator(), None
    for step in job.steps(240):
        world("allreduce", MIB, FAST_TREE)
        if step == 20 + 10 * job.rank:
            late = job.communicator(2)
        if step > 50:
            late("allreduce", 64 * MIB, FAST_TREE)


def test_a_communicator_that_appears_late_is_tuned_once_all_its_ranks_have_it(play):
    first = play(late_communicator)[0]
    assert set(pairs(first, 2)[:8]) == {"ring/simple"}
    assert favourite(first, 2) == "tree/simple"


def uneven_masks(job):
    job.start()
    world = job.communicator()
    for _ in job.steps(200):
        world("allreduce", MIB, FAST_TREE | {"ring/ll128": 90} | ({"nvls/simple": 10} if job.rank != 2 else {}))
        world("allreduce", MIB + 8, FAST_TREE | {"nvls/simple": 10})


def test_only_pairs_offered_to_every_rank_and_call_are_allowed(play, client, workload):
    assert favourite(play(uneven_masks)[0]) == "tree/simple"
    assert set().union(*(mask for _, mask in allowed(client, workload))) == {"default", *FAST_TREE}


def grouped_and_vanishing(job):
    job.start()
    world = job.communicator()
    for step in job.steps(160):
        world("allreduce", MIB, FAST_TREE, copies=4)
        if step < 64:
            world("allgather", MIB, {"ring/simple": 900, "ring/ll": 300})


def test_grouped_calls_teach_nothing_and_what_did_not_run_is_not_applied(play, client, workload):
    play(grouped_and_vanishing)
    [summary] = client.workloads(workload.name)
    log = client.lookup(summary["id"], limit=1024)
    assert {entry["collective"] for entry in log} == {"allgather"}
    assert log[0]["outcome"] == "not_applied"
    assert all(entry["outcome"] or entry["time_us"] for entry in log)
    assert any(entry["time_us"] for entry in log)


def short_of_memory(job):
    job.start()
    world = job.communicator()
    for step in job.steps(280):
        pytorch.free_bytes = lambda step=step: 2**28 if job.rank == 2 and step < 80 else 2**33
        world("allreduce", MIB, FAST_TREE | {"nvls/simple": 500, "nvls_tree/simple": 600})


def test_new_algorithms_wait_for_spare_memory_on_every_rank_and_come_one_at_a_time(play, client, workload):
    ran = pairs(play(short_of_memory)[0])
    assert {pair.split("/")[0] for pair in ran[:88]} == {"ring"}
    assert "tree/simple" in ran
    [summary] = client.workloads(workload.name)
    connected = {"default", "ring"}
    for entry in reversed(client.lookup(summary["id"], limit=1024)):
        assert len({action.split("/")[0] for action in entry["allowed"]} - connected) <= 1
        connected.add(entry["action"].split("/")[0])


def graphs(job):
    graph = torch.cuda.CUDAGraph
    graph.capture_begin = graph.capture_end = lambda _: None  # There is no GPU to capture on.
    job.start()
    captures, eager = job.communicator(tuner=4, profiler=4), job.communicator(2, tuner=4, profiler=4)
    for step in job.steps(240):
        eager("allreduce", 64 * MIB, FAST_TREE)
        if step == 162:
            graph.capture_begin(token := SimpleNamespace())
            job.result.notes["captured"] = captures("allreduce", MIB, FAST_TREE, captured=True), job.host.mask & 64
            graph.capture_end(token)
        captures("allreduce", MIB, FAST_TREE)
        job.result.notes["sampled"] = step >= 162 and (job.result.notes["sampled"] or job.host.mask & 64)


def test_a_capture_bakes_in_neither_a_forced_action_nor_profiling(play):
    first = play(graphs)[0]
    assert "tree/simple" in pairs(first)[150:162]
    assert first.notes["captured"] == ("ring/simple", 0)
    assert set(pairs(first)[162:]) == {"ring/simple"}
    assert set(pairs(first, 2)[176:]) == {"tree/simple"}
    assert not first.notes["sampled"]
    assert sum("captured in a CUDA graph" in line for line in first.log) == 1
    assert sum("no longer measuring" in line for line in first.log) == 1


def fp8_on_twelve_ranks(job):
    job.start()
    members = [rank for rank in range(4) for _ in range(3)]
    own = [job.communicator(1, members, 3 * job.rank + i, tuner=4, profiler=4) for i in range(3)]
    for _ in job.steps(120):
        for run in own:
            run("allreduce", MIB, {"tree/ll": 500, "tree/simple": 300, "ring/simple": 100}, datatype="ncclFloat8e4m3")
            run("allgather", 12 * MIB, {"ring/simple": 500, "ring/ll": 100}, datatype="Unknown")


def test_ring_is_never_offered_for_fp8_reductions_above_eight_ranks(play, client, workload):
    play(fp8_on_twelve_ranks)
    masks = allowed(client, workload)
    assert {(collective, any("ring" in action for action in mask)) for collective, mask in masks} == {
        ("allreduce", False),
        ("allgather", True),
    }


def overlap_suffers(job):
    job.start()
    world = job.communicator()
    for step in job.steps(400):
        job.clock += 0.02 * (job.settings.cause == world("allreduce", MIB, FAST_TREE))
        job.clock += 0.02 * (job.settings.cause == "longer sequences" and step > 160)


def test_a_faster_collective_that_slows_the_step_is_reverted(play):
    first = play(overlap_suffers, cause="tree/simple")[0]
    assert pairs(first)[-200:].count("tree/simple") < 80
    assert any("slower when tuned" in line for line in first.log)


def test_a_job_that_slows_by_itself_stays_tuned(play):
    first = play(overlap_suffers, cause="longer sequences")[0]
    assert pairs(first)[-200:].count("tree/simple") > 160
    assert not any("slower when tuned" in line for line in first.log)


def own_timetable(job):
    job.start(epoch_steps=None)
    world, sampled = job.communicator(), 0
    for _ in job.steps(408):
        world("allreduce", MIB, FAST_TREE)
        sampled += bool(job.host.mask & 64)
    job.result.notes["sampled"] = sampled


def test_by_default_epochs_last_seconds_and_few_steps_are_profiled(play):
    first = play(own_timetable)[0]
    assert 2 <= int(first.log[-1].split()[0]) <= 9
    assert 0 < first.notes["sampled"] < 41

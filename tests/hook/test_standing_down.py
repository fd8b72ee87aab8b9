import os
import subprocess
import sys
from datetime import timedelta

import pytest

from nccl_tuner import UnavailableError
from nccl_tuner.plugin import library_path
from tests.hook.results import FAST_TREE, pairs
from tests.plugin.host import compile_c
from tests.support import MIB

torch = pytest.importorskip("torch")

from nccl_tuner.torch import training, vote  # noqa: E402


def unbuilt():
    raise UnavailableError("the NCCL plugin was not built")


def one_rank_objects(job):
    settings = job.settings
    if job.rank == 2:
        os.environ.update(settings.env)
        torch.use_deterministic_algorithms(settings.cause == "algorithms")
        torch.backends.cudnn.deterministic = settings.cause == "cudnn"
        training.Plugin = unbuilt if settings.cause == "unbuilt" else training.Plugin
    if settings.cause == "late":
        job.init_process_group()
        job.init_process_group = lambda: None
    job.start(shadow=job.rank == 2 and settings.cause == "shadow")
    for _ in job.steps(9):
        pass


def stood_down(results, reason):
    [line] = [line for result in results for line in result.log if "epochs," not in line and "end of epoch" not in line]
    assert line.startswith("standing down: on rank ")
    assert reason in line
    assert not any(result.notes["active"] for result in results)


@pytest.mark.parametrize(
    ("env", "cause", "reason"),
    [
        ({"NCCL_ALGO": "Ring"}, None, "rank 2, NCCL_ALGO is set"),
        ({"NCCL_PROTO": "^LL"}, None, "rank 2, NCCL_PROTO is set"),
        ({"NCCL_TUNER_PLUGIN": "ofi"}, None, "NCCL_TUNER_PLUGIN is set to 'ofi'"),
        ({"NCCL_PROFILER_PLUGIN": "inspector"}, None, "NCCL_PROFILER_PLUGIN is set"),
        ({"NCCL_TUNER_CONFIG_FILE": "table.conf"}, None, "names a fixed table"),
        ({}, "algorithms", "rank 2, determinism is on"),
        ({}, "cudnn", "rank 2, determinism is on"),
        ({}, "unbuilt", "rank 2, the NCCL plugin was not built"),
        ({}, "shadow", "shadow=True, but on rank 0 it has shadow=False"),
        ({}, "late", "created after the process group"),
    ],
)
def test_if_one_rank_objects_none_loads_the_plugin_and_the_reason_is_given_once(play, env, cause, reason):
    results = play(one_rank_objects, env=env, cause=cause)
    stood_down(results, reason)
    assert [result.notes["plugin"] for result in results] == [None, None, env.get("NCCL_TUNER_PLUGIN"), None]


def test_settings_in_nccl_conf_count(play, tmp_path):
    (tmp_path / "nccl.conf").write_text("#NCCL_ALGO=Tree\nNCCL_DEBUG=WARN\nNCCL_PROTO=Simple\n")
    stood_down(play(one_rank_objects, env={"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")}, cause=None), "NCCL_PROTO")


def test_a_tuner_in_the_network_plugin_is_kept_unless_the_user_names_ours(play, tmp_path):
    (tmp_path / "net.c").write_text("void *ncclTunerPlugin_v3[4];")
    env = {"NCCL_NET_PLUGIN": f"absent,{compile_c(tmp_path / 'net.so', '-shared', tmp_path / 'net.c')}"}
    stood_down(play(one_rank_objects, env=env, cause=None), "net.so has its own tuner")
    results = play(one_rank_objects, env=env | {"NCCL_TUNER_PLUGIN": str(library_path())}, cause=None)
    assert all(result.notes["active"] for result in results)


def nccl_lacks_the_plugin(job):
    job.start()
    world = job.communicator(**{"tuner": 0} if job.rank == 1 else {})
    for _ in job.steps(60):
        world("allreduce", MIB, FAST_TREE)


def test_if_nccl_on_one_rank_does_not_load_the_plugin_nothing_is_forced(play):
    results = play(nccl_lacks_the_plugin)
    stood_down(results, "rank 1, NCCL has not loaded the plugin")
    assert set(pairs(results[0])) == {"ring/simple"}


def determinism_comes_late(job):
    job.start()
    world = job.communicator()
    for step in job.steps(220):
        torch.backends.cudnn.deterministic = job.rank == 3 and step >= 160
        world("allreduce", MIB, FAST_TREE)


def test_determinism_turned_on_in_mid_run_returns_all_ranks_to_default_at_the_next_epoch(play):
    results = play(determinism_comes_late)
    stood_down(results, "rank 3, determinism is on")
    assert "tree/simple" in pairs(results[0])[140:160]
    assert set(pairs(results[0])[169:]) == {"ring/simple"}


def dies_while_the_others_wait(job):
    if job.rank == 2:
        os._exit(1)
    vote.TIMEOUT = timedelta(seconds=1)
    job.hook = training.Hook("restarted")


def restarted(job):
    job.start()


def test_ranks_agree_after_a_restart_on_a_store_that_an_earlier_attempt_left_half_written(play):
    assert "could not find each other" in play(dies_while_the_others_wait)[0].log[0]
    assert all(result.notes["active"] for result in play(restarted))


def test_a_script_run_without_a_launcher_trains_untuned():
    script = "from nccl_tuner import Hook\nwith Hook('alone') as hook: hook.step(); print(hook.active)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "False\n")
    assert "nccl-tuner: standing down: the ranks could not find each other" in done.stderr

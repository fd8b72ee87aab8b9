"""Two ranks share one GPU, each posing as a node of its own. This shows correctness, and says nothing of speed."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import MIB, ROOT, torchrun

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

from nccl_tuner import Hook  # noqa: E402
from nccl_tuner.context import locate  # noqa: E402
from nccl_tuner.plugin.live import Plugin  # noqa: E402
from nccl_tuner.torch.objections import OLDEST_NCCL, VARIABLES  # noqa: E402

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.nccl.version() < OLDEST_NCCL, reason="needs a GPU and NCCL 2.28.3"
)


def collectives():
    """One of each tuned collective, at a MiB, with its result checked."""
    whole, half = (torch.ones(MIB // 4 // parts, device="cuda") for parts in (1, 2))
    dist.all_reduce(whole)
    dist.reduce_scatter_tensor(half, whole)
    dist.all_gather_into_tensor(whole, half)
    assert whole.eq(4).all().item()


def every_offered_pair():
    plugin = Plugin()
    plugin.go_live()
    os.environ.update(dict.fromkeys(VARIABLES.values(), str(plugin.path)))
    dist.init_process_group("nccl")
    collectives()
    [communicator] = plugin.communicators()
    wanted = [(cell, pair) for cell, pairs in sorted(communicator.offered.items()) for pair in sorted(pairs)]
    samples = []
    for epoch, (cell, pair) in enumerate(wanted, 1):
        plugin.install(communicator.serial, epoch, range(2**63), {cell: pair})
        plugin.sample(True)
        for _ in range(4):
            collectives()
        samples += plugin.samples()
    for epoch, (cell, pair) in enumerate(wanted, 1):
        ran = {s.action for s in samples if s.epoch == epoch and (s.collective, locate(s.size_bytes)[0]) == cell}
        assert ran == {pair}, (cell, pair, ran)
    print(json.dumps([f"{collective} {pair}" for (collective, _), pair in wanted]))


def hooked(name, url):
    with Hook(name, url=url, epoch_steps=8) as hook:
        dist.init_process_group("nccl")
        for _ in range(240):
            collectives()
            hook.step()
        assert hook.active


def launch(*arguments):
    command, env = torchrun(2, "-m", "tests.hook.test_real_nccl", *arguments)
    env |= {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_profiler_confirms_that_each_installed_action_ran():
    printed = launch("every_offered_pair")
    for confirmed in ("allreduce tree/ll", "allreduce ring/simple", "allgather ring/ll", "reducescatter ring/simple"):
        assert f'"{confirmed}"' in printed


def test_the_hook_measures_forced_actions(url, client, workload):
    launch("hooked", workload.name, url)
    [summary] = client.workloads(workload.name)
    assert {"gpu", "nccl"} < summary["fingerprint"].keys()
    assert any(entry["time_us"] and entry["action"] != "default" for entry in client.lookup(summary["id"]))


if __name__ == "__main__":
    os.environ["NCCL_HOSTID"] = f"node-{os.environ['RANK']}"
    torch.cuda.set_device(0)
    globals()[sys.argv[1]](*sys.argv[2:])
    dist.destroy_process_group()

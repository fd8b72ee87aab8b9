import math
import os
from pathlib import Path

import pytest

from nccl_tuner import Action, Collective
from nccl_tuner.context import locate
from nccl_tuner.plugin import live
from tests.plugin.host import TIMES, costs_of
from tests.support import MIB

CELL = (Collective.ALLREDUCE, 20)
TREE = {CELL: Action.TREE_SIMPLE}
FOR_GOOD = range(2**63)


@pytest.fixture
def host(load):
    return load()


@pytest.fixture
def plugin(host, monkeypatch):
    monkeypatch.setattr(live, "library_path", lambda: Path(os.environ["NCCL_TUNER_PLUGIN"]))
    plugin = live.Plugin()
    plugin.go_live()
    return plugin


@pytest.fixture(params=[(4, 4), (5, 5), (6, 5)], ids=["nccl-2.27", "nccl-2.28", "nccl-2.30"])
def comm(request, host, plugin):
    return host.create(id_=2**64 - 5, rank=3, tuner=request.param[0], profiler=request.param[1])


def install(plugin, table, calls=FOR_GOOD, epoch=1):
    plugin.install(plugin.communicators()[0].serial, epoch, calls, table)


def test_it_reports_the_sizes_seen_and_the_pairs_that_all_their_calls_offered(plugin, comm):
    comm.run("allreduce", MIB)
    comm.run("allreduce", MIB + 4096, {"ring/simple": 1, "tree/ll": 1, "nvls/simple": 1})
    comm.run("allgather", 64 * MIB, {"ring/ll128": 1})
    comm.choose("allreduce", MIB, costs_of([]))
    comm.choose("allreduce", 8, pipe_ops=0)
    [seen] = plugin.communicators()
    assert (seen.id, seen.nodes, seen.ranks, seen.rank, seen.calls) == (2**64 - 5, 2, 16, 3, 3)
    assert seen.offered == {CELL: {"ring/simple", "tree/ll"}, ("allgather", 26): {"ring/ll128"}}
    assert seen.connected == {"ring"}


def test_c_and_python_put_every_size_in_the_same_bucket(host, plugin):
    edges = [math.isqrt(4**power // 2) + side for power in range(1, 41) for side in (0, 1)]
    for size in [1, 2**40, *edges]:
        comm = host.create()
        comm.choose("allreduce", size)
        assert list(plugin.communicators()[0].offered) == [("allreduce", locate(size)[0])]
        comm.destroy()
    assert plugin.communicators() == []


def test_a_table_governs_exactly_the_calls_of_its_lease(plugin, comm):
    install(plugin, TREE, range(2, 100))
    ran = [comm.run("allreduce", MIB) for _ in range(4)]
    install(plugin, {CELL: Action.RING_LL}, range(5, 7))
    ran += [comm.run("allreduce", MIB) for _ in range(4)]
    assert ran == ["ring/simple"] * 2 + ["tree/simple"] * 3 + ["ring/ll"] * 2 + ["ring/simple"]


def test_a_table_never_forces_what_nccl_withholds_nor_sets_channels(plugin, comm):
    install(plugin, {CELL: Action.TREE_LL128, (Collective.ALLREDUCE, 21): Action.TREE_LL})
    assert comm.choose("allreduce", MIB) == ("ring/simple", 0)
    assert comm.choose("allreduce", 2 * MIB) == ("tree/ll", 0)


def test_communicators_of_one_shape_keep_their_own_tables(host, plugin):
    comms = [host.create(id_=id_, tuner=4, profiler=4) for id_ in range(40)]
    [serial] = [c.serial for c in plugin.communicators() if c.id == 17]
    plugin.install(serial, 1, FOR_GOOD, TREE)
    assert [i for i, comm in enumerate(comms) if comm.run("allreduce", MIB) == "tree/simple"] == [17]


@pytest.mark.parametrize("half", ["tuner", "profiler"])
def test_a_communicator_with_half_the_plugin_is_not_reported(host, plugin, half):
    assert host.create(**{half: 0}).run("allreduce", MIB) == "ring/simple"
    assert plugin.communicators() == []


def test_a_sample_has_the_gpu_time_and_the_pair_that_ran_but_not_an_algorithms_first_use(host, plugin, comm):
    comm.run("allreduce", MIB)
    assert (plugin.samples(), host.mask & 64) == ([], 0)
    plugin.sample(True)
    comm.run("reducescatter", 32 * MIB, datatype="ncclBfloat16")
    comm.run("allgather", 4096, datatype="Unknown")
    install(plugin, TREE, epoch=9)
    comm.run("allreduce", MIB)
    comm.run("allreduce", MIB, datatype="ncclInt64")
    for _ in range(2):
        comm.run("allreduce", 8, {"collnet_chain/simple": 31.5})
    assert [sample[1:] for sample in plugin.samples()] == [
        ("reducescatter", 0, 32 * MIB, "ring/simple", 0, 100),
        ("allgather", 0, 4096, "ring/simple", 0, 100),
        ("allreduce", 2, MIB, "tree/simple", 9, 50),
        ("allreduce", 4, 8, "collnet_chain/simple", 9, 31.5),
    ]
    assert plugin.samples() == []


def test_operations_that_share_a_kernel_are_not_sampled(plugin, comm):
    comm.run("allreduce", MIB)
    plugin.sample(True)
    comm.run("allreduce", MIB)
    comm.run("allreduce", MIB, copies=3)
    comm.run("allreduce", MIB, send_to=0)
    comm.run("allreduce", MIB)
    assert [sample.sequence for sample in plugin.samples()] == [1, 6]


def test_samples_are_bounded_per_cell_and_in_all(plugin, comm):
    plugin.sample(True)
    for _ in range(100):
        comm.run("allreduce", MIB)
    assert len(plugin.samples()) == 16
    for _ in range(5000):
        plugin.sample(True)
        comm.run("allreduce", MIB)
    sequences = [sample.sequence for sample in plugin.samples()]
    assert 1000 < len(sequences) <= 4096
    assert max(sequences) == 5099


def test_a_capture_that_python_announces_runs_default_and_is_not_profiled(host, plugin, comm):
    install(plugin, TREE)
    plugin.sample(True)
    plugin.capture(1)
    assert not host.mask & 64
    assert comm.run("allreduce", MIB, captured=True) == "ring/simple"
    plugin.capture(-1)
    assert [comm.run("allreduce", MIB) for _ in range(3)] == ["ring/simple"] * 3
    assert plugin.communicators()[0].captured
    assert plugin.samples() == []


@pytest.mark.parametrize("how", [{"send_to": 3}, {"captured": True}])
def test_nothing_is_sampled_while_a_communicator_has_run_work_that_only_the_gpu_counts(host, plugin, how):
    comm, other = host.create(rank=3), host.create(id_=8)
    comm.run("allreduce", MIB, **how)
    plugin.sample(True)
    assert not host.mask & 64
    comm.destroy()
    plugin.sample(True)
    assert host.mask & 64
    other.run("allreduce", MIB, **how | {"send_to": 0})
    assert not host.mask & 64


def test_from_profiler_v5_captures_and_fp8_need_no_help_from_python(host, plugin):
    comm = host.create()
    install(plugin, {CELL: Action.RING_LL, (Collective.ALLREDUCE, 21): Action.TREE_LL})
    assert comm.run("allreduce", MIB) == "ring/ll"
    assert comm.run("allreduce", MIB, {"tree/simple": 1, **TIMES}, datatype="ncclFloat8e4m3") == "tree/simple"
    assert comm.run("allreduce", 2 * MIB) == "tree/ll"
    assert comm.run("allreduce", 2 * MIB, captured=True) == "ring/simple"


def test_the_rhythm_tells_apart_ranks_whose_counts_differed_at_any_step(host, plugin):
    comms = [host.create(rank=rank) for rank in range(3)]
    for calls in ([1, 1, 2], [2, 2, 1]):
        for comm, count in zip(comms, calls, strict=True):
            for _ in range(count):
                comm.run("allreduce", MIB)
        plugin.step()
    first, second, third = sorted(plugin.communicators(), key=lambda c: c.rank)
    assert first.calls == third.calls
    assert first.rhythm == second.rhythm != third.rhythm

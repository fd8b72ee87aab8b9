import os
import random
from pathlib import Path

import pytest

from tests.plugin.host import COLLECTIVES, PAIRS, costs_of
from tests.support import MIB, cli

ROW = "allreduce,1024,4096,tree,simple,0,2,16"
DEFAULT = ("ring/simple", 0)


@pytest.mark.parametrize("version", [4, 5, 6])
def test_a_row_governs_its_collective_sizes_and_shape_only(load, version):
    host = load(ROW)
    comm = host.create(tuner=version)
    assert [comm.choose("allreduce", size)[0] for size in (1023, 1024, 4096, 4097)] == [
        *("ring/simple", "tree/simple", "tree/simple", "ring/simple")
    ]
    assert comm.choose("allgather", 2048) == DEFAULT
    assert host.create(tuner=version, ranks=8).choose("allreduce", 2048) == DEFAULT
    assert host.create(tuner=version, nodes=4).choose("allreduce", 2048) == DEFAULT


def test_with_no_file_and_no_hook_the_plugin_does_nothing(load):
    host = load()
    assert host.create().run("allreduce", MIB) == "ring/simple"
    assert host.mask == 0


@pytest.mark.parametrize("unavailable", [-1, -1024, float("nan")])
def test_an_unavailable_pair_is_passed_over_for_the_next_row(load, unavailable):
    comm = load("allreduce,0,-1,tree,ll128,8,-1,-1\nallreduce,0,-1,ring,ll,-1,-1,-1").create()
    costs = costs_of(["ring/simple", "ring/ll"])
    costs[PAIRS.index("tree/ll128")] = unavailable
    assert comm.choose("allreduce", 2**63, costs) == ("ring/ll", 0)
    assert comm.choose("allreduce", 1, costs_of([])) == (None, 0)


def test_the_index_agrees_with_reading_the_rows_in_order(load):
    rng = random.Random(0)
    rows = [
        (rng.choice(COLLECTIVES[3:]), low, low + rng.randrange(60), rng.choice(PAIRS), rng.choice([-1, 0, 4]), pipe_ops)
        for low, pipe_ops in ((rng.randrange(1000), rng.choice([-1, -1, 1, 2])) for _ in range(200))
    ]
    lines = [f"{c},{low},{high},{pair.replace('/', ',')},{n},-1,-1,{ops}" for c, low, high, pair, n, ops in rows]
    comm = load("\n".join(lines)).create()
    for size in range(1100):
        offered, ops = rng.sample(PAIRS, 10), rng.choice([1, 2])
        matches = (
            (pair, max(channels, 0))
            for collective, low, high, pair, channels, pipe_ops in rows
            if collective == "allreduce" and low <= size <= high and pair in offered and pipe_ops in (-1, ops)
        )
        assert comm.choose("allreduce", size, costs_of(offered), ops) == next(matches, (offered[0], 0))


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff# made by hand\r\n\r\n{ROW}\r\n",
        f"# old line ends\r{ROW}\r",
        f"  # {'long ' * 200}\n{ROW}  # why",
        "AllReduce , 1024,\t4096 , TREE , Simple , -1 , -1 , -1 , -1 , -1\n",
        f"collective_type,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks\n{ROW},,\n,,,,,,,\n",
        '"all_reduce","1024","4096","tree","simple","0","2","16"',
    ],
)
def test_files_as_people_save_them(load, text):
    assert load(text).create().choose("allreduce", 2048) == ("tree/simple", 0)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("allreduce,1024,4096,tree,simple,0,2", "8 to 10 fields"),
        (ROW.replace(",", ";"), "with commas between"),
        (ROW + ",-1,-1,3", "more than 10"),
        (ROW + ",-1,1", "regBuff must be -1"),
        (ROW + ",-1,0", "regBuff must be -1"),
        (ROW.replace(",0,", ",,") + ",-1", "a field is empty"),
        (ROW.replace("allreduce", "alltoall"), "the collective must be"),
        (ROW.replace("tree", "three"), "the algorithm must be"),
        (ROW.replace("simple", "ll12"), "the protocol must be"),
        (ROW.replace("1024", "1K"), "min_bytes must be"),
        (ROW.replace("4096", "4.1E+03"), "max_bytes must be"),
        (ROW.replace("4096", "9" * 20), "max_bytes must be"),
        (ROW.replace("4096", "5"), "min_bytes is over"),
        (ROW.replace(",0,", ",128,"), "channels must be"),
        (ROW.replace("16", "-2"), "ranks must be"),
    ],
)
def test_a_bad_row_fails_init_with_its_line_and_reason(load, capfd, line, reason):
    host = load(f"# a comment\r\n{ROW}\n{line}\n{ROW}\n")
    assert host.create() is None
    assert host.create(tuner=4) is None
    for message in (host.logged, capfd.readouterr().err):
        assert "table.conf: line 3: " in message
        assert reason in message


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (ROW.encode("utf-16"), "not UTF-8"),
        (b"#" * (4 * MIB + 1), "limit of 4 MiB"),
        (f"{ROW}\n" * 10_001, "limit of 10000 rows"),
        (None, "No such file"),
    ],
    ids=["empty", "utf-16", "large", "long", "missing"],
)
def test_a_file_that_cannot_be_read_fails_init(load, content, reason):
    host = load(content or b"")
    if content is None:
        Path(os.environ["NCCL_TUNER_CONFIG_FILE"]).unlink()
    assert host.create() is None
    assert host.logged.startswith("WARN")
    assert reason in host.logged


def test_the_file_is_read_once_even_if_nccl_unloads_the_plugin(load):
    host = load(ROW)
    host.create().destroy()
    first = host.logged
    Path(os.environ["NCCL_TUNER_CONFIG_FILE"]).write_text(ROW.replace("simple", "ll"))
    assert host.create().choose("allreduce", 2048) == ("tree/simple", 0)
    assert host.logged == first

    other = load(ROW.replace("simple", "ll"))
    other.create()
    assert first.split("hash ")[1] != other.logged.split("hash ")[1]


def test_plugin_path_prints_a_library_that_nccl_can_open(load):
    host = load(ROW)
    printed = cli("plugin-path").stdout.strip()
    assert Path(printed).read_bytes() == Path(os.environ["NCCL_TUNER_PLUGIN"]).read_bytes()
    assert host.create().choose("allreduce", 2048) == ("tree/simple", 0)

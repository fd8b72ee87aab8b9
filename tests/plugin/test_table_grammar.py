"""One suite of cases for both readers of the fixed table: the plugin's, in C, and `nccl_tuner.table`."""

import random
import subprocess
from dataclasses import replace

import pytest

from nccl_tuner import Action, Algorithm, Collective, InvalidInputError, Protocol, vocabulary
from nccl_tuner.table import Row, format_row, read_table
from tests.plugin.host import ALGORITHMS, COLLECTIVES, HERE, PAIRS, PROTOCOLS, compile_c
from tests.support import MIB, ROOT

LINE = "allreduce,1024,4096,tree,simple,0,2,16"
ROW = Row(Collective.ALLREDUCE, 1024, 4096, Action.TREE_SIMPLE, nodes=2, ranks=16)
COLUMNS = ("collective", "min_bytes", "max_bytes", "algorithm", "protocol", "channels", "nodes", "ranks")
MAX_UINT64 = 2**64 - 1


def line_with(**changes):
    fields = dict(zip(COLUMNS, LINE.split(","), strict=True)) | changes
    return ",".join(map(str, fields.values()))


def row_from_numbers(line):
    collective, min_bytes, max_bytes, algorithm, protocol, channels, nodes, ranks, pipe_ops = map(int, line.split())
    return Row(
        collective=Collective(COLLECTIVES[collective]),
        min_bytes=min_bytes,
        max_bytes=None if max_bytes == MAX_UINT64 else max_bytes,
        action=Action(f"{ALGORITHMS[algorithm]}/{PROTOCOLS[protocol]}"),
        channels=max(channels, 0),
        nodes=None if nodes == -1 else nodes,
        ranks=None if ranks == -1 else ranks,
        pipe_ops=None if pipe_ops == -1 else pipe_ops,
    )


@pytest.fixture(scope="module")
def read_in_c(tmp_path_factory):
    plugin = ROOT / "tuner" / "nccl_tuner" / "plugin"
    program = tmp_path_factory.mktemp("reader") / "print_rows"
    compile_c(program, f"-I{plugin}", HERE / "print_rows.c", plugin / "file.c")

    def read_in_c(path):
        done = subprocess.run([program], env={"NCCL_TUNER_CONFIG_FILE": path}, capture_output=True, text=True)
        if done.returncode:
            raise InvalidInputError(done.stderr)
        return [row_from_numbers(line) for line in done.stdout.splitlines()]

    return read_in_c


@pytest.fixture(params=["c", "python"])
def reader(request, read_in_c):
    return read_in_c if request.param == "c" else read_table


@pytest.fixture
def read(reader, tmp_path):
    def read(content):
        path = tmp_path / "table.conf"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        LINE,
        f"\ufeff{LINE}\r\n",
        f"# old line ends\r\r{LINE}\r",
        f"  # {'long ' * 200}\n{LINE}  # why, and more",
        f"# caf\xe9 \x85 \x0c in Latin-1\n{LINE}".encode("latin-1"),
        f"# not a line end: \u2028 x\n{LINE}",
        "allreduce , 1024,\t4096 , tree , simple , -1 , 2 , 16 , -1 , -1\n",
        f"Collective_type,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks\n{LINE}",
        f"{LINE},,,,,,\n,,,,,,,\n",
        '"allreduce","1024"," 4096 ","tree","simple","0","2","16",""',
        pytest.param(line_with(min_bytes="0" * 5000 + "1024"), id="leading zeros"),
        pytest.param(LINE.ljust(4 * MIB), id="largest"),
    ],
)
def test_a_row_is_read_however_it_was_saved(read, content):
    assert read(content) == [ROW]


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        (line_with(max_bytes=-1, nodes=-1, ranks=-1), {"max_bytes": None, "nodes": None, "ranks": None}),
        (line_with(min_bytes=0, max_bytes=0), {"min_bytes": 0, "max_bytes": 0}),
        (line_with(min_bytes=MAX_UINT64, max_bytes=-1), {"min_bytes": MAX_UINT64, "max_bytes": None}),
        (line_with(channels=64), {"channels": 64}),
        (line_with(nodes=0, ranks=2**31 - 1), {"nodes": 0, "ranks": 2**31 - 1}),
        (line_with(pipe_ops=3), {"pipe_ops": 3}),
    ],
)
def test_numbers_are_read_up_to_their_limits(read, line, changes):
    assert read(line) == [replace(ROW, **changes)]


def test_a_table_may_have_no_rows_or_ten_thousand(read):
    assert read("# Nothing beats NCCL's own choice.\n") == []
    assert read(f"{LINE}\n" * 10_000) == [ROW] * 10_000


@pytest.mark.parametrize(
    "spell",
    [str, str.upper, lambda name: name.title().replace("_", ""), lambda name: f"_{'_'.join(name)}_"],
    ids=["ours", "upper", "nccl", "underscores"],
)
def test_every_name_is_read_in_any_case_and_with_any_underscores(read, spell):
    lines = []
    expected = []
    for collective in Collective:
        for algorithm in Algorithm:
            for protocol in Protocol:
                names = {"collective": spell(collective), "algorithm": spell(algorithm), "protocol": spell(protocol)}
                lines.append(line_with(**names))
                expected.append(replace(ROW, collective=collective, action=Action.of(algorithm, protocol)))
    assert read("\n".join(lines)) == expected


def test_collnet_is_collnet_direct(read):
    assert read(line_with(algorithm="CollNet")) == [replace(ROW, action=Action.COLLNET_DIRECT_SIMPLE)]


def test_the_vocabulary_has_nccls_numbers():
    assert vocabulary.COLLECTIVES_BY_NUMBER == COLLECTIVES
    assert vocabulary.ALGORITHMS_BY_NUMBER == ALGORITHMS
    assert vocabulary.PROTOCOLS_BY_NUMBER == PROTOCOLS


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("allreduce,1024,4096,tree,simple,0,2", "expected 8 to 10 fields with commas between"),
        ("collective,min_bytes", "expected 8 to 10 fields"),
        (LINE.replace(",", ";"), "expected 8 to 10 fields"),
        (f"{LINE},-1,-1,3", "more than 10 fields"),
        (f",{LINE}", "a field is empty"),
        (f"{LINE},,-1", "a field is empty"),
        (f"\ufeff{LINE}", "the collective must be"),
        (line_with(collective="all-reduce"), "the collective must be"),
        (line_with(collective="all reduce"), "the collective must be"),
        (line_with(collective="alltoall"), f"the collective must be {', '.join(COLLECTIVES[:-1])} or allreduce"),
        (line_with(algorithm="default"), f"the algorithm must be {', '.join(ALGORITHMS[:-1])} or pat"),
        (line_with(algorithm="nvls-tree"), "the algorithm must be"),
        (line_with(algorithm="trees"), "the algorithm must be"),
        (line_with(algorithm="_"), "the algorithm must be"),
        (line_with(protocol="ll12"), "the protocol must be ll, ll128 or simple"),
        (line_with(protocol="simple\xa0"), "the protocol must be"),
        (line_with(min_bytes=-1), "min_bytes must be a whole number"),
        (line_with(min_bytes="1K"), "min_bytes must be"),
        (line_with(min_bytes="+1"), "min_bytes must be"),
        (line_with(min_bytes="1_024"), "min_bytes must be"),
        (line_with(min_bytes="１"), "min_bytes must be"),
        (line_with(min_bytes=4097), "min_bytes is over max_bytes"),
        (line_with(max_bytes="4.1E+03"), "max_bytes must be a whole number or -1"),
        (line_with(max_bytes=MAX_UINT64 + 1), "max_bytes must be"),
        pytest.param(line_with(max_bytes="9" * 5000), "max_bytes must be", id="thousands of digits"),
        (line_with(channels=65), "channels must be from -1 to 64"),
        (line_with(nodes=2**31), "nodes must be"),
        (line_with(ranks=-2), "ranks must be"),
        (line_with(ranks="-01"), "ranks must be"),
        (line_with(pipe_ops="any"), "pipe_ops must be"),
        (line_with(pipe_ops=-1, regBuff=0), "regBuff must be -1"),
    ],
)
def test_a_bad_row_is_refused_with_its_line_and_reason(read, line, reason):
    with pytest.raises(InvalidInputError, match=f"table.conf: line 4: {reason}"):
        read(f"# a comment\r\n\r{LINE}\n{line}\n{LINE}\n")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        pytest.param("", "the file is empty", id="empty"),
        pytest.param(LINE.encode("utf-16"), "not UTF-8 text", id="utf-16"),
        pytest.param(LINE.ljust(4 * MIB + 1), "over the limit of 4 MiB", id="large"),
        pytest.param(f"{LINE}\n" * 10_001, "line 10001: over the limit of 10000 rows", id="long"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(read, content, reason):
    with pytest.raises(InvalidInputError, match=f"table.conf: {reason}"):
        read(content)


def test_a_path_that_is_no_file_is_refused(reader, tmp_path):
    with pytest.raises(InvalidInputError, match="missing: No such file"):
        reader(tmp_path / "missing")
    with pytest.raises(InvalidInputError, match="Is a directory"):
        reader(tmp_path)


def test_written_rows_are_read_back(read):
    rows = [replace(ROW, action=Action(pair)) for pair in PAIRS]
    rows.append(Row(Collective.REDUCE, 0, None, Action.RING_LL, channels=8, pipe_ops=2))
    assert format_row(ROW) == LINE
    assert read("\n".join(map(format_row, rows))) == rows


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"action": Action.DEFAULT}, "cannot name default"), ({"min_bytes": 4097}, "min_bytes is over")],
)
def test_a_row_that_the_plugin_would_refuse_is_not_written(changes, reason):
    with pytest.raises(InvalidInputError, match=reason):
        format_row(replace(ROW, **changes))


def test_the_readers_agree_word_for_word_on_mangled_tables(read_in_c, tmp_path):
    def outcome(reader):
        try:
            return reader(path)
        except InvalidInputError as error:
            return str(error)

    path = tmp_path / "table.conf"
    rng = random.Random(0)
    accepted = 0
    for _ in range(500):
        content = bytearray(f"\ufeff# c\r\n{LINE}\nReduce,0,-1,CollNet,LL128,8,-1,-1,1,-1\n".encode())
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(content))
            end = start + rng.randint(0, 1)
            content[start:end] = rng.choices(b',"#_- \t\r\n\x0b\xff019xL', k=rng.randint(0, 2))
        path.write_bytes(content)
        in_python = outcome(read_table)
        assert in_python == outcome(read_in_c), content
        accepted += isinstance(in_python, list)
    assert 50 < accepted < 450

import contextlib
import json
import re
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nccl_tuner import Collective, InvalidInputError
from nccl_tuner_offline.formats import files, perf_text
from nccl_tuner_offline.formats.measured import read_files
from nccl_tuner_offline.formats.runs import Given
from nccl_tuner_offline.measurements import Label, label
from tests.offline.perf_logs import COLUMNS, DEBUG, TIMES, log, prefixed
from tests.support import SHARED

EXPECTED = [(size, time_us) for size, times in TIMES.items() for time_us in times]
DEFAULT = {"label": Label(), "collective": Collective.ALLREDUCE}
CHATTER = f"{DEBUG}Channel 00/24 : 0 1 2 3\n{DEBUG}  AllReduce | 10.4/ 43.6 | 21.5 128.8 32.4 0\n"
OLD = "size count type redop time algbw busbw error time algbw busbw error"

FORMS = {
    "today's": log(),
    "2019": log(OLD, "float     sum", program=None, wrong="2e-07"),
    "2019, no redop": log(OLD.replace("redop ", ""), "float", wrong="N/A"),
    "2017, in ms": log("bytes N type op time algbw busbw res time algbw busbw res", "float sum", unit=1e3),
    "a blank redop": log(lead="float             -1"),
    "timestamps": log(f"{COLUMNS} timestamp", end="  2026-03-01 10:00:01"),
    "per iteration": log(
        COLUMNS.replace("#wrong", "#wrong i_min i_max i_p99 i_cv%"), wrong="0  1.00  2.00  3.00  4.00"
    ),
    "srun -l": prefixed(log(between=CHATTER), " 12: "),
    "mpirun tags": prefixed(log(between="[1,0]<stdout>:"), "[1,0]<stdout>:"),
    "dated lines in colour": prefixed(log(), "2026-03-01T10:00:01.5Z \x1b[36m"),
    "debug glued to digits": log(between=CHATTER),
    "warnings in a row": log(between=f"\n[2026-03-01 10:00:01] {DEBUG[:-10]}misc/ibv.cc:94 NCCL WARN 4 5 6 7\n"),
    "bom and crlf": "\ufeff" + log().replace("\n", "\r\n"),
    "stray bytes": b"caf\xe9 \x00\n" + log().encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_era_and_mess_gives_the_same_times(read, form):
    measurements, notes = read(FORMS[form], **DEFAULT)
    assert [(m.size_bytes, round(m.time_us, 6)) for m in measurements] == EXPECTED
    assert ({m.shape for m in measurements}, notes) == ({("allreduce", 2, 4)}, [])


def setting(name, value):
    return log().replace("#\n", f"{DEBUG}{name} set by environment to {value}\n#\n", 1)


def ran(pair):
    choices = "".join(f"{DEBUG}AllReduce: {size} Bytes -> Algo {pair} channel{{Lo..Hi}}={{0..3}}\n" for size in TIMES)
    return log(program=None, end=f"\n{choices}")


@pytest.mark.parametrize(
    ("text", "flag", "expected", "action"),
    [
        (log(), label("tree", "ll"), "tree/ll", "tree/ll"),
        (log(), label("tree"), "tree/default", None),
        (setting("NCCL_ALGO", "Tree"), None, "tree/default", None),
        (setting("NCCL_ALGO", "NVLS"), Label(), "nvls/default", "nvls/simple"),
        (setting("NCCL_PROTO", "^LL,LL128"), None, "default/simple", None),
        (setting("NCCL_ALGO", "ring;allreduce:tree,nvls"), None, "nvls+tree/default", None),
        (setting("NCCL_ALGO", "allgather:ring"), None, "default", "default"),
        (setting("NCCL_MAX_NCHANNELS", "4."), Label(), "default, 4 channels", None),
        (ran("RING proto LL128"), None, "ring/ll128", "ring/ll128"),
        (ran("RING proto LL128"), Label(), "default", "default"),
        (ran("RING proto LL128"), label("ring"), "ring/default", "ring/ll128"),
        (ran("RING proto LL128"), label("tree", "ll"), "ring/ll128", "ring/ll128"),
        (ran("0 proto 2").replace("AllReduce: ", ""), None, "tree/simple", "tree/simple"),
        (log(f"{COLUMNS} algo proto nchannels", end="  TREE  LL  16"), None, "tree/ll", "tree/ll"),
    ],
    ids=lambda value: "" if len(str(value)) > 40 else str(value),
)
def test_the_action_comes_from_the_log_before_the_flag(read, text, flag, expected, action):
    measurements, _ = read(text, label=flag, collective=Collective.ALLREDUCE)
    assert {(str(m.label), m.action) for m in measurements} == {(expected, action)}


def test_runs_that_cannot_teach_are_named_and_the_rest_is_read(read):
    runs = [
        log(wrong="3"),
        log(OLD, "float sum").replace("0 OK", "2 FAILED"),
        log(program="alltoall_perf"),
        log(COLUMNS.replace("time", "cputime")),
        log().replace("agg iters: 1", "agg iters: 8"),
        log().partition("     9410")[0] + "host: Test NCCL failure\n",
        log(program="all_gather_perf", factor=0.75),
    ]
    measurements, notes = read("".join(runs), label=Label())
    assert [(m.run[:4], m.shape.collective) for m in measurements] == [("run6", "allreduce")] * 4 + [
        ("run7", "allgather")
    ] * 6
    causes = ["check failed", "check failed", "no choice", "CPU's", "grouped", "stops in the row for 1073741824"]
    assert [
        f"run {i}" in note and cause in note for i, (note, cause) in enumerate(zip(notes, causes, strict=True), 1)
    ] == [True] * 6
    assert len(read("".join(runs), label=Label(), runs={7}).measurements) == 6


def test_one_flag_for_two_runs_is_pointed_out(read):
    assert "taken for 2 runs" in read(log() * 2, label=Label()).notes[0]


def without(pattern):
    return re.sub(rf".*{pattern}.*\n", "", log())


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (log(program=None), {}, "give --collective, --action"),
        (without("Rank"), DEFAULT, "give --nodes, --ranks"),
        (without("Rank  1"), DEFAULT, "give --nodes, --ranks"),
        (without("Rank  3"), DEFAULT, "does not fit allreduce on 3 ranks"),
        (log(program=None, factor=0.75), DEFAULT, "does not fit allreduce"),
        (without("262144"), DEFAULT, "Avg bus bandwidth is"),
        (without("size count"), DEFAULT, "line 10: a row with no header"),
        (log().replace("    81.5 ", " "), DEFAULT, "1048576 bytes, on line 12, is damaged"),
        (log().replace("81.5", "815"), DEFAULT, "815 µs is not 12.87 GB/s"),
        (log(COLUMNS.replace("algbw", "rate")), DEFAULT, "cannot follow the columns"),
        (log().encode("utf-16"), DEFAULT, "not UTF-8"),
        ("hello\n", DEFAULT, "found no header"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_what_is_missing_or_damaged_is_named(read, text, flags, cause):
    with pytest.raises(InvalidInputError, match=f"sweep: .*{cause}"):
        read(text, **flags)


def test_a_file_past_the_limit_is_refused_unread(saved):
    with (path := saved("")).open("w") as file:
        file.truncate(files.MAX_LOG_BYTES + 1)
    with pytest.raises(InvalidInputError, match="limit of 4 GiB"):
        read_files([path])


def report(**changes):
    def placement(size, time_us):
        return {"time": time_us, "alg_bw": size / time_us / 1e3, "bus_bw": 1.5 * size / time_us / 1e3, "nwrong": None}

    results = [{"size": s, "out_of_place": placement(s, a), "in_place": placement(s, b)} for s, (a, b) in TIMES.items()]
    content = {
        "args": ["./build/all_reduce_perf", "--token=hunter2"],
        "env": ["API_KEY=hunter2", "NCCL_ALGO=Tree", "NCCL_PROTO=LL"],
        "config": {"nthreads": 1, "ngpus": 2, "devices": [{"hostname": "a"}, {"hostname": "b"}]},
        "results": results,
        "average_bus_bandwidth": {"bandwidith": fmean(r[p]["bus_bw"] for r in results for p in list(r)[1:])},
    }
    return json.dumps(content | changes)


def test_nccl_tests_json_says_everything_and_its_secrets_are_not_kept(read):
    reading = read(report())
    assert [(m.size_bytes, m.time_us) for m in reading.measurements] == EXPECTED
    assert {(m.shape, m.action) for m in reading.measurements} == {(("allreduce", 2, 4), "tree/ll")}
    assert "hunter2" not in repr(reading)
    assert read(report(env=[])).measurements[0].action == "default"
    for content, cause in (
        (report(out_of_bounds={"count": 2}), "data check failed"),
        (report(env=["NCCL_TUNER_CONFIG_FILE=x"]), "give --action"),
        (report(config={"nthreads": "hunter2"}), "config.nthreads"),
        (report()[:-40], "invalid JSON"),
    ):
        with pytest.raises(InvalidInputError, match=cause) as refusal:
            read(content)
        assert "hunter2" not in str(refusal.value)


def test_rccl_tests_csv_and_json(read):
    names = ["numCycle", "name", "nodes", "ranks", "ranksPerNode", "gpusPerRank", "size", "type", "redop", "inPlace"]
    names += ["time", "algBw", "busBw", "wrong"]
    rows = [
        [0, "AllReduce", 2, 2, 1, 2, size, "float", "sum", i, t, size / t / 1e3, 1.5 * size / t / 1e3, "0"]
        for size, times in TIMES.items()
        for i, t in enumerate(times)
    ]
    records = [dict(zip(names, row, strict=True)) for row in rows]
    header = ", ".join(names).lower().replace("name", "collective").replace("wrong", "#wrong") + "\n"
    body = "".join(", ".join(map(json.dumps, row)) + "\n" for row in rows)
    for content in (
        json.dumps(records),
        "\n".join(map(json.dumps, records)),
        header + body,
        header.replace("nodes, ", "") + body,
    ):
        measurements, _ = read(content, label=Label())
        assert [(m.shape, m.size_bytes, m.time_us) for m in measurements] == [
            (("allreduce", 2, 4), *e) for e in EXPECTED
        ]
    with pytest.raises(InvalidInputError, match="data check failed"):
        read(header + body.replace('"0"', '"17"', 1), label=Label())


@settings(max_examples=400)
@given(st.sampled_from([log(between=CHATTER), log(), report()]), st.data(), st.text(' \n#:.-e019"{[,', max_size=4))
def test_a_damaged_log_is_refused_or_noted_or_read_nearly_right(read, text, data, insert):
    start, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 60))
    with contextlib.suppress(InvalidInputError):
        measurements, notes = read(text[:start] + insert + text[start + length :], **DEFAULT)
        assert notes or len(measurements) == len(EXPECTED)
        assert all(m.time_us > 0 for m in measurements)


@pytest.mark.parametrize("path", sorted((SHARED / "logs").glob("*.log")), ids=lambda path: path.stem)
def test_other_peoples_logs_reproduce_their_averages_or_name_the_cause(path):
    with files.opened(path) as file:
        runs = list(perf_text.read_runs(files.lines(file)))
    averages = [float(value) for value in re.findall(r"Avg bus bandwidth *: *(\S+)", path.read_text())]
    assert [fmean(t.busbw for t in run.timings) for run in runs if not run.cut_short] == pytest.approx(
        averages, abs=0.006
    )
    collective = Collective.ALLGATHER if "allgather" in path.name else Collective.ALLREDUCE
    if causes := [
        c for name, c in (("srun", "check failed"), ("sci", "no choice"), ("unsupported", "stops")) if name in path.name
    ]:
        with pytest.raises(InvalidInputError, match=causes[0]):
            read_files([path], Given(collective, Label()))
    else:
        assert read_files([path], Given(collective, Label())).measurements

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nccl_tuner import Collective, InvalidInputError
from nccl_tuner_offline.measurements import label, medians, only

CLEAN = """\
dataset,collective,nodes,ranks,size_bytes,algorithm,protocol,channels,run,time_us
box,allreduce,1,4,1024,default,default,,a,12.5
box,allreduce,1,4,1024,ring,ll,,a,11.25
box,allreduce,1,4,1024,ring,ll,,b,11.75
box,allreduce,1,4,1024,ring,ll,,c,900.0
box,allreduce,1,4,1024,nvls,default,,a,30.0
box,allreduce,1,4,1048576,default,default,,a,1200.5
box,allreduce,1,4,1048576,ring,ll,,a,2400.25
box,allreduce,1,4,1048576,nvls,simple,,a,800.125
"""
TIMES = {
    "default": {1024: 12.5, 1048576: 1200.5},
    "ring/ll": {1024: 11.75, 1048576: 2400.25},
    "nvls/simple": {1024: 30.0, 1048576: 800.125},
}


SAVED_AS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "title and empty rows": "Sweep of 3 May,,,\n\n" + CLEAN + ",,,,,,,,,\n\n",
    "capitals and spaces": CLEAN.upper().replace(",", ", "),
    "columns reversed": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
    "thousands": CLEAN.replace("1048576", '"1,048,576"').replace("1200.5", '"1,200.5"'),
    "two files joined": CLEAN + CLEAN,
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_gives_the_median_times_however_it_was_saved(read, form):
    assert medians(read(SAVED_AS[form]).measurements) == TIMES


def test_runs_that_were_not_one_action_keep_their_labels_and_teach_nothing(read):
    extra = ["ring,default,", "default,ll,", "ring,ll,4", "nvls+pat+ring,simple,"]
    found = read(CLEAN + "".join(f"box,allreduce,1,4,1024,{row},a,1.0\n" for row in extra)).measurements
    assert medians(found) == TIMES
    assert list(medians(found, by_label=True))[4:] == [
        "ring/default",
        "default/ll",
        "ring/ll, 4 channels",
        "nvls+pat+ring/simple",
    ]


def test_the_input_of_nvidias_optimiser(read):
    header = "collective,size_bytes,algorithm,protocol,channels,nodes,ranks,pipeOps,regBuff,bandwidth_gbps,latency_us\n"
    [measurement] = read(header + "allgather,4096,ring,ll128,-1,2,16,-1,-1,0.2,21.5").measurements
    assert (measurement.shape, measurement.action, measurement.time_us) == (("allgather", 2, 16), "ring/ll128", 21.5)


def test_flags_supply_only_the_columns_that_are_missing(read):
    flags = {"collective": Collective.REDUCE, "label": label("ring", "ll"), "nodes": 1, "ranks": 2}
    [measurement] = read("ranks,size_bytes,time_us\n8,64,9.5", **flags).measurements
    assert (measurement.shape, measurement.action) == (("reduce", 1, 8), "ring/ll")
    with pytest.raises(InvalidInputError, match="give --collective, --nodes, --action"):
        read("ranks,size_bytes,time_us\n8,64,9.5")


def test_different_shapes_are_never_pooled(read):
    both = read(CLEAN + CLEAN.replace(",1,4,", ",1,8,").replace("12.5", "99")).measurements
    with pytest.raises(InvalidInputError, match=r"choose one.*--ranks 4;.*--ranks 8"):
        only(both)
    assert medians(only(both, ranks=8))["default"][1024] == 99


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header"),
        (CLEAN.splitlines()[0], "no rows"),
        (CLEAN.replace("time_us", "time_ms"), "columns time_us"),
        (CLEAN.replace("11.25", "nan"), "line 3: time_us"),
        (CLEAN.replace("11.25", "-4"), "line 3: time_us"),
        (CLEAN.replace("11.25", "11,25"), "line 3: 11 fields"),
        (CLEAN.replace("1048576", "1.05E+06"), "line 7: size_bytes"),
        (CLEAN.replace("nvls,simple", "nvlz,simple"), "line 9: unknown algorithm 'nvlz'"),
        (CLEAN.splitlines()[0] + '\nbox,allreduce,1,4,8,ring,ll,,a,"1,234"', "decimal comma or thousands"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_bad_table_gets_a_message_that_names_the_cause(read, content, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read(content)


@settings(max_examples=300)
@given(st.integers(0, len(CLEAN)), st.integers(0, 20), st.text(',;"\n\r\x00.-+e019 ½ring', max_size=6))
def test_a_damaged_table_is_refused_or_gives_usable_times(read, start, length, text):
    with contextlib.suppress(InvalidInputError):
        assert all(m.time_us > 0 for m in read(CLEAN[:start] + text + CLEAN[start + length :]).measurements)

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simulators.tables import read_table
from tuner import InvalidInputError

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
TIMES = [[12.5, 11.75, 30.0], [1200.5, 2400.25, 800.125]]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def read(content, **wanted):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **wanted)

    return read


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
    table = read(SAVED_AS[form])
    assert table.timings.actions == ("default", "ring/ll", "nvls/simple")
    assert (table.timings.sizes, table.timings.times_us.tolist(), table.left_out) == ((1024, 1048576), TIMES, {})


def test_rows_that_cannot_be_played_are_counted(read):
    extra = ["1024,ring,default,", "1024,default,ll,", "1024,ring,ll,4", "1024,nvls+pat,simple,", "64,ring,ll,"]
    table = read(CLEAN + "".join(f"box,allreduce,1,4,{row},a,1.0\n" for row in extra))
    assert (table.timings.times_us.tolist(), list(table.left_out.values())) == (TIMES, [4, 1])


def test_different_shapes_are_never_pooled(read):
    both = CLEAN + CLEAN.replace(",1,4,", ",1,8,").replace("12.5", "99")
    with pytest.raises(InvalidInputError, match=r"choose one.*--ranks 4;.*--ranks 8"):
        read(both)
    assert read(both, ranks=8).timings.times_us[0, 0] == 99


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
        (CLEAN.replace("default,default", "tree,ll"), "no size has a time for each of default"),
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
        assert (read(CLEAN[:start] + text + CLEAN[start + length :]).timings.times_us > 0).all()

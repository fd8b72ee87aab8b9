import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nccl_tuner import Collective, InvalidInputError
from nccl_tuner.learning import policies
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.clusters.machines import Modelled
from nccl_tuner_offline.formats.traces import read_trace
from nccl_tuner_offline.replay import Replay
from nccl_tuner_offline.trace import Call, Trace
from tests.support import MIB

PCIE = CLUSTERS["pcie"]
STEP = [Call("allgather", 8 * MIB, 1, 4), Call("allreduce", 32 * MIB, 1, 4), Call("allreduce", 32 * MIB, 1, 4)]


def debug_line(name, count, datatype=9, host="gpu-1", device=0):
    fields = f"opCount 1f sendbuff 0x7f00 recvbuff 0x7f10 count {count} datatype {datatype} op 0 root 0"
    return f"[rank0]: {host}:77:91 [{device}] NCCL INFO {name}: {fields} comm 0x5a [nranks=4] stream 0x9\n"


def inspector_line(name, size, pid=77):
    header, metadata = {"rank": 0, "n_ranks": 4, "nnodes": 1}, {"hostname": "gpu-1", "pid": pid}
    return (
        json.dumps({"header": header, "metadata": metadata, "coll_perf": {"coll": name, "coll_msg_size_bytes": size}})
        + "\n"
    )


DEBUG_LOG = "gpu-1:77:80 [0] NCCL INFO comm 0x5a rank 0 nRanks 4 nNodes 1 localRanks 4\nloss 2.31\n" + "".join(
    debug_line(*call) + debug_line(*call, host="gpu-2") + debug_line(*call, device=1)
    for call in [("AllGather", MIB), ("AllReduce", 16 * MIB), ("Send", 4), ("AllReduce", 8 * MIB, 7)]
)
INSPECTED = "".join(
    inspector_line(*call) + inspector_line(*call, pid=78)
    for call in [("AllGather", 2 * MIB), ("AllReduce", 32 * MIB), ("AlltoAll", 4), ("AllReduce", 32 * MIB)]
)


@pytest.mark.parametrize(
    ("text", "others"), [(DEBUG_LOG, 8), (INSPECTED, 4), ("\ufeff" + INSPECTED.replace("\n", "\r\n\r\n"), 4)]
)
def test_a_trace_is_one_ranks_collectives_at_their_total_sizes(saved, text, others):
    trace, left_out = read_trace(saved(text))
    assert [trace.kinds[i] for i in trace.order] == STEP
    assert sorted(left_out.values()) == [1, others]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("loss 2.31\n", "NCCL_DEBUG_SUBSYS=INIT,COLL"),
        (INSPECTED[:-9], "line 8: not one JSON"),
        ('{"a": 1}', "line 1: workload"),
    ],
)
def test_a_file_that_is_no_trace_says_why(saved, text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read_trace(saved(text))


@settings(max_examples=200)
@given(st.sampled_from([DEBUG_LOG, INSPECTED]), st.data(), st.text(' \n:-e09"{[,', max_size=4))
def test_a_damaged_trace_is_refused_or_can_be_replayed(saved, text, data, insert):
    start, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 9))
    with contextlib.suppress(InvalidInputError):
        trace, _ = read_trace(saved(text[:start] + insert + text[start + length :]))
        outcome = Replay(trace, Modelled(PCIE), 3, 1).run(policies.DefaultSettings(), 3, 0, 0, lambda: None)
        assert (outcome.step_us >= outcome.best_us).all()


def test_a_step_is_found_despite_layers_warm_up_and_rare_calls():
    layer, rng = [Call("allgather", 8), Call("reducescatter", 8)], np.random.default_rng(0)
    step = [*layer * 24, Call("allreduce", 4)]
    assert Trace.of([Call("broadcast", 64)] * 30 + step * 40 + [Call("allreduce", 1)]).period() == 49
    assert Trace.of([Call("allreduce", 8)] * 100).period() == 1
    assert Trace.of(Call("allreduce", size) for size in rng.integers(1, 99, 500)).period() == 500


@pytest.mark.parametrize("repeats", [1, 7, 100])
def test_step_time_is_the_sum_of_the_true_times_however_long_the_trace(repeats):
    step = [call._replace(collective=Collective(call.collective)) for call in [*STEP, Call("broadcast", MIB)]]
    times = np.array(
        [[t.times_us[0, 0], t.times_us[0].min()] for c in step for t in [PCIE.timings(c.collective, [c.size_bytes])]]
    )
    outcome = Replay(Trace.of(step * repeats), Modelled(PCIE), 4, 10).run(
        policies.DefaultSettings(), 60, 0.02, 0, lambda: None
    )
    assert outcome.default_us == pytest.approx([times[:, 0].sum()] * 60)
    assert outcome.step_us[0] == outcome.default_us[0]
    assert np.median(outcome.step_us[-20:]) == pytest.approx(times[:3, 1].sum() + times[3, 0])
    assert outcome.best_us[0] < 0.8 * outcome.default_us[0]

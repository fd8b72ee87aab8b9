import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nccl_tuner import Collective, InvalidInputError
from nccl_tuner.learning import policies
from nccl_tuner.learning.observations import PROBE_CALLS
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.clusters.machines import Modelled
from nccl_tuner_offline.formats.decision_log import read_log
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
    running_us = outcome.step_us - outcome.probing_us
    assert np.median(running_us[-20:]) == pytest.approx(times[:, 1].sum())
    assert outcome.best_us[0] < 0.8 * outcome.default_us[0]


@pytest.mark.parametrize("name", policies.POLICIES)
def test_every_policy_gets_its_first_plans_two_epochs_in_and_pays_for_its_probes(name):
    trace = Trace.of(Call(collective, 32 * MIB) for collective in Collective)
    settings = policies.SETTINGS.validate_python({"name": name})
    times = Replay(trace, Modelled(PCIE), 5, 50).run(settings, 100, 0.02, 0, lambda: None)
    assert times.step_us[:2].tolist() == times.default_us[:2].tolist()
    assert (times.step_us - times.probing_us >= times.best_us * (1 - 1e-12)).all()
    assert times.probing_us.any() == (name != "always_default")


@pytest.mark.parametrize("collective", Collective)
def test_every_collective_is_probed_at_the_cost_of_a_few_calls_of_each_side(collective):
    replay = Replay(Trace.of([Call(collective, MIB)]), Modelled(PCIE), 100, 10)
    times = replay.run(policies.DefaultSettings(), 10, 0, 0, lambda: None)
    timings = PCIE.timings(collective, [MIB])
    cheapest_probe_us = PROBE_CALLS * (timings.default_us + timings.best_us).item()
    assert times.probing_us.max() * 10 >= cheapest_probe_us * (1 - 1e-12)


def log_line(size_bytes, **fields):
    """As the first release printed it, but for `fields`."""
    workload = {"workload": "w", "name": "job", "nodes": 1, "ranks": 4, "fingerprint": {}}
    request = {"collective": "allreduce", "size_bytes": size_bytes, "allowed": ["default", "tree/ll"], "key": None}
    answer = {"id": "1", "action": "tree/ll", "probability": 0.5, "time_us": 9.0, "outcome": None}
    return json.dumps(workload | request | answer | fields) + "\n"


def test_a_log_is_read_with_or_without_calls_and_probes(saved):
    released, probe = read_log(saved(log_line(8) + log_line(8, calls=70, probe=True, default_us=12.0)))
    assert (released.choice.context.calls, released.choice.probe, released.default_us) == (1, False, None)
    assert (probe.choice.context.calls, probe.choice.probe, probe.default_us) == (70, True, 12.0)


@pytest.mark.parametrize("key", [None, "one call"])
def test_decisions_without_calls_are_replayed_in_their_own_order(saved, key):
    sizes = [8, MIB, 8, 8, 64]
    trace, _ = read_trace(saved("".join(log_line(size, key=key) for size in sizes)))
    assert [trace.kinds[kind].size_bytes for kind in trace.order] == sizes
    assert trace.ordered


def test_a_decision_is_replayed_as_often_as_its_calls_say_and_a_probe_never(saved):
    epochs = [log_line(8, calls=10, key=key) + log_line(MIB, calls=30, key=key) for key in "ab"]
    trace, left_out = read_trace(saved("".join(epochs) + log_line(64, probe=True, key="c")))
    sizes = [trace.kinds[kind].size_bytes for kind in trace.order]
    assert sizes == [MIB, 8, MIB, MIB] * 20
    assert (trace.ordered, trace.epoch_calls) == (False, 40)
    assert list(left_out.values()) == [1]


def test_calls_beyond_the_limit_are_left_out_and_counted(saved):
    trace, left_out = read_trace(saved(log_line(8, calls=5) + log_line(8, calls=10**12)))
    assert len(trace.order) == 5
    assert list(left_out.values()) == [10**12]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"probe": True}, "only probes"), ({"calls": 10**12}, "over the limit"), ({"calls": 0}, "line 1: calls")],
)
def test_a_log_that_gives_no_trace_says_why(saved, fields, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read_trace(saved(log_line(8, **fields)))

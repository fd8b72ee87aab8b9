import numpy as np
import pytest

from nccl_tuner import Action, Collective, InvalidInputError
from nccl_tuner.context import Choice, Context
from nccl_tuner.learning import policies
from nccl_tuner.learning.observations import Observation
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.evaluation import as_measurements, evaluate, fixed, learning
from nccl_tuner_offline.formats.fixed_table import read_fixed_table
from nccl_tuner_offline.logged import Logged
from nccl_tuner_offline.measurements import Shape
from nccl_tuner_offline.simulation.disturbances import Noise, Stalls
from tests.plugin.host import costs_of

ALLREDUCE = Collective.ALLREDUCE
SHAPE, CLUSTER = Shape(ALLREDUCE, 1, 4), CLUSTERS["pcie"]
MEAN_FACTOR = np.exp(0.05**2 / 2) * (1 + 0.005 * 5)  # Of the noise, and of stalls of 2 to 10 times.


def settings(**fields):
    return policies.SETTINGS.validate_python(fields)


def simulated_log(logger, seed, count=600):
    """Sizes wander within two buckets. Returns the log, and every action's true mean time for each entry."""
    rng, policy = np.random.default_rng(seed), policies.create(logger)
    sizes = (np.tile([2**20, 2**21], count // 2) * 2 ** rng.uniform(-0.4, 0.4, count)).astype(int).tolist()
    timings, log = CLUSTER.timings(ALLREDUCE, sizes), []
    factors = Stalls(0.005).measured(Noise(0.05).measured(np.ones(count), rng), rng)
    for size, row, factor in zip(sizes, timings.times_us, factors, strict=True):
        [choice] = policy.decide([Context(ALLREDUCE, size, timings.actions)], rng)
        time_us = row[timings.actions.index(choice.action)] * factor
        policy.learn([Observation(choice, time_us)])
        log.append(Logged("w", SHAPE, choice, time_us))
    return log, timings.times_us * MEAN_FACTOR


@pytest.mark.parametrize(
    ("logger", "make", "widest"),
    [
        # Not 0.12: from 60 samples the width is 0.123, with the allowance for stalls that the log missed. Without that
        # allowance, the next two cases cover the truth in under nine runs of ten.
        (settings(name="epsilon_greedy", epsilon=0.5), lambda: fixed(lambda _: Action.RING_LL), 0.13),
        (
            settings(name="epsilon_greedy", epsilon=0.6),
            lambda: learning(settings(name="textbook", step_size=0.01)),
            0.12,
        ),
        # Not 0.12: stalls count in full, so 120 effective samples give 0.21, and 0.15 even without the allowance.
        (settings(name="textbook", step_size=0.003), lambda: fixed(lambda _: Action.DEFAULT), 0.22),
        (settings(name="default"), lambda: fixed(lambda _: Action.TREE_SIMPLE), 0.12),
    ],
    ids=["a rare action", "a policy", "default", "the learned table"],
)
def test_intervals_cover_the_truth_nine_times_in_ten_and_are_narrow(logger, make, widest):
    covered, widths = [], []
    for seed in range(60):
        log, truth = simulated_log(logger, seed)
        target = make()
        earned = (np.array([target(entry) for entry in log]) * truth).sum(axis=1)
        true_gain = sum(entry.time_us for entry in log) / earned.sum() - 1
        result = evaluate(log, make())
        gains = result.self_normalised, result.doubly_robust
        if not all(gains):
            continue
        covered.append([gain.low <= true_gain <= gain.high for gain in gains])
        widths += [gain.high - gain.low for gain in gains]
    assert len(covered) > 56
    assert np.mean(covered, axis=0).min() >= 0.9
    assert np.median(widths) < widest


@pytest.mark.parametrize(
    ("logger", "count", "reason"),
    [
        (settings(name="always_default"), 600, "never ran ring/ll"),
        (settings(name="sweep", repeats=20), 600, "seldom chose"),
        (settings(name="epsilon_greedy", epsilon=1), 40, "effective samples"),
    ],
)
def test_it_declines_with_the_reason_where_the_log_cannot_tell(logger, count, reason):
    result = evaluate(simulated_log(logger, 0, count)[0], fixed(lambda _: Action.RING_LL))
    assert (result.self_normalised, result.doubly_robust) == (None, None)
    assert any(reason in text for text in result.reasons)


def test_a_log_without_rewards_is_declined():
    log = [entry._replace(time_us=None) for entry in simulated_log(settings(name="default"), 0, 10)[0]]
    assert "no decision" in evaluate(log, fixed(lambda _: Action.DEFAULT)).reasons[0]


def timed(size_bytes, action, time_us, calls=1, probe=False):
    """An entry that was drawn evenly from two actions."""
    context = Context(ALLREDUCE, size_bytes, (Action.DEFAULT, Action.RING_LL), calls)
    return Logged("w", SHAPE, Choice(context, action, 0.5, probe), time_us, default_us=100.0 if probe else None)


def test_probes_are_not_taken_for_decisions():
    decisions = [timed(2**20, Action.DEFAULT, 100), timed(2**20, Action.RING_LL, 80)] * 50
    probes = [timed(2**20, Action.RING_LL, 10, probe=True)] * 50
    target = fixed(lambda _: Action.RING_LL)
    assert evaluate(probes + decisions, target) == evaluate(decisions, target)
    declined = evaluate(probes, target)
    assert declined.doubly_robust is None
    assert "only probes" in declined.reasons[0]
    assert sorted(measurement.time_us for measurement in as_measurements(probes[:1])) == [10, 100]


@pytest.mark.parametrize("other_size", [2**10, 2**20], ids=["between sizes", "within a size"])
def test_each_decision_counts_by_its_calls(other_size):
    rare = [timed(2**20, Action.DEFAULT, 100), timed(2**20, Action.RING_LL, 50)]
    common = [timed(other_size, Action.DEFAULT, 100, calls=99), timed(other_size, Action.RING_LL, 110, calls=99)]
    result = evaluate((rare + common) * 50, fixed(lambda _: Action.RING_LL))
    true_gain = (75 + 99 * 105) / (50 + 99 * 110) - 1
    assert result.self_normalised.estimate == pytest.approx(true_gain)
    assert result.doubly_robust.estimate == pytest.approx(true_gain)


def test_a_table_is_judged_as_the_plugin_would_run_it(saved, load):
    text = "\ufeff# c\r\nAllReduce, 100, 900, nvls, simple, 0, -1, -1\r\nallreduce,0,500,Tree,LL,-1,1,4 # why\r\n"
    text += "allreduce,0,-1,ring,ll,0,2,-1\nallgather,0,-1,ring,ll,0,1,4\nallreduce,700,-1,tree,simple,0,-1,4,-1,-1\n"
    choose, comm, mask = (
        read_fixed_table(saved(text)),
        load(text).create(nodes=1, ranks=4),
        CLUSTER.topology.actions(ALLREDUCE),
    )
    for size in (1, 500, 501, 699, 700, 2**40):
        action = choose(Logged("w", SHAPE, Choice(Context(ALLREDUCE, size, mask), Action.DEFAULT, 1), None))
        assert comm.choose("allreduce", size, costs_of(["ring/simple", *mask[1:]]))[0] == action.replace(
            "default", "ring/simple"
        )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#\nallreduce;0;5", "line 2: expected 8 to 10 fields with commas"),
        ("allreduce,0,1E+06,ring,ll,0,1,4", "line 1: max_bytes must be a whole number"),
        ("", "empty"),
    ],
)
def test_a_table_that_the_plugin_refuses_is_refused_with_the_cause(saved, load, text, cause):
    assert load(text).create() is None
    with pytest.raises(InvalidInputError, match=cause):
        read_fixed_table(saved(text))

import numpy as np
import pytest

from benchmarks.job import CONDITIONS, ProbeSweep, random_job
from benchmarks.regret import play
from nccl_tuner import Action, Collective
from nccl_tuner.learning import policies
from nccl_tuner.learning.observations import PROBE_CALLS
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.simulation.disturbances import Drift, Noise, Spells, Stalls
from nccl_tuner_offline.simulation.planned_job import PlannedJob, measure_probes, run_on_plans
from nccl_tuner_offline.simulation.tuners import LocalTuner, ProbeTimes, SizePlan
from tests.support import MIB

CALLS = {MIB: 50, 32 * MIB: 1000}
PCIE = CLUSTERS["pcie"].timings(Collective.ALLREDUCE, list(CALLS))


class OnePlan:
    """Gives every size the same plan, and keeps what is reported."""

    def __init__(self, run, probes):
        self.given = SizePlan(run, probes)
        self.reported = []

    def plan(self, contexts):
        return [self.given] * len(contexts), self.reported.extend


def test_a_job_pays_the_true_time_of_its_calls_and_of_both_sides_of_each_probe():
    planner = OnePlan(Action.TREE_LL, [Action.RING_LL])
    played = run_on_plans(PlannedJob(PCIE, CALLS, 3, [Noise(0.5)]), planner, 0)
    calls = np.array(list(CALLS.values()))
    running_us = calls @ PCIE.under([Action.TREE_LL] * 2)
    probing_us = PROBE_CALLS * (PCIE.under([Action.RING_LL] * 2) + PCIE.default_us).sum()
    assert played.probing_us == pytest.approx([probing_us] * 3)
    assert played.time_lost == pytest.approx((running_us + probing_us) / (calls @ PCIE.best_us) - 1)
    assert played.probes == len(planner.reported) == 6


def test_a_spell_slows_both_sides_of_a_probe_alike():
    planner = OnePlan(Action.DEFAULT, [Action.RING_LL])
    run_on_plans(PlannedJob(PCIE, {MIB: 1}, 30, [Spells(0.5)]), planner, 0)
    times_us, default_us = np.transpose(planner.reported)
    assert np.ptp(times_us / default_us) < 1e-12
    assert default_us.max() > 1.2 * default_us.min()


def test_a_probe_reports_medians_which_are_noisy_but_shrug_off_most_stalls():
    probes = [ProbeTimes(100.0, 200.0)] * 2000
    measured = np.array(measure_probes(probes, [Noise(0.1), Stalls(0.02)], np.random.default_rng(0)))
    assert np.median(measured, axis=0) == pytest.approx([100, 200], rel=0.01)
    assert 0.04 < np.log(measured / probes).std() < 0.1


@pytest.mark.parametrize("name", policies.POLICIES)
def test_every_policy_runs_a_job_on_plans_repeatably(name):
    def time_lost():
        policy = policies.create(policies.SETTINGS.validate_python({"name": name}))
        return run_on_plans(PlannedJob(PCIE, CALLS, 100, [Noise(0.02)]), LocalTuner(policy, 0), 0).time_lost

    assert time_lost() == time_lost() > 0


def test_the_default_policy_wins_back_nearly_all_of_a_clear_gain():
    tuner = LocalTuner(policies.create(policies.DefaultSettings()), 0)
    played = run_on_plans(PlannedJob(PCIE, CALLS, 200, [Noise(0.02), Spells(0.2)]), tuner, 0)
    assert played.time_lost < 0.02
    assert played.default_us.sum() > 1.4 * played.spent_us.sum()


@pytest.mark.parametrize(
    ("options", "recovers"), [({}, False), ({"sweep_epochs": 20}, True), ({"check_epochs": 10}, True)]
)
def test_the_benchmarks_sweeps_find_the_best_and_those_that_repeat_follow_a_change(options, recovers):
    job = PlannedJob(PCIE, CALLS, 60, [Drift("tree", range(25, 60))])
    played = run_on_plans(job, ProbeSweep(**options), 0)
    losses = (played.spent_us - played.probing_us) / played.best_us - 1
    assert losses[1:25] == pytest.approx(0, abs=1e-12)
    assert (losses[-1] < 0.02) == recovers


def test_the_benchmarks_conditions_share_their_sizes():
    assert len({tuple(random_job(condition, 3, 10).calls) for condition in CONDITIONS}) == 1


def test_the_benchmark_tests_no_interval_where_only_default_leads():
    assert play(("always default", "quiet", 0, 20)).covered is None

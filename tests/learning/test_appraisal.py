import numpy as np
import pytest

from benchmarks.regret import play
from nccl_tuner import Action, Collective
from nccl_tuner.learning.evidence.appraisal import Appraisal, gain, net_gain
from nccl_tuner.learning.evidence.critic import expected_improvement
from nccl_tuner.learning.policies.default import DefaultPolicy
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.simulation.disturbances import Drift, Noise
from nccl_tuner_offline.simulation.job import Job, run
from nccl_tuner_offline.simulation.scenarios import SCENARIOS
from nccl_tuner_offline.simulation.tuners import LocalTuner

PCIE = CLUSTERS["pcie"].timings(Collective.ALLREDUCE, [2**12, 2**26, 2**28])


def evidence_after(job):
    policy = DefaultPolicy()
    played = run(job, LocalTuner(policy, 0), 0)
    return policy.evidence[Collective.ALLREDUCE], played


def test_the_interval_on_the_gain_holds_the_truth_in_nine_runs_of_ten():
    assert np.mean([play(("default policy", SCENARIOS[seed % 6], seed, 100))[1] for seed in range(120)]) >= 0.9


def test_the_interval_is_narrow_enough_to_show_a_real_gain():
    series, _ = evidence_after(Job(PCIE, PCIE.sizes, 100, [Noise(0.02)]))
    truth = PCIE.times_us[-1, 0] / PCIE.times_us[-1].min() - 1
    believed = gain(Appraisal(series).share({28: Action.TREE_SIMPLE}))
    assert truth - 0.15 < believed.low < truth < believed.high < truth + 0.15
    assert gain(Appraisal(series).share({28: Action.DEFAULT})).high == 0


@pytest.mark.parametrize("drift", [range(0), range(100, 200)])
def test_the_cost_of_exploring_is_near_the_time_really_lost(drift):
    series, played = evidence_after(Job(PCIE, PCIE.sizes, 300, [Noise(0.02), Drift("tree", drift)]))
    # Rounds that pass before a change is noticed are lost too, but not to exploring.
    assert (0.3 if drift else 0.8) < series.time_lost() / series.samples / played.losses.mean() < 1.2


def test_the_net_gain_is_what_the_job_really_saved():
    series, played = evidence_after(Job(PCIE, [2**26], 20, [Noise(0.005)]))
    saved = (1 + played.default_losses).sum() / (1 + played.losses).sum() - 1
    assert net_gain(Appraisal(series)) == pytest.approx(saved, abs=0.03)
    assert saved < played.default_losses[0] - 0.05


def test_a_size_is_settled_only_once_its_rivals_are_ruled_out():
    for rounds, settled in ((2, False), (100, True)):
        series, played = evidence_after(Job(PCIE, [2**28], rounds, [Noise(0.02)]))
        assert Appraisal(series).settled(28, played.learned[0], PCIE.actions) is settled


@pytest.mark.parametrize("gap", [-1.0, 0.0, 0.5, 2.0])
def test_the_closed_form_of_expected_improvement_matches_sampling(gap):
    draws = np.random.default_rng(0).standard_t(4, 2_000_000) * np.sqrt(0.8 / 2)
    exact = expected_improvement(np.array(gap), np.array(0.8))
    assert exact == pytest.approx(np.maximum(draws - gap, 0).mean(), rel=0.03)

import numpy as np
import pytest

from nccl_tuner import Collective, InvalidInputError
from nccl_tuner.learning import policies
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.clusters.family import random_cluster
from nccl_tuner_offline.intervals import mean_and_margin
from nccl_tuner_offline.simulation.disturbances import Drift, Noise, Spells, Stalls, leading_family
from nccl_tuner_offline.simulation.job import Job, break_even, run
from nccl_tuner_offline.simulation.tuners import LocalTuner

INFINIBAND = CLUSTERS["infiniband"].timings(Collective.ALLREDUCE)


@pytest.mark.parametrize("name", CLUSTERS)
def test_the_default_is_one_of_the_pairs_and_is_right_in_places_and_wrong_in_others(name):
    times = CLUSTERS[name].timings(Collective.ALLREDUCE).times_us
    excess = times[:, 0] / times.min(axis=1) - 1
    assert (times[:, :1] == times[:, 1:]).any(axis=1).all()
    # `nvswitch` is fitted to published timings, and there the pick of NCCL's model is exactly the best at three sizes.
    assert (excess == 0).sum() >= (3 if name == "nvswitch" else 5)
    assert 0.1 < excess.max() < 1.5
    assert (np.diff(times[:, 1:], axis=0) > 0).all()


def test_clusters_offer_only_what_nccl_would():
    assert not any(action.protocol == "ll128" for action in CLUSTERS["pcie"].topology.actions(Collective.ALLREDUCE))
    collnet = CLUSTERS["collnet"].topology
    assert len(collnet.actions(Collective.ALLREDUCE)) == 9
    assert collnet.actions(Collective.ALLGATHER)[4:] == ("collnet_direct/simple",)
    assert collnet.actions(Collective.BROADCAST) == ("default", "ring/ll", "ring/ll128", "ring/simple")


def test_sizes_between_measurements_are_interpolated_and_those_outside_refused():
    between = INFINIBAND.at([round(2**20.5)]).times_us[0]
    assert between == pytest.approx(np.sqrt(INFINIBAND.times_us[10] * INFINIBAND.times_us[11]))
    with pytest.raises(InvalidInputError, match="outside"):
        INFINIBAND.at([8])


def test_noise_and_stalls_have_their_stated_size():
    rng, ones = np.random.default_rng(0), np.ones(100_000)
    assert np.log(Noise(0.1).measured(ones, rng)).std() == pytest.approx(0.1, rel=0.02)
    assert (Stalls(0.02).measured(ones, rng) >= 2).mean() == pytest.approx(0.02, rel=0.1)


def test_drift_slows_a_family_and_the_default_where_it_runs_that_family():
    drift = Drift(leading_family(INFINIBAND), range(5, 10))
    slowdown = drift.truth(INFINIBAND, 5).times_us / INFINIBAND.times_us
    assert slowdown[0].tolist() == [2, 1, 1, 1, 2, 2, 2]
    assert slowdown[-1].tolist() == [1, 1, 1, 1, 2, 2, 2]
    assert drift.truth(INFINIBAND, 10) is INFINIBAND


def test_spells_slow_every_size_and_action_alike_for_whole_stretches():
    def slowdowns(seed):
        spells = Spells(0.2, length=3, seed=seed)
        return np.array([spells.truth(INFINIBAND, step).times_us / INFINIBAND.times_us for step in range(1500)])

    by_stretch = slowdowns(seed=0).reshape(500, -1)
    assert np.ptp(by_stretch, axis=1).max() < 1e-12
    assert (by_stretch >= 1.2).mean() == pytest.approx(0.2, abs=0.05)
    assert (by_stretch == 1).mean() == pytest.approx(0.8, abs=0.05)
    assert not np.array_equal(slowdowns(seed=0), slowdowns(seed=1))


def test_a_job_is_scored_on_true_times_and_reports_every_round_even_when_late():
    policy = policies.create(policies.SETTINGS.validate_python({"name": "always_default"}))
    job = Job(INFINIBAND, [2**30], 10, [Noise(0.5), Stalls(0.5)], delay=3)
    played = run(job, LocalTuner(policy, 0), 0)
    assert played.losses == pytest.approx([INFINIBAND.times_us[-1, 0] / INFINIBAND.times_us[-1].min() - 1] * 10)
    assert policy.evidence[Collective.ALLREDUCE].sites[2**30].tallies["default"].rewards == 10


@pytest.mark.parametrize(("losses", "round_"), [([0, 0, 0, 0], 1), ([0, 2.5, 0, 0], 3), ([0, 0, 0, 9], None)])
def test_break_even_is_the_round_from_which_tuning_stays_ahead(losses, round_):
    assert break_even(1 - np.array(losses)) == round_


def test_the_random_family_is_seeded_and_wide():
    clusters = [random_cluster(seed) for seed in range(300)]
    assert np.array_equal(clusters[5].times_us, random_cluster(5).times_us)
    assert {len(cluster.actions) for cluster in clusters} >= {4, 7, 11}
    assert {len(cluster.sizes) for cluster in clusters} >= {1, 30}
    for wanted in (lambda size: size <= 2**12, lambda size: size >= 2**28):
        rows = [(c, row) for c in clusters for size, row in zip(c.sizes, c.times_us, strict=True) if wanted(size)]
        assert len({c.actions[row.argmin()] for c, row in rows}) >= 9


@pytest.mark.parametrize("count", [2, 8, 30])
def test_an_interval_over_seeds_covers_the_mean_95_times_in_100(count):
    samples = np.random.default_rng(0).normal(size=(2000, count)).tolist()
    assert np.mean([abs(mean) < margin for mean, margin in map(mean_and_margin, samples)]) == pytest.approx(
        0.95, abs=0.015
    )

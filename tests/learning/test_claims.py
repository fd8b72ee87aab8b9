"""What is claimed must be true, whatever the whole cluster does meanwhile. All clusters here are simulated."""

import math
from dataclasses import replace
from itertools import product, takewhile

import numpy as np
import pytest

from benchmarks.regret import play
from nccl_tuner import Action, Collective
from nccl_tuner.context import Choice, Context
from nccl_tuner.learning.evidence import gains
from nccl_tuner.learning.evidence.proof import Proof
from nccl_tuner.learning.observations import ImportedTime, Observation
from nccl_tuner.learning.policies.default.critic import expected_improvement
from nccl_tuner.learning.policies.default.policy import DefaultPolicy
from nccl_tuner.vocabulary import mask_of
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.simulation.disturbances import Drift, Noise, Spells, Stalls
from nccl_tuner_offline.simulation.job import Job, run
from nccl_tuner_offline.simulation.planned_job import PlannedJob, run_on_plans
from nccl_tuner_offline.simulation.scenarios import SCENARIOS
from nccl_tuner_offline.simulation.tuners import LocalTuner

PCIE = CLUSTERS["pcie"].timings(Collective.ALLREDUCE, [2**12, 2**24, 2**26])
CONTEXT = Context(Collective.ALLREDUCE, 2**20, mask_of(Collective.ALLREDUCE))
TREE = Action.TREE_SIMPLE


def evidence_after(job, seed=0):
    policy = DefaultPolicy()
    played = (run if isinstance(job, Job) else run_on_plans)(job, LocalTuner(policy, seed), seed)
    return policy.evidence[Collective.ALLREDUCE], played


def proven(series):
    proof = Proof(series)
    return {size_bytes: list(proof.proven(site)) for size_bytes, site in series.sites.items()}


def flat_cluster(sizes, **ratios):
    """Each forced action takes `others` times as long as `default`, and Tree with Simple `tree` times."""
    row = [1.0, *(ratios["tree" if action is TREE else "others"] for action in PCIE.actions[1:])]
    return replace(PCIE, sizes=tuple(sizes), times_us=np.outer([30 + size / 1e4 for size in sizes], row))


def after_probes(ratios):
    policy = DefaultPolicy()
    for ratio in ratios:
        policy.learn([Observation(Choice(CONTEXT, TREE, 1.0, probe=True), 100 * ratio, 100)])
    return policy.evidence[Collective.ALLREDUCE]


def test_the_interval_on_the_gain_holds_the_truth_in_nine_runs_of_ten():
    """An interval of no width always would, so only runs in which a forced action leads count."""
    outcomes = [play(("default policy", SCENARIOS[seed % 6], seed, 100))[1] for seed in range(120)]
    covered = [outcome for outcome in outcomes if outcome is not None]
    assert len(covered) >= 50
    assert np.mean(covered) >= 0.9


def test_the_interval_is_narrow_enough_to_show_a_real_gain():
    series, _ = evidence_after(Job(PCIE, PCIE.sizes, 100, [Noise(0.02)]))
    site = series.sites[2**26]
    truth = PCIE.times_us[-1, 0] / PCIE.times_us[-1].min() - 1
    believed = gains.gain([gains.share(series, site, Proof(series).advantage(site, TREE))])
    assert truth - 0.15 < believed.low < truth < believed.high < truth + 0.15


@pytest.mark.parametrize("sizes", [[2**24], [2**14, 2**20, 2**26]])
@pytest.mark.parametrize("length", [1, 2, 15])
def test_slow_spells_of_the_whole_cluster_are_no_gain(sizes, length):
    claims = 0
    for seed in range(10):
        disturbances = [Noise(0.02), Stalls(0.01), Spells(0.3, length, seed)]
        series, _ = evidence_after(Job(flat_cluster(sizes, tree=1, others=1), sizes, 200, disturbances), seed)
        claims += any(proven(series).values())
    assert claims <= 1


@pytest.mark.parametrize("length", [2, 15])
def test_slow_spells_neither_hide_a_winner_nor_cost_much(length):
    sizes = [2**14, 2**20, 2**23, 2**26]
    cluster = flat_cluster(sizes, tree=0.85, others=1.2)
    found = []
    harms = []
    for seed in range(8):
        _, calm = evidence_after(Job(cluster, sizes, 250, [Noise(0.02)]), seed)
        series, played = evidence_after(Job(cluster, sizes, 250, [Noise(0.02), Spells(0.2, length, seed)]), seed)
        found += [actions == [TREE] for actions in proven(series).values()]
        harms.append(played.losses.mean() - calm.losses.mean())
    assert np.mean(found) > 0.85
    assert np.mean(harms) < 0.01


def test_times_that_are_an_hour_apart_are_no_comparison():
    for seconds_apart, expected in ((5, [TREE]), (3600, [])):
        policy = DefaultPolicy()
        for turn in range(40):
            action = (TREE, Action.DEFAULT)[turn % 2]
            time_us = (70 if action is TREE else 100) + turn / 100
            policy.learn([Observation(Choice(CONTEXT, action, 1.0), time_us, seconds=turn * seconds_apart)])
        assert proven(policy.evidence[Collective.ALLREDUCE]) == {2**20: expected}


def test_no_gap_is_large_enough_for_two_comparisons():
    assert proven(after_probes([0.5, 0.501])) == {2**20: []}
    assert proven(after_probes([0.5, 0.501, 0.502])) == {2**20: [TREE]}


def test_an_action_that_keeps_stalling_is_not_proven_by_its_good_runs():
    rng = np.random.default_rng(0)
    ratios = [0.8 * rng.lognormal(0, 0.01) * (rng.uniform(3, 8) if run % 5 == 2 else 1) for run in range(100)]
    assert proven(after_probes(ratios)) == {2**20: []}


def erratic_job(seed):
    """Tree with Simple is 15% faster, but takes 3 to 8 times as long in one run of five."""
    policy = DefaultPolicy()
    rng = np.random.default_rng(seed)
    contexts = [CONTEXT._replace(size_bytes=2**power, calls=1000) for power in range(12, 28, 2)]

    def time_us(probe, action):
        ratio = {Action.DEFAULT: 1, TREE: 0.85 * (rng.uniform(3, 8) if rng.random() < 0.2 else 1)}.get(action, 1.2)
        return (30 + probe.context.size_bytes / 1e4) * ratio * rng.lognormal(0, 0.02)

    for _ in range(150):
        plans = policy.plan(contexts, rng)
        probes = [probe for plan in plans for probe in plan.probes]
        policy.learn([Observation(p, time_us(p, p.action), time_us(p, Action.DEFAULT)) for p in probes])
    return policy.evidence[Collective.ALLREDUCE], plans


@pytest.mark.parametrize("seed", range(3))
def test_on_plans_an_erratic_action_ends_neither_running_nor_proven(seed):
    series, plans = erratic_job(seed)
    assert {plan.run for plan in plans} == {Action.DEFAULT}
    assert not any(proven(series).values())


def test_one_noisy_size_is_not_judged_by_the_quiet_ones():
    rng = np.random.default_rng(0)
    claims = 0
    for _ in range(40):
        policy = DefaultPolicy()
        times = [
            ImportedTime(Collective.ALLREDUCE, 2**power, action, time_us, default_us if action is TREE else None)
            for power, noise in [*product(range(10, 26), [0.01]), (26, 0.15)]
            for default_us, tree_us in 100 * rng.lognormal(0, noise, (5, 2))
            for action, time_us in ((TREE, tree_us), (Action.DEFAULT, default_us))
        ]
        policy.take_in(times, times)
        claims += any(proven(policy.evidence[Collective.ALLREDUCE]).values())
    assert claims <= 2


def test_a_claim_ends_when_the_winner_slows_and_returns_with_it():
    for epochs, expected in ((99, [TREE]), (150, []), (260, [TREE])):
        job = PlannedJob(PCIE, dict.fromkeys(PCIE.sizes, 2000), epochs, [Noise(0.02), Drift("tree", range(100, 200))])
        series, _ = evidence_after(job)
        assert [action for action in proven(series)[2**26] if action.algorithm == "tree"] == expected


def test_sites_count_by_their_calls_and_their_time():
    series, _ = evidence_after(PlannedJob(PCIE, {2**12: 10**7, 2**26: 100}, 100, [Noise(0.01)]))
    proof = Proof(series)
    gain = gains.gain(
        gains.share(series, site, proof.advantage(site, TREE) if size == 2**26 else None)
        for size, site in series.sites.items()
    )
    small_us, _, large_us = PCIE.times_us
    truth = (1e7 * small_us[0] + 100 * large_us[0]) / (1e7 * small_us[0] + 100 * large_us.min()) - 1
    assert 0 < gain.low < truth < gain.high < 2 * truth < 0.05


@pytest.mark.parametrize("drift", [range(0), range(100, 200)])
def test_the_cost_of_exploring_is_near_the_time_really_lost(drift):
    cluster = PCIE.at([2**26])
    series, played = evidence_after(Job(cluster, cluster.sizes, 300, [Noise(0.02), Drift("tree", drift)]))
    account = gains.lifetime([series])
    # Rounds that pass before the recovery is noticed are lost too, but not to exploring.
    losses = played.losses.ravel()
    unnoticed = sum(takewhile(bool, losses[drift.stop :])) if drift else 0
    exploring = (losses.sum() - unnoticed) / len(losses)
    assert 0.8 < (account.spent_us / account.best_us - 1) / exploring < 1.2


@pytest.mark.parametrize("drift", [range(0), range(100, 200)])
def test_the_net_gain_is_what_the_job_really_saved_in_its_whole_life(drift):
    job = PlannedJob(PCIE, {2**12: 5000, 2**24: 200, 2**26: 50}, 230, [Noise(0.005), Drift("tree", drift)])
    series, played = evidence_after(job)
    account = gains.lifetime([series])
    saved = played.default_us.sum() / played.spent_us.sum() - 1
    assert account.untuned_us / account.spent_us - 1 == pytest.approx(saved, abs=0.03)
    assert series.changes == (2 if drift else 0)


def test_a_job_that_got_slower_is_not_told_that_it_gained():
    series, played = evidence_after(Job(flat_cluster([2**24], tree=1.3, others=1.3), [2**24], 30, [Noise(0.005)]))
    account = gains.lifetime([series])
    assert math.isclose(account.spent_us / account.untuned_us - 1, played.losses.mean(), rel_tol=0.1)
    assert account.spent_us > account.untuned_us


@pytest.mark.parametrize("gap", [-1.0, 0.0, 0.5, 2.0])
def test_the_closed_form_of_expected_improvement_matches_sampling(gap):
    draws = np.random.default_rng(0).standard_t(4, 2_000_000) * np.sqrt(0.8 / 2)
    exact = expected_improvement(np.array(gap), np.array(0.8))
    assert exact == pytest.approx(np.maximum(draws - gap, 0).mean(), rel=0.03)

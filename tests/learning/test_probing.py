"""How the default policy behaves on plans. All clusters here are simulated."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import job as benchmark
from nccl_tuner import Action, Collective
from nccl_tuner.context import Context
from nccl_tuner.learning.observations import Observation
from nccl_tuner.learning.policies.default import coach
from nccl_tuner.learning.policies.default.policy import DefaultPolicy
from nccl_tuner.vocabulary import ACTIONS
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.simulation.disturbances import Drift, Noise, Spells, Stalls
from nccl_tuner_offline.simulation.planned_job import PlannedJob, run_on_plans
from nccl_tuner_offline.simulation.tuners import LocalTuner

PCIE = CLUSTERS["pcie"].timings(Collective.ALLREDUCE, [2**14, 2**22, 2**26])
JOB = PlannedJob(PCIE, dict.fromkeys(PCIE.sizes, 1000), 100, [Noise(0.03), Stalls(0.005)])
seeds = pytest.mark.parametrize("seed", range(3))


def true_time(probe, action):
    return float(PCIE.times_us[PCIE.sizes.index(probe.context.size_bytes), PCIE.actions.index(action)])


def timed(probes):
    return [Observation(probe, true_time(probe, probe.action), true_time(probe, Action.DEFAULT)) for probe in probes]


def test_it_loses_less_than_a_sweep_on_random_clusters():
    cases = [(condition, seed) for condition in benchmark.CONDITIONS for seed in range(6)]
    policy, sweep = (
        np.mean([benchmark.play(name, 100, case) for case in cases])
        for name in ("default policy", "sweep of probes, once")
    )
    assert policy < sweep / 2


def test_real_collectives_run_only_what_was_probed_at_their_size_and_was_faster():
    policy = DefaultPolicy()
    rng = np.random.default_rng(0)
    faster = set()
    for _ in range(20):
        plans = policy.plan(JOB.contexts(), rng)
        assert all(plan.run is Action.DEFAULT or (plan.context.size_bytes, plan.run) in faster for plan in plans)
        observations = timed(probe for plan in plans for probe in plan.probes)
        faster |= {(o.choice.context.size_bytes, o.choice.action) for o in observations if o.time_us < o.default_us}
        policy.learn(observations)
    assert plans[-1].run is Action.TREE_SIMPLE


def test_a_probe_that_cannot_repay_its_cost_is_not_asked_for():
    def probes(calls):
        (plan,) = DefaultPolicy().plan(
            [Context(Collective.ALLREDUCE, 2**26, PCIE.actions, calls)], np.random.default_rng(0)
        )
        return len(plan.probes)

    assert probes(calls=1) == 0 < probes(calls=100) < probes(calls=100_000)


def test_probes_that_are_never_reported_are_asked_for_ever_more_rarely():
    policy = DefaultPolicy()
    rng = np.random.default_rng(0)
    counts = [sum(len(plan.probes) for plan in policy.plan(JOB.contexts(), rng)) for _ in range(400)]
    assert sum(counts[200:]) <= 3 * counts[0]


@seeds
def test_late_probes_are_not_asked_for_twice(seed):
    policy = DefaultPolicy()
    rng = np.random.default_rng(seed)
    first, second = (
        {(probe.context.size_bytes, probe.action) for plan in policy.plan(JOB.contexts(), rng) for probe in plan.probes}
        for _ in range(2)
    )
    assert first
    assert not first & second


@seeds
def test_a_cheap_size_shows_a_slowdown_and_the_recovery_of_a_costly_one(seed):
    job = replace(JOB, disturbances=[*JOB.disturbances, Drift("tree", range(30, 60))])
    played = run_on_plans(job, LocalTuner(DefaultPolicy(), seed), seed)
    assert np.count_nonzero(played.spent_us > 1.05 * played.best_us) <= 7
    assert played.probing_us.sum() < 0.003 * played.best_us.sum()


@seeds
def test_slow_spells_of_the_whole_cluster_change_no_plan(seed):
    job = replace(JOB, disturbances=[*JOB.disturbances, Spells(0.3, seed=seed)])
    played = run_on_plans(job, LocalTuner(DefaultPolicy(), seed), seed)
    assert (played.spent_us - played.probing_us < 1.01 * played.best_us)[3:].all()


def test_a_settled_job_is_seldom_probed():
    played = run_on_plans(replace(JOB, epochs=2000), LocalTuner(DefaultPolicy(), 0), 0)
    assert np.count_nonzero(played.probing_us[1000:]) < 100


def test_no_call_refits_more_than_its_share_and_every_size_gets_its_turn(monkeypatch):
    fitted = []
    believe = coach.believe
    monkeypatch.setattr(coach, "believe", lambda series, sites: fitted.append(len(sites)) or believe(series, sites))
    contexts = [Context(c, 2**power, ACTIONS, 10**6) for c in Collective for power in range(10, 41)]
    policy = DefaultPolicy()
    rng = np.random.default_rng(0)
    probed = set()
    for _ in range(20):
        fitted.clear()
        plans = policy.plan(contexts, rng)
        assert sum(fitted) * len(ACTIONS) <= 2 * coach.MOST_CELLS
        probed |= {plan.context for plan in plans if plan.probes}
    assert {context.collective for context in probed if context.size_bytes > 2**36} == set(Collective)

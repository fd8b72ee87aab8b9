"""What must hold for every policy."""

import math
from collections import Counter

import numpy as np
import pytest

from nccl_tuner.context import Context
from nccl_tuner.learning import policies
from nccl_tuner.learning.evidence import gains, summary
from nccl_tuner.learning.observations import Observation
from nccl_tuner.vocabulary import ACTIONS, Collective, mask_of
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.simulation.disturbances import Noise
from nccl_tuner_offline.simulation.job import Job, run
from nccl_tuner_offline.simulation.planned_job import PlannedJob, run_on_plans
from nccl_tuner_offline.simulation.tuners import LocalTuner

every_policy = pytest.mark.parametrize("name", policies.POLICIES)
learners = pytest.mark.parametrize("name", sorted(policies.POLICIES.keys() - {"always_default"}))


def fresh(name, **settings):
    return policies.create(policies.SETTINGS.validate_python({"name": name, **settings}))


def turmoil(policy, rng, steps):
    """Any size, any mask and any time, with rewards that come late, out of order or never. Yields the log."""
    pending = []
    for _ in range(steps):
        contexts = []
        for _ in range(rng.integers(1, 6)):
            collective = Collective(rng.choice(["allreduce", "reduce"]))
            size = int(rng.choice([1, 2**40, 2**20, 2**20 + 300_000, 2 ** rng.uniform(18, 24)]))
            contexts.append(Context(collective, size, mask_of(collective, rng.choice(ACTIONS[:9], rng.integers(9)))))
        if rng.random() < 0.5:
            choices = policy.decide(contexts, rng)
            yield "record", choices, choices
        else:
            plans = policy.plan(contexts, rng)
            assert all(plan.run in plan.context.mask for plan in plans)
            choices = [probe for plan in plans for probe in plan.probes]
            yield "record_plans", plans, choices
        pending += choices
        observations = []
        while pending and rng.random() < 0.8:
            choice = pending.pop(rng.integers(len(pending)))
            time_us, default_us = rng.choice([1e-21, 1e27, 100.0, 100.0, 250.0, rng.lognormal(4, 1)], 2).tolist()
            if rng.random() < 0.85:
                paired = rng.random() < (0.9 if choice.probe else 0.1)
                observations.append(Observation(choice, time_us, default_us if paired else None))
        policy.learn(observations)
        yield "learn", observations, []


@every_policy
def test_whatever_happens_the_chances_are_a_distribution_over_the_mask(name):
    policy, rng = fresh(name), np.random.default_rng(0)
    for _, _, choices in turmoil(policy, rng, 400):
        for choice in choices:
            assert choice.action in choice.context.mask
            assert 0 < choice.probability <= 1 + 1e-12
            assert sum(policy.probabilities(choice.context)) == pytest.approx(1)
            assert all(map(math.isfinite, policy.preferences(choice.context)))
    account = gains.lifetime(policy.evidence.values())
    assert account is None or math.isfinite(account.untuned_us / account.spent_us)
    saved = summary.dump(policy.evidence)
    assert summary.dump(summary.load(saved)) == saved


@every_policy
def test_a_snapshot_and_the_log_after_it_restore_a_policy_exactly(name):
    policy, rng = fresh(name), np.random.default_rng(1)
    list(turmoil(policy, rng, 150))
    restored = policies.load(name, policies.dump(policy))
    for method, batch, _ in list(turmoil(policy, rng, 150)):
        getattr(restored, method)(batch)
    assert policies.dump(restored) == policies.dump(policy)


@every_policy
def test_logged_probabilities_match_how_often_actions_are_drawn(name):
    policy = fresh(name, **({"epsilon": 0.3} if name == "epsilon_greedy" else {}))
    rng, context = np.random.default_rng(2), Context(Collective.ALLREDUCE, 2**18, mask_of(Collective.ALLREDUCE))
    drawn, expected, variance = Counter(), np.zeros(5), np.zeros(5)
    policy.decide([context], rng)
    for _ in range(4000):
        policy.prepare([context.collective], planning=False)
        chances = np.array(policy.probabilities(context))
        (choice,) = policy.decide([context], rng)
        assert choice.probability == chances[context.mask.index(choice.action)]
        policy.learn([Observation(choice, 50 * rng.lognormal(0, 0.03))])
        drawn[choice.action] += 1
        expected, variance = expected + chances, variance + chances * (1 - chances)
    assert (np.abs([drawn[action] for action in context.mask] - expected) <= 4 * np.sqrt(variance) + 1).all()


@learners
def test_it_learns_a_better_table_than_the_default(name):
    cluster = CLUSTERS["pcie"].timings(Collective.ALLREDUCE, [2**12, 2**20, 2**28])
    settings = {"reward": "log_bandwidth", "step_size": 0.4} if name == "textbook" else {}
    played = run(Job(cluster, cluster.sizes, 400, [Noise(0.02)]), LocalTuner(fresh(name, **settings), 0), 0)
    assert cluster.over_best(played.learned_times()) < 0.02
    assert cluster.over_best(cluster.times_us[:, 0]) > 0.1


@learners
def test_it_learns_on_plans_and_again_from_the_summary_alone(name):
    cluster = CLUSTERS["pcie"].timings(Collective.ALLREDUCE, [2**20, 2**26])
    policy = fresh(name, **({"reward": "log_bandwidth", "step_size": 0.4} if name == "textbook" else {}))
    job = PlannedJob(cluster, dict.fromkeys(cluster.sizes, 5000), 400, [Noise(0.02)])
    played = run_on_plans(job, LocalTuner(policy, 0), 0)
    assert played.spent_us[-1] < 1.02 * played.best_us[-1] < played.default_us[-1]

    rebuilt = policies.create(policy.settings, summary.load(summary.dump(policy.evidence)))
    assert [rebuilt.leader(context) for context in job.contexts()] == ["tree/simple", "tree/simple"]


@every_policy
def test_collectives_are_learned_apart(name):
    policy, rng = fresh(name), np.random.default_rng(3)
    mask = mask_of(Collective.ALLGATHER)
    gather, scatter = Context(Collective.ALLGATHER, 2**20, mask), Context(Collective.REDUCESCATTER, 2**20, mask)
    before = policy.probabilities(scatter)
    for _ in range(50):
        (choice,) = policy.decide([gather], rng)
        policy.learn([Observation(choice, 10.0 if choice.action == "ring/simple" else 90.0)])
    assert policy.probabilities(scatter) == before

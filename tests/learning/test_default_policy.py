"""How the default policy behaves when the world is unkind. All clusters here are simulated."""

from dataclasses import replace

import numpy as np
import pytest

from nccl_tuner.context import Context
from nccl_tuner.learning import policies
from nccl_tuner.learning.observations import Observation
from nccl_tuner.learning.policies.default.policy import DefaultPolicy
from nccl_tuner.vocabulary import Action, Collective, mask_of
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.clusters.family import random_cluster
from nccl_tuner_offline.simulation.disturbances import Drift, Noise, Stalls
from nccl_tuner_offline.simulation.job import Job, run
from nccl_tuner_offline.simulation.scenarios import SCENARIOS, scenario
from nccl_tuner_offline.simulation.tuners import LocalTuner

MASK = mask_of(Collective.ALLREDUCE)
TIMES = {"default": 130, "ring/ll": 260, "ring/simple": 130, "tree/ll": 210, "tree/simple": 100}
INFINIBAND = CLUSTERS["infiniband"].timings(Collective.ALLREDUCE)
seeds = pytest.mark.parametrize("seed", range(5))


class Bench:
    """One size, whose true times a test can change."""

    def __init__(self, seed, noise=0.03):
        self.policy, self.rng, self.noise = DefaultPolicy(), np.random.default_rng(seed), noise
        self.times, self.context = dict(TIMES), Context(Collective.ALLREDUCE, 2**24, MASK)

    def decide(self, count=1):
        return self.policy.decide([self.context] * count, self.rng)

    def reward(self, choice, factor=1.0):
        time_us = factor * self.times[choice.action] * self.rng.lognormal(0, self.noise)
        self.policy.learn([Observation(choice, time_us)])

    def play(self, rounds, factor=lambda choice: 1.0):
        """`factor` distorts a measurement, or loses it by giving None."""
        actions = []
        for _ in range(rounds):
            (choice,) = self.decide()
            if (distortion := factor(choice)) is not None:
                self.reward(choice, distortion)
            actions.append(choice.action)
        return actions

    @property
    def leader(self):
        return self.policy.leader(self.context)


def test_it_stays_on_default_until_a_reward_arrives():
    assert {choice.action for choice in Bench(0).decide(1000)} == {"default"}


def test_it_loses_under_half_of_what_ucb1_does_on_random_clusters():
    def lost(name):
        settings, losses = policies.SETTINGS.validate_python({"name": name}), []
        for seed in range(24):
            job = scenario(SCENARIOS[seed % 6], random_cluster(seed), seed)
            losses.append(run(job, LocalTuner(policies.create(settings), seed), seed).losses.mean())
        return np.exp(np.log(np.clip(losses, 0.001, None)).mean())

    assert lost("default") < lost("ucb1") / 2


@pytest.mark.parametrize("slow", INFINIBAND.actions[1:])
def test_an_action_40_times_slower_is_tried_a_handful_of_times_across_all_sizes(slow):
    cluster = replace(INFINIBAND, times_us=INFINIBAND.times_us.copy())
    cluster.times_us[:, cluster.actions.index(slow)] = 40 * cluster.times_us[:, 0]
    tuner = LocalTuner(DefaultPolicy(), 0)
    played = run(Job(cluster, cluster.sizes, 1000, [Noise(0.03), Stalls(0.005)], delay=2), tuner, 0)
    sites = tuner.policy.evidence[Collective.ALLREDUCE].sites.values()
    assert sum(site.tally(slow).decisions for site in sites) <= 5
    assert cluster.over_best(played.learned_times()) < 0.01


@pytest.mark.parametrize("factor", [1000, 0.001])
@pytest.mark.parametrize("action", TIMES)
@pytest.mark.parametrize("which", [1, 2, 20])
def test_one_absurd_reward_does_not_capture_it(factor, action, which):
    bench, seen = Bench(0), []

    def absurd_once(choice):
        seen.append(choice.action)
        return factor if choice.action == action and seen.count(action) == which else 1

    assert bench.play(100, absurd_once)[-50:].count("tree/simple") >= 45


@pytest.mark.parametrize("factor", [1000, 0.001])
@pytest.mark.parametrize("round_", [0, 2, 50])
def test_a_whole_round_in_the_wrong_unit_does_not_capture_it(factor, round_):
    class WrongUnit(Noise):
        rounds = iter(range(10**6))

        def measured(self, times_us, rng):
            return super().measured(times_us, rng) * (factor if next(self.rounds) == round_ else 1)

    played = run(Job(INFINIBAND, INFINIBAND.sizes, 150, [WrongUnit(0.03)]), LocalTuner(DefaultPolicy(), 0), 0)
    assert played.losses[-50:].mean() < 0.01


@seeds
@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_it_follows_a_slowdown_within_30_rewards_and_notices_the_recovery(seed, noise):
    bench = Bench(seed, noise)
    bench.play(200)
    assert bench.leader == "tree/simple"
    bench.times["tree/simple"] = 200
    bench.play(30)
    assert bench.times[bench.leader] == 130
    assert bench.play(200).count("tree/simple") < 25
    bench.times["tree/simple"] = 100
    bench.play(60)
    assert bench.leader == "tree/simple"


@seeds
def test_it_follows_a_change_too_small_to_look_wild(seed):
    bench = Bench(seed, noise=0.08)
    bench.times["default"] = 112
    bench.play(500)
    bench.times["tree/simple"] = 125
    bench.play(100)
    assert bench.leader == "default"


def test_overlapping_changes_do_not_make_it_flap():
    drifts = [Drift("tree", range(50, 150)), Drift("ll128", range(100, 400), 1.6), Drift("ring", range(200, 250), 3)]
    tuner = LocalTuner(DefaultPolicy(), 0)
    played = run(Job(INFINIBAND, INFINIBAND.sizes, 400, [Noise(0.03), *drifts]), tuner, 0)
    assert played.losses[-50:].mean() < played.default_losses[-50:].mean() / 2
    assert tuner.policy.evidence[Collective.ALLREDUCE].changes <= 10


@seeds
def test_it_leaves_an_action_that_keeps_stalling(seed):
    bench = Bench(seed)
    bench.play(100)
    erratic = bench.play(
        400, lambda c: bench.rng.uniform(3, 9) if c.action == "tree/simple" and bench.rng.random() < 0.3 else 1
    )
    assert erratic[-200:].count("tree/simple") < 50


@seeds
def test_trials_that_are_never_rewarded_do_not_block_exploring(seed):
    bench = Bench(seed)
    unanswered = bench.play(300, lambda choice: 1 if choice.action == "default" else None)
    assert unanswered.count("default") > 270
    bench.play(400)
    assert bench.leader == "tree/simple"


@seeds
def test_many_jobs_with_late_and_shuffled_rewards_share_their_exploring(seed):
    bench, drawn = Bench(seed), []
    for _ in range(12):
        choices = bench.decide(64)
        drawn += [choice.action for choice in choices]
        for i in bench.rng.permutation(64)[:58]:
            bench.reward(choices[i])
    assert drawn.count("ring/ll") + drawn.count("tree/ll") <= 8
    assert bench.leader == "tree/simple"


@seeds
def test_each_of_two_alternating_masks_gets_its_own_best_action(seed):
    bench, narrow = Bench(seed), (Action.DEFAULT, Action.RING_LL, Action.RING_SIMPLE)
    bench.times["ring/simple"] = 112
    last = {}
    for mask in [narrow, MASK] * 300:
        bench.context = bench.context._replace(mask=mask)
        bench.play(1)
        last[mask] = bench.leader
    assert last == {narrow: "ring/simple", MASK: "tree/simple"}


def test_a_new_size_starts_from_what_its_neighbours_learned():
    bench = Bench(0)
    bench.play(100)
    bench.context = bench.context._replace(size_bytes=2**25)
    bench.times = {action: 2 * time for action, time in TIMES.items()}
    assert bench.play(20).count("tree/simple") >= 16


def test_its_state_does_not_grow_with_history():
    tuner, sizes = LocalTuner(DefaultPolicy(), 0), []
    for seed in range(4):
        run(Job(INFINIBAND, INFINIBAND.sizes[:20], 1000, [Noise(0.03), Stalls(0.01)]), tuner, seed)
        sizes.append(len(policies.dump(tuner.policy)))
    assert max(sizes) < min(1.3 * sizes[0], 100_000)

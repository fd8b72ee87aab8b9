"""The collective time that a job loses on plans, probes included, on random simulated clusters.

A job has up to eight of its cluster's sizes, each called 1 to 100 times a step. The default policy's constants were not
chosen on these clusters. Each figure is the mean over clusters of all the time spent ÷ the best time − 1, in per cent.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import numpy as np

from benchmarks.regret import CONTENDERS, create_policy
from nccl_tuner import Action
from nccl_tuner_offline.clusters.family import random_cluster
from nccl_tuner_offline.simulation.disturbances import Spells, congestion
from nccl_tuner_offline.simulation.planned_job import PlannedJob, run_on_plans
from nccl_tuner_offline.simulation.scenarios import NOISY, QUIET, USUAL
from nccl_tuner_offline.simulation.tuners import LocalTuner, ProbeTimes, SizePlan

CONDITIONS = ("quiet", "noisy", "spells", "drift", "few calls")

MOST_SIZES = 8
MOST_CALLS_PER_STEP = 100
EPOCH_STEPS = 50
SHORT_EPOCH_STEPS = 2
SLOW_SHARE = 0.2

# For the sweeps, in logs of a ratio of times.
LEAST_ADVANTAGE = 0.02
LEAST_SHIFT = 0.15
SHIFTS_TO_BELIEVE = 2


def advantage(times):
    return math.log(times.default_us / times.time_us)


@dataclass
class SweptSize:
    swept: dict[Action, ProbeTimes] = field(default_factory=dict)
    """The latest sweep."""
    shifts: int = 0
    """How many checks in a row have disagreed with it."""

    def fastest(self):
        return max(self.swept, key=lambda action: advantage(self.swept[action]))

    def winner(self):
        if self.swept and advantage(self.swept[self.fastest()]) > LEAST_ADVANTAGE:
            return self.fastest()
        return Action.DEFAULT

    def take_in(self, probed):
        """A whole sweep, or a check. Where `default` runs the fastest pair, a change shows only in their times."""
        if len(probed) >= len(self.swept):
            self.swept = probed
            self.shifts = 0
            return
        for action, times in probed.items():
            moves = np.log(np.divide(times, self.swept[action]))
            shifted = abs(moves).max() > LEAST_SHIFT
            self.shifts = self.shifts + 1 if shifted else 0


class ProbeSweep:
    """Probes every action at every size, and runs the fastest if it beat `default` by 2%.

    It may sweep again every `sweep_epochs`. Or it may probe each size's fastest pair every `check_epochs`, and sweep
    that size once either time has shifted by 15% in two checks running.
    """

    def __init__(self, sweep_epochs=None, check_epochs=None):
        self.sweep_epochs = sweep_epochs
        self.check_epochs = check_epochs
        self.epoch = 0
        self.sizes = {}

    def plan(self, contexts):
        sizes = [self.sizes.setdefault(context.size_bytes, SweptSize()) for context in contexts]
        plans = [SizePlan(size.winner(), self._probes(size, c.mask)) for size, c in zip(sizes, contexts, strict=True)]
        self.epoch += 1

        def report(measured):
            remaining = iter(measured)
            for size, plan in zip(sizes, plans, strict=True):
                size.take_in({action: next(remaining) for action in plan.probes})

        return plans, report

    def _probes(self, size, mask):
        if not size.swept or size.shifts >= SHIFTS_TO_BELIEVE or self._is_due(self.sweep_epochs):
            return [action for action in mask if action is not Action.DEFAULT]
        if size.shifts or self._is_due(self.check_epochs):
            return [size.fastest()]
        return []

    def _is_due(self, period):
        return period is not None and self.epoch % period == 0


SWEEPS = {
    "sweep of probes, once": ProbeSweep,
    "sweep of probes, every 20 epochs": partial(ProbeSweep, sweep_epochs=20),
    "sweep of probes, every 50 epochs": partial(ProbeSweep, sweep_epochs=50),
    "sweep of probes, on a change, checking every 3": partial(ProbeSweep, check_epochs=3),
    "sweep of probes, on a change, checking every 10": partial(ProbeSweep, check_epochs=10),
}


def random_job(condition, seed, epochs):
    cluster = random_cluster(seed)
    rng = np.random.default_rng([seed, 5])
    sizes = sorted(rng.permutation(cluster.sizes)[:MOST_SIZES].tolist())
    calls_per_step = {size_bytes: round(MOST_CALLS_PER_STEP ** rng.random()) for size_bytes in sizes}

    def calls(steps):
        return {size_bytes: count * steps for size_bytes, count in calls_per_step.items()}

    usual = PlannedJob(cluster, calls(EPOCH_STEPS), epochs, USUAL)
    jobs = {
        "quiet": replace(usual, disturbances=QUIET),
        "noisy": replace(usual, disturbances=NOISY),
        "spells": replace(usual, disturbances=(*USUAL, Spells(SLOW_SHARE, seed=seed))),
        "drift": replace(usual, disturbances=(*USUAL, congestion(cluster.at(sizes), epochs))),
        "few calls": replace(usual, calls=calls(SHORT_EPOCH_STEPS)),
    }
    return jobs[condition]


def play(contender, epochs, case):
    condition, seed = case
    planner = SWEEPS[contender]() if contender in SWEEPS else LocalTuner(create_policy(contender), seed)
    return run_on_plans(random_job(condition, seed, epochs), planner, seed).time_lost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clusters", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=0, help="Choose constants on seeds from 1000.")
    parser.add_argument("--epochs", type=int, default=200)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.clusters)

    print("| tuner |", " | ".join(CONDITIONS), "| all | median | worst over no tuning |")
    print("|---" * (len(CONDITIONS) + 4) + "|")
    with ProcessPoolExecutor() as pool:

        def percent_lost(contender):
            """By condition and cluster."""
            lost = pool.map(partial(play, contender, options.epochs), product(CONDITIONS, seeds), chunksize=10)
            return 100 * np.reshape(list(lost), (len(CONDITIONS), -1))

        untuned = percent_lost("always default")
        for contender in CONTENDERS | SWEEPS:
            lost = percent_lost(contender)
            figures = [*lost.mean(axis=1), lost.mean(), np.median(lost), (lost - untuned).max()]
            print(f"| {contender} |", " | ".join(f"{figure:.2f}" for figure in figures), "|", flush=True)


if __name__ == "__main__":
    main()

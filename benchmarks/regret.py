"""Time lost by each policy on random simulated clusters, and how often the interval on the gain holds the truth.

The default policy's constants were not chosen on these clusters.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.peers import Mabwiser, VowpalWabbit
from nccl_tuner.context import locate
from nccl_tuner.learning import policies
from nccl_tuner.learning.evidence.appraisal import Appraisal, gain
from nccl_tuner_offline.clusters.family import random_cluster
from nccl_tuner_offline.reports.blocks import Chart
from nccl_tuner_offline.reports.charts import svg
from nccl_tuner_offline.simulation.job import run
from nccl_tuner_offline.simulation.scenarios import SCENARIOS, scenario
from nccl_tuner_offline.simulation.tuners import LocalTuner

CONTENDERS = {
    "default policy": {"name": "default"},
    "UCB1 0.03": {"name": "ucb1", "width": 0.03},
    "UCB1 0.1": {"name": "ucb1", "width": 0.1},
    "Thompson 0.02": {"name": "thompson", "noise": 0.02},
    "Thompson 0.05": {"name": "thompson", "noise": 0.05},
    "sweep, then fix": {"name": "sweep"},
    "ε-greedy 0.01": {"name": "epsilon_greedy"},
    "PPO": {"name": "ppo"},
    "textbook, log, α = 2": {"name": "textbook", "reward": "log_bandwidth", "step_size": 2},
    "always default": {"name": "always_default"},
}
# Each has the best of the settings that were tried on the first six clusters.
PEERS = {"MABWiser": partial(Mabwiser, 0.03), "Vowpal Wabbit": partial(VowpalWabbit, "--rnd 3 --epsilon 0.005")}
PLOTTED = ("default policy", "UCB1 0.03", "Thompson 0.02", "sweep, then fix", "always default", *PEERS)


def play(case):
    """The loss in each round, and whether the interval covered the true gain."""
    contender, name, seed, rounds = case
    job = scenario(name, cluster := random_cluster(seed), seed, rounds)
    if contender in PEERS:
        return run(job, PEERS[contender](seed), seed).losses, False
    policy = policies.create(policies.SETTINGS.validate_python(CONTENDERS[contender]))
    played = run(job, LocalTuner(policy, seed), seed)
    table = {locate(size)[0]: action for size, action in zip(played.final.sizes, played.learned, strict=True)}
    believed = gain(Appraisal(policy.evidence[cluster.collective]).share(table))
    truth = played.final.times_us[:, 0].sum() / played.learned_times().sum() - 1
    return played.losses, believed.low - 1e-9 <= truth <= believed.high + 1e-9


def score(losses, axis):
    """The geometric mean, in per cent. Runs under 0.1% count as 0.1%, so that none can carry the mean."""
    return np.exp(np.log((100 * losses).clip(0.1)).mean(axis=axis))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clusters", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--plot", metavar="FILE.svg")
    options = parser.parse_args()

    print("| policy |", " | ".join(SCENARIOS), "| all | arithmetic mean | intervals that held |")
    print("|---" * (len(SCENARIOS) + 4) + "|")
    curves = {}
    with ProcessPoolExecutor() as pool:
        for contender in CONTENDERS | PEERS:
            cases = product([contender], SCENARIOS, range(options.clusters), [options.rounds])
            losses, covered = map(np.array, zip(*pool.map(play, cases, chunksize=10), strict=True))
            curves[contender] = score(losses.cumsum(axis=1) / np.arange(1, options.rounds + 1), axis=0)
            by_scenario = score(losses.mean(axis=1).reshape(len(SCENARIOS), -1), axis=1)
            cells = [f"{value:.2f}" for value in (*by_scenario, curves[contender][-1], 100 * losses.mean())]
            held = "" if contender in PEERS else f"{covered.mean():.0%}"
            print(f"| {contender} |", " | ".join(cells), f"| {held} |", flush=True)
    if options.plot:
        lines = {name: dict(enumerate(curve.tolist(), 1)) for name, curve in curves.items() if name in PLOTTED}
        chart = Chart(
            "Time lost while learning (simulated)", "round", "% over the best action, so far", lines, "default policy"
        )
        Path(options.plot).write_text(svg(chart))


if __name__ == "__main__":
    main()

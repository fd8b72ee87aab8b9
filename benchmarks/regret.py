"""Time lost by each policy on random simulated clusters, and how often the interval on the gain holds the truth.

The default policy's constants were not chosen on these clusters.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.peers import Mabwiser, VowpalWabbit
from nccl_tuner import Action
from nccl_tuner.context import Context
from nccl_tuner.learning import policies
from nccl_tuner.learning.evidence import gains
from nccl_tuner.learning.evidence.proof import Proof
from nccl_tuner_offline.clusters.family import random_cluster
from nccl_tuner_offline.reports.blocks import Chart
from nccl_tuner_offline.reports.charts import svg
from nccl_tuner_offline.simulation.disturbances import true_timings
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


def create_policy(contender):
    return policies.create(policies.SETTINGS.validate_python(CONTENDERS[contender]))


class Played(NamedTuple):
    losses: np.ndarray
    """In each round."""
    covered: bool | None
    """Whether the interval on the gain held the truth. None if there was no interval to test."""


def play(case):
    contender, name, seed, rounds = case
    job = scenario(name, random_cluster(seed), seed, rounds)
    if contender in PEERS:
        return Played(run(job, PEERS[contender](seed), seed).losses, None)
    policy = create_policy(contender)
    played = run(job, LocalTuner(policy, seed), seed)
    return Played(played.losses, interval_covers(policy, job))


def interval_covers(policy, job):
    """The gain is that of the leaders that were compared with `default`. Every other size counts as untuned.

    Without such a leader the interval has no width and could not miss, so the answer is None.
    """
    cluster = job.cluster
    series = policy.evidence[cluster.collective]
    proof = Proof(series)
    sites = list(series.sites.values())
    sizes = [min(max(site.typical_size(), min(cluster.sizes)), max(cluster.sizes)) for site in sites]
    shares = []
    compared_leaders = []
    for site in sites:
        leader = policy.leader(Context(cluster.collective, site.size_bytes, cluster.actions))
        advantage = proof.advantage(site, leader)
        shares.append(gains.share(series, site, advantage))
        compared_leaders.append(leader if advantage else Action.DEFAULT)
    if not any(share.advantage for share in shares):
        return None

    final = true_timings(cluster.at(sizes), job.disturbances, job.rounds - 1)
    calls = np.array([site.calls for site in sites])
    true_gain = float(calls @ final.default_us / (calls @ final.under(compared_leaders)) - 1)
    believed = gains.gain(shares)
    return believed.low <= true_gain <= believed.high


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
            runs = list(pool.map(play, cases, chunksize=10))
            losses = np.array([played.losses for played in runs])
            covered = [played.covered for played in runs if played.covered is not None]
            curves[contender] = score(losses.cumsum(axis=1) / np.arange(1, options.rounds + 1), axis=0)
            by_scenario = score(losses.mean(axis=1).reshape(len(SCENARIOS), -1), axis=1)
            cells = [f"{value:.2f}" for value in (*by_scenario, curves[contender][-1], 100 * losses.mean())]
            held = f"{np.mean(covered):.0%} of {len(covered)}" if covered else ""
            print(f"| {contender} |", " | ".join(cells), f"| {held} |", flush=True)
    if options.plot:
        lines = {name: dict(enumerate(curve.tolist(), 1)) for name, curve in curves.items() if name in PLOTTED}
        chart = Chart(
            "Time lost while learning (simulated)", "round", "% over the best action, so far", lines, "default policy"
        )
        Path(options.plot).write_text(svg(chart))


if __name__ == "__main__":
    main()

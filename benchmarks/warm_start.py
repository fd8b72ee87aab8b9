"""Time lost by a job in its first 50 rounds, cold and after a full sweep was imported, on random simulated clusters.

A `seeded` job has a fingerprint that the import lacks. A job may run 30% slower than the sweep throughout. After a
stale sweep, whose forced actions have traded places, the figure is for rounds 251 to 300.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from nccl_tuner.learning import policies
from nccl_tuner.learning.observations import ImportedTime, pair_up
from nccl_tuner_offline.clusters.family import random_cluster
from nccl_tuner_offline.simulation.job import Job, run
from nccl_tuner_offline.simulation.scenarios import USUAL
from nccl_tuner_offline.simulation.tuners import LocalTuner

ROUNDS = 300
SCORED_ROUNDS = 50
SWEEP_NOISE = 0.02
SWEEP_REPEATS = 2  # nccl-tests times each size in place and out of place.
JOB_SLOWDOWN = 1.3


def sweep(cluster, rng):
    times = []
    for size_bytes, row in zip(cluster.sizes, cluster.times_us, strict=True):
        for action, true_us in zip(cluster.actions, row, strict=True):
            measured_us = true_us * rng.lognormal(0, SWEEP_NOISE, SWEEP_REPEATS)
            times += [ImportedTime(cluster.collective, size_bytes, action, time_us) for time_us in measured_us.tolist()]
    return pair_up(times)


def losses(cluster, swept, seeded, seed, rounds):
    """`swept` is the cluster as the sweep saw it, or None for a cold start."""
    policy = policies.create(policies.DefaultSettings())
    if swept:
        times = sweep(swept, np.random.default_rng([seed, 3]))
        policy.take_in(times, new=times)
    if seeded:
        hints = {collective: series.as_hint() for collective, series in policy.evidence.items()}
        policy = policies.create(policies.DefaultSettings(), hints)
    return run(Job(cluster, cluster.sizes, rounds, USUAL), LocalTuner(policy, seed), seed).losses


def main(clusters=60):
    means = defaultdict(list)
    for seed in range(clusters):
        cluster = random_cluster(seed)
        faster = replace(cluster, times_us=cluster.times_us / JOB_SLOWDOWN)
        traded_us = np.roll(cluster.forced_us, shift=1, axis=1)
        stale = replace(cluster, times_us=np.column_stack([cluster.default_us, traded_us]))
        cold = losses(cluster, None, False, seed, ROUNDS)
        results = {"cold": cold[:SCORED_ROUNDS], "cold, late": cold[-SCORED_ROUNDS:]}
        for name, seeded in (("imported", False), ("seeded", True)):
            results[name] = losses(cluster, cluster, seeded, seed, SCORED_ROUNDS)
            results[f"{name}, job slower"] = losses(cluster, faster, seeded, seed, SCORED_ROUNDS)
            results[f"{name}, stale, late"] = losses(cluster, stale, seeded, seed, ROUNDS)[-SCORED_ROUNDS:]
        for name, loss in results.items():
            means[name].append(loss.mean())
    for name, by_cluster in means.items():
        print(f"{name:24} mean {np.mean(by_cluster):.2%}, median {np.median(by_cluster):.2%}")


if __name__ == "__main__":
    main()

"""Time lost by a job in its first 50 rounds, cold and after a full sweep was imported, on random simulated clusters.

A `seeded` job has a fingerprint that the import lacks. A job may run 30% slower than the sweep throughout. After a
stale sweep, whose forced actions have traded places, the figure is for rounds 251 to 300.
"""

from dataclasses import replace

import numpy as np

from nccl_tuner.learning.policies.default import DefaultPolicy
from nccl_tuner_offline.clusters.family import random_cluster
from nccl_tuner_offline.simulation.disturbances import Noise, Stalls
from nccl_tuner_offline.simulation.job import Job, run
from nccl_tuner_offline.simulation.tuners import LocalTuner


def losses(cluster, swept, seeded, seed, rounds):
    """`swept` is the cluster as the sweep saw it: two times for each size and action, as nccl-tests gives."""
    policy, rng = DefaultPolicy(), np.random.default_rng([seed, 3])
    if swept:
        cells = zip(swept.sizes, swept.times_us, strict=True)
        sweep = {
            (s, a): t * rng.lognormal(0, 0.02, 2) for s, row in cells for a, t in zip(swept.actions, row, strict=True)
        }
        policy.take_in(cluster.collective, sweep)
    if seeded:
        policy = DefaultPolicy(evidence={c: series.as_hint() for c, series in policy.evidence.items()})
    return run(Job(cluster, cluster.sizes, rounds, (Noise(0.03), Stalls(0.005))), LocalTuner(policy, seed), seed).losses


def main(clusters=60):
    found = {}
    for seed, cluster in enumerate(map(random_cluster, range(clusters))):
        faster = replace(cluster, times_us=cluster.times_us / 1.3)
        stale = replace(
            cluster, times_us=np.column_stack([cluster.times_us[:, 0], np.roll(cluster.times_us[:, 1:], 1, 1)])
        )
        cold = losses(cluster, None, False, seed, 300)
        results = {"cold": cold[:50], "cold, late": cold[250:]}
        for name, seeded in (("imported", False), ("seeded", True)):
            results[name] = losses(cluster, cluster, seeded, seed, 50)
            results[f"{name}, job slower"] = losses(cluster, faster, seeded, seed, 50)
            results[f"{name}, stale, late"] = losses(cluster, stale, seeded, seed, 300)[250:]
        for name, loss in results.items():
            found.setdefault(name, []).append(loss.mean())
    for name, means in found.items():
        print(f"{name:24} mean {np.mean(means):.2%}, median {np.median(means):.2%}")


if __name__ == "__main__":
    main()

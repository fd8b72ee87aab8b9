"""The default policy's CPU time for a decision and its reward, and its memory, early and late in a long run."""

import gc
import time
import tracemalloc

import numpy as np

from nccl_tuner.context import Context
from nccl_tuner.learning import policies
from nccl_tuner.learning.observations import Observation
from nccl_tuner.learning.policies.default.policy import DefaultPolicy
from nccl_tuner.vocabulary import Collective
from nccl_tuner_offline.clusters.builtin import CLUSTERS


def cycles(policy, cluster, batch, count, rng):
    """CPU microseconds per cycle, with 3% noise and 0.5% stalls. Making up the times is not counted."""
    rows = np.arange(count) % len(cluster.sizes)
    contexts = [Context(cluster.collective, cluster.sizes[row], cluster.actions) for row in rows]
    factors = rng.lognormal(0, 0.03, count) * np.where(rng.random(count) < 0.005, rng.uniform(2, 10, count), 1)
    times = [
        dict(zip(cluster.actions, row, strict=True)) for row in (cluster.times_us[rows] * factors[:, None]).tolist()
    ]
    start = time.process_time()
    for first in range(0, count, batch):
        choices = policy.decide(contexts[first : first + batch], rng)
        policy.learn([Observation(choice, times[i][choice.action]) for i, choice in enumerate(choices, first)])
    return (time.process_time() - start) / count * 1e6


def memory(policy, cluster):
    """Kilobytes on the heap for a copy of the policy that has just answered every size."""
    state = policies.dump(policy)
    policies.load("default", state)
    gc.collect()
    tracemalloc.start()
    copy = policies.load("default", state)
    copy.refresh()
    for size in cluster.sizes:
        copy.probabilities(Context(cluster.collective, size, cluster.actions))
    gc.collect()
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return used / 1e3, len(state) / 1e3


def main():
    print("cluster     sizes actions batch | µs: first 300 rounds, late | KB in memory, saved: early, late")
    for name, count in (("infiniband", 1), ("infiniband", 20), ("collnet", 20)):
        cluster = CLUSTERS[name].timings(Collective.ALLREDUCE, [2 ** (29 - i) for i in reversed(range(count))])
        for batch in (1, 64):
            rng, fresh = np.random.default_rng(0), [DefaultPolicy() for _ in range(5)]
            early = np.median([cycles(policy, cluster, batch, 300 * count, rng) for policy in fresh])
            policy = fresh[0]
            small = memory(policy, cluster)
            cycles(policy, cluster, batch, 200_000, rng)
            late = cycles(policy, cluster, batch, 50_000, rng)
            sizes = " ".join(f"{kilobytes:5.0f}" for kilobytes in (*small, *memory(policy, cluster)))
            print(f"{name:11} {count:5} {len(cluster.actions):7} {batch:5} | {early:6.1f} {late:6.1f} | {sizes}")


if __name__ == "__main__":
    main()

"""Named conditions under which policies are compared."""

from dataclasses import replace

import numpy as np

from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.simulation.disturbances import Drift, Noise, Stalls, leading_family
from nccl_tuner_offline.simulation.job import Job

SCENARIOS = ("quiet", "noisy", "drift", "few-sizes", "ragged", "delayed")


def scenario(name: str, cluster: Timings, seed: int, rounds: int = 300) -> Job:
    usual = Job(cluster, cluster.sizes, rounds, (Noise(0.03), Stalls(0.005)))
    few = np.random.default_rng([seed, 2]).permutation(cluster.sizes)[:3]
    congestion = Drift(leading_family(cluster), range(rounds // 3, 2 * rounds // 3))
    return {
        "quiet": replace(usual, disturbances=(Noise(0.02), Stalls(0.002))),
        "noisy": replace(usual, disturbances=(Noise(0.1), Stalls(0.02))),
        "drift": replace(usual, disturbances=(*usual.disturbances, congestion)),
        "few-sizes": replace(usual, sizes=sorted(few.tolist())),
        "ragged": replace(usual, ragged=True),
        "delayed": replace(usual, delay=2),
    }[name]

"""Named conditions under which policies are compared on decisions."""

from dataclasses import replace

import numpy as np

from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.simulation.disturbances import Noise, Stalls, congestion
from nccl_tuner_offline.simulation.job import Job

SCENARIOS = ("quiet", "noisy", "drift", "few-sizes", "ragged", "delayed")

QUIET = (Noise(deviation=0.02), Stalls(share=0.002))
USUAL = (Noise(deviation=0.03), Stalls(share=0.005))
NOISY = (Noise(deviation=0.1), Stalls(share=0.02))

_FEW_SIZES = 3
_DELAY_ROUNDS = 2


def scenario(name: str, cluster: Timings, seed: int, rounds: int = 300) -> Job:
    usual = Job(cluster, cluster.sizes, rounds, USUAL)
    shuffled_sizes = np.random.default_rng([seed, 2]).permutation(cluster.sizes).tolist()
    jobs = {
        "quiet": replace(usual, disturbances=QUIET),
        "noisy": replace(usual, disturbances=NOISY),
        "drift": replace(usual, disturbances=(*USUAL, congestion(cluster, rounds))),
        "few-sizes": replace(usual, sizes=sorted(shuffled_sizes[:_FEW_SIZES])),
        "ragged": replace(usual, ragged=True),
        "delayed": replace(usual, delay=_DELAY_ROUNDS),
    }
    return jobs[name]

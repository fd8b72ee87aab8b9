"""A wide family of random clusters, to choose a policy's constants on and to check that they generalise."""

from dataclasses import replace

import numpy as np

from simulators.latency import Cluster
from simulators.timings import Timings
from tuner.evidence.prior import Array
from tuner.vocabulary import Algorithm, Collective, Protocol


def random_cluster(seed: int) -> Timings:
    """4 to 11 actions at up to 30 sizes, with cliffs and rough cells. In one of four, physics is no guide."""
    rng = np.random.default_rng([seed, 7])
    nodes = int(rng.choice([1, 1, 1, 2, 2, 4, 16]))
    collective = Collective.ALLREDUCE if rng.random() < 0.7 else Collective.ALLGATHER
    nvlink = collective is Collective.ALLGATHER or rng.random() < 0.85
    cluster = Cluster(
        description=f"random cluster {seed}",
        nodes=nodes,
        ranks=nodes * int(rng.choice([2, 4, 8, 8])),
        busbw=float(np.exp(rng.uniform(np.log(6), np.log(700)))),
        nvlink=nvlink,
        nvls=nvlink and rng.random() < 0.35,
        collnet=nodes > 1 and rng.random() < 0.35,
    )
    wrongness = rng.uniform(0.05, 0.3)
    names = [*Algorithm, *Protocol, *cluster.actions(collective)[1:]]
    surprises = {str(name): tuple(np.exp(wrongness * rng.standard_normal(2))) for name in names}

    count = int(rng.choice([1, 2, 4, 8, 12, 16, 18, 20, 22, 26, 30]))
    stride = 2 if count <= 12 and rng.random() < 0.5 else 1
    first = int(rng.integers(max(3, 14 - count), 34 - (count - 1) * stride))
    sizes = [2 ** (first + stride * i) for i in range(count)]
    timings = replace(cluster, surprises=surprises).timings(collective, sizes)

    forced, rows = timings.times_us[:, 1:], np.arange(count)
    picked = timings.default_runs() - 1
    forced = forced * np.exp(_blemishes(rng, forced.shape))
    if rng.random() < 0.25:
        order = rng.permutation(forced.shape[1])
        forced, picked = forced[:, order], np.argsort(order)[picked]
    default = forced[rows, picked] * np.exp(rng.uniform(0, 0.025) * rng.standard_normal(count))
    return replace(timings, times_us=np.column_stack([default, forced]))


def _blemishes(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Log factors that no smooth model foresees: scatter in every cell, and stretches where an action is off."""
    blemishes = rng.uniform(0.005, 0.06) * rng.standard_normal(shape)
    for _ in range(rng.poisson(0.4 * shape[1])):
        start = rng.integers(shape[0])
        blemishes[start : start + rng.integers(1, 12), rng.integers(shape[1])] += rng.normal(0.15, 0.3)
    return blemishes

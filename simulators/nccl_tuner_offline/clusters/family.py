"""A wide family of random clusters, to choose a policy's constants on and to check that they generalise."""

from dataclasses import replace

import numpy as np

from nccl_tuner.learning.evidence.prior import Array
from nccl_tuner.vocabulary import Algorithm, Collective, Protocol
from nccl_tuner_offline.clusters.builtin import Cluster
from nccl_tuner_offline.clusters.cost_model import AMPERE, BLACKWELL, HOPPER, Graph, Topology
from nccl_tuner_offline.clusters.timings import Timings


def random_cluster(seed: int) -> Timings:
    """4 to 11 actions at up to 30 sizes, with cliffs and rough cells. In one of four, physics is no guide."""
    rng = np.random.default_rng([seed, 7])
    nodes = int(rng.choice([1, 1, 1, 2, 2, 4, 16]))
    collective = Collective.ALLREDUCE if rng.random() < 0.7 else Collective.ALLGATHER
    cluster = _hardware(rng, nodes, collective)

    count = int(rng.choice([1, 2, 4, 8, 12, 16, 18, 20, 22, 26, 30]))
    stride = 2 if count <= 12 and rng.random() < 0.5 else 1
    first = int(rng.integers(max(3, 14 - count), 34 - (count - 1) * stride))
    sizes = [2 ** (first + stride * i) for i in range(count)]
    timings = cluster.timings(collective, sizes)

    forced, rows = timings.times_us[:, 1:], np.arange(count)
    picked = timings.default_runs() - 1
    forced = forced * np.exp(_blemishes(rng, forced.shape))
    if rng.random() < 0.25:
        order = rng.permutation(forced.shape[1])
        forced, picked = forced[:, order], np.argsort(order)[picked]
    default = forced[rows, picked] * np.exp(rng.uniform(0, 0.025) * rng.standard_normal(count))
    return replace(timings, times_us=np.column_stack([default, forced]))


def _hardware(rng: np.random.Generator, nodes: int, collective: Collective) -> Cluster:
    busbw = float(np.exp(rng.uniform(np.log(6), np.log(700))))
    gpu, channels = AMPERE if busbw < 150 else HOPPER if busbw < 450 else BLACKWELL, max(round(busbw / 24), 2)
    ring = Graph(channels, busbw / channels, busbw / channels)
    nvlink = collective is Collective.ALLGATHER or rng.random() < 0.85
    offload = Graph(8, busbw / 7, busbw / 7)
    nvls = offload if nvlink and gpu is not AMPERE and rng.random() < 0.8 else None
    collnet = offload if rng.random() < 0.35 else None
    topology = Topology(nodes, nodes * int(rng.choice([2, 4, 8, 8])), gpu, ring, None, nvls, collnet, nvlink)

    # NCCL's model is off by a factor for each algorithm, another for each protocol, and a third for each pair.
    pairs, wrongness = topology.actions(collective)[1:], rng.uniform(0.05, 0.3)
    errors = {str(name): wrongness * rng.standard_normal(3) for name in (*Algorithm, *Protocol, *pairs)}
    factors = {pair: np.exp(np.sum([errors[name] for name in (pair, *pair.split("/"))], axis=0)) for pair in pairs}
    surprises = {str(pair): (slower, wider, max(knee, 0.6)) for pair, (slower, wider, knee) in factors.items()}
    return Cluster("a random cluster", topology, surprises)


def _blemishes(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Log factors that no smooth model foresees: scatter in every cell, and stretches where an action is off."""
    blemishes = rng.uniform(0.005, 0.06) * rng.standard_normal(shape)
    for _ in range(rng.poisson(0.4 * shape[1])):
        start = rng.integers(shape[0])
        blemishes[start : start + rng.integers(1, 12), rng.integers(shape[1])] += rng.normal(0.15, 0.3)
    return blemishes

"""A wide family of random clusters, to choose a policy's constants on and to check that they generalise.

A seed names a cluster only while the draws keep their order.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from nccl_tuner.learning.arrays import Array
from nccl_tuner.vocabulary import Action, Algorithm, Collective, Protocol
from nccl_tuner_offline.clusters.builtin import Cluster, Surprise
from nccl_tuner_offline.clusters.cost_model import Topology
from nccl_tuner_offline.clusters.hardware import AMPERE, BLACKWELL, HOPPER, Generation, Graph
from nccl_tuner_offline.clusters.timings import Timings

_STREAM = 7  # Keeps these draws apart from those of a job with the same seed.

# In a list to choose from, a repeat makes a value more likely. A range is drawn from evenly.
_NODE_COUNTS = (1, 1, 1, 2, 2, 4, 16)
_RANKS_PER_NODE = (2, 4, 8, 8)
_ALLREDUCE_CHANCE = 0.7
_NVLINK_CHANCE = 0.85
_NVLS_CHANCE = 0.8
_COLLNET_CHANCE = 0.35

_BUSBW_RANGE_GBPS = (6, 700)
_HOPPER_FROM_GBPS = 150
_BLACKWELL_FROM_GBPS = 450
_CHANNEL_GBPS = 24
_OFFLOAD_CHANNELS = 8

_SIZE_COUNTS = (1, 2, 4, 8, 12, 16, 18, 20, 22, 26, 30)
_MOST_SPARSE_SIZES = 12
_SPARSE_CHANCE = 0.5
_SMALLEST_LOG2_BYTES = 3
_LARGEST_LOG2_BYTES = 33
_ALWAYS_REACHED_LOG2_BYTES = 13

# Spreads are standard deviations of the log of a factor.
_MODEL_SPREAD_RANGE = (0.05, 0.3)
_SCATTER_SPREAD_RANGE = (0.005, 0.06)
_DEFAULT_SPREAD_RANGE = (0, 0.025)
_SOFTEST_KNEE = 0.6
_CLIFFS_PER_PAIR = 0.4
_MOST_SIZES_IN_A_CLIFF = 11
_CLIFF_MEAN = 0.15
_CLIFF_SPREAD = 0.3
_SHUFFLE_CHANCE = 0.25


def random_cluster(seed: int) -> Timings:
    """4 to 11 actions at up to 30 sizes, with cliffs and rough cells. In one of four, physics is no guide."""
    rng = np.random.default_rng([seed, _STREAM])
    nodes = int(rng.choice(_NODE_COUNTS))
    collective = Collective.ALLREDUCE if rng.random() < _ALLREDUCE_CHANCE else Collective.ALLGATHER
    topology = _topology(rng, nodes, collective)
    cluster = Cluster("a random cluster", topology, _surprises(rng, topology.pairs(collective)))
    smooth = cluster.timings(collective, _sizes(rng))

    size_count, pair_count = smooth.forced_us.shape
    forced_us = smooth.forced_us * np.exp(_blemishes(rng, size_count, pair_count))
    picked_by_nccl = smooth.default_runs() - 1  # Among the pairs, which follow `default`.
    default_us = forced_us[np.arange(size_count), picked_by_nccl]
    if rng.random() < _SHUFFLE_CHANCE:
        forced_us = forced_us[:, rng.permutation(pair_count)]

    default_spread = rng.uniform(*_DEFAULT_SPREAD_RANGE)
    default_us = default_us * np.exp(default_spread * rng.standard_normal(size_count))
    return replace(smooth, times_us=np.column_stack([default_us, forced_us]))


def _topology(rng: Generator, nodes: int, collective: Collective) -> Topology:
    slowest, fastest = _BUSBW_RANGE_GBPS
    busbw = float(np.exp(rng.uniform(np.log(slowest), np.log(fastest))))
    gpu = _generation(busbw)
    channels = max(round(busbw / _CHANNEL_GBPS), 2)
    ring = Graph(channels, inside=busbw / channels, between=busbw / channels)
    offload_gbps = busbw / (_OFFLOAD_CHANNELS - 1)
    offload = Graph(_OFFLOAD_CHANNELS, inside=offload_gbps, between=offload_gbps)

    # Without NVLink, an allgather would have too few pairs to choose from.
    has_nvlink = collective is Collective.ALLGATHER or rng.random() < _NVLINK_CHANCE
    has_nvls = has_nvlink and gpu is not AMPERE and rng.random() < _NVLS_CHANCE
    has_collnet = rng.random() < _COLLNET_CHANCE
    ranks_per_node = int(rng.choice(_RANKS_PER_NODE))
    return Topology(
        nodes=nodes,
        ranks=nodes * ranks_per_node,
        gpu=gpu,
        ring=ring,
        nvls=offload if has_nvls else None,
        collnet=offload if has_collnet else None,
        nvlink=has_nvlink,
    )


def _generation(busbw: float) -> Generation:
    if busbw < _HOPPER_FROM_GBPS:
        return AMPERE
    return HOPPER if busbw < _BLACKWELL_FROM_GBPS else BLACKWELL


def _surprises(rng: Generator, pairs: Sequence[Action]) -> dict[Action, Surprise]:
    """NCCL's model is off by a factor for each algorithm, another for each protocol, and a third for each pair."""
    spread = rng.uniform(*_MODEL_SPREAD_RANGE)
    log_errors: dict[str | None, Array] = {
        name: spread * rng.standard_normal(len(Surprise._fields)) for name in (*Algorithm, *Protocol, *pairs)
    }
    surprises = {}
    for pair in pairs:
        log_factors = log_errors[pair] + log_errors[pair.algorithm] + log_errors[pair.protocol]
        latency_factor, bandwidth_factor, knee = np.exp(log_factors)
        surprises[pair] = Surprise(latency_factor, bandwidth_factor, max(knee, _SOFTEST_KNEE))
    return surprises


def _sizes(rng: Generator) -> list[int]:
    """Powers of two in a row, or, if they are few, perhaps every other one."""
    count = int(rng.choice(_SIZE_COUNTS))
    is_sparse = count <= _MOST_SPARSE_SIZES and rng.random() < _SPARSE_CHANCE
    stride = 2 if is_sparse else 1
    lowest_start = max(_SMALLEST_LOG2_BYTES, _ALWAYS_REACHED_LOG2_BYTES - (count - 1))
    highest_start = _LARGEST_LOG2_BYTES - (count - 1) * stride
    start = int(rng.integers(lowest_start, highest_start + 1))
    return [2 ** (start + stride * place) for place in range(count)]


def _blemishes(rng: Generator, size_count: int, pair_count: int) -> Array:
    """Log factors that no smooth model foresees: scatter in every cell, and cliffs, over which one pair is off."""
    spread = rng.uniform(*_SCATTER_SPREAD_RANGE)
    blemishes = spread * rng.standard_normal((size_count, pair_count))
    for _ in range(rng.poisson(_CLIFFS_PER_PAIR * pair_count)):
        start = rng.integers(size_count)
        length = rng.integers(1, _MOST_SIZES_IN_A_CLIFF + 1)
        pair = rng.integers(pair_count)
        blemishes[start : start + length, pair] += rng.normal(_CLIFF_MEAN, _CLIFF_SPREAD)
    return blemishes

"""Simulated clusters. NCCL's cost model makes the `default` choice, and the truth departs from that model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner_offline.clusters.cost_model import Topology
from nccl_tuner_offline.clusters.curves import Curve
from nccl_tuner_offline.clusters.hardware import AMPERE, BLACKWELL, HOPPER, Graph
from nccl_tuner_offline.clusters.timings import Timings

SIZES = tuple(2**power for power in range(10, 31))
"""1 KiB to 1 GiB."""


class Surprise(NamedTuple):
    """How a pair's true curve departs from what NCCL expects. Each factor is true ÷ expected."""

    latency_factor: float
    bandwidth_factor: float
    knee: float


@dataclass(frozen=True)
class Cluster:
    description: str
    topology: Topology
    surprises: Mapping[Action, Surprise]

    def curve(self, collective: Collective, pair: Action) -> Curve:
        expected = self.topology.expected(collective, pair)
        surprise = self._surprise(pair)
        return Curve(
            latency_us=expected.latency_us * surprise.latency_factor,
            algbw=expected.algbw * surprise.bandwidth_factor,
            knee=surprise.knee,
        )

    def timings(self, collective: Collective, sizes: Sequence[int] = SIZES) -> Timings:
        topology = self.topology
        pairs = topology.pairs(collective)
        size_bytes = np.array(sizes, float)
        forced_us = np.column_stack([self.curve(collective, pair).times(size_bytes) for pair in pairs])
        picked_by_nccl = topology.times(collective, pairs, sizes).argmin(axis=1)
        default_us = forced_us[np.arange(len(sizes)), picked_by_nccl]
        times_us = np.column_stack([default_us, forced_us])
        return Timings(collective, topology.nodes, topology.ranks, (Action.DEFAULT, *pairs), tuple(sizes), times_us)

    def resized(self, nodes: int, ranks: int) -> Self:
        """A group of another shape on the same hardware, which nobody has measured."""
        return replace(self, topology=replace(self.topology, nodes=nodes, ranks=ranks))

    def _surprise(self, pair: Action) -> Surprise:
        """A pair that was not measured takes the median of those with its protocol, or failing that of all."""
        if pair in self.surprises:
            return self.surprises[pair]
        alike = [surprise for other, surprise in self.surprises.items() if other.protocol is pair.protocol]
        return Surprise(*np.median(alike or list(self.surprises.values()), axis=0).tolist())


# `benchmarks/fit_clusters.py` prints the surprises. `docs/offline.md` credits the measurements behind them.
CLUSTERS = {
    "pcie": Cluster(
        "4 RTX A6000, in NVLink pairs joined by PCIe",
        Topology(nodes=1, ranks=4, gpu=AMPERE, ring=Graph(4, 9, 9), tree=Graph(4, 15, 15), nvlink=False),
        {
            Action.RING_LL: Surprise(0.934, 0.233, 1.97),
            Action.RING_SIMPLE: Surprise(0.962, 0.278, 1.1),
            Action.TREE_LL: Surprise(0.934, 0.71, 0.947),
            Action.TREE_SIMPLE: Surprise(1.19, 0.362, 1.11),
        },
    ),
    "nvswitch": Cluster(
        "4 H100 on NVSwitch",
        Topology(nodes=1, ranks=4, gpu=HOPPER, ring=Graph(12, 30, 30), nvls=Graph(4, 60, 60)),
        {
            Action.NVLS_SIMPLE: Surprise(0.962, 1.58, 0.755),
            Action.RING_LL: Surprise(2.29, 1.04, 1.65),
            Action.RING_LL128: Surprise(0.952, 0.962, 1.03),
            Action.RING_SIMPLE: Surprise(0.562, 1.01, 0.761),
            Action.TREE_SIMPLE: Surprise(1.11, 1.05, 0.697),
        },
    ),
    "infiniband": Cluster(
        "2 nodes of 8 GPUs on a fast fabric",
        Topology(nodes=2, ranks=16, gpu=HOPPER, ring=Graph(16, 24, 24)),
        {
            Action.RING_LL: Surprise(1.71, 1.14, 0.707),
            Action.RING_LL128: Surprise(1.22, 1.38, 0.55),
            Action.RING_SIMPLE: Surprise(1.94, 1.78, 0.55),
            Action.TREE_LL: Surprise(1.51, 2.12, 0.684),
            Action.TREE_LL128: Surprise(1.01, 0.952, 0.83),
            Action.TREE_SIMPLE: Surprise(0.99, 1.11, 0.752),
        },
    ),
    "collnet": Cluster(
        "2 nodes of 8 B200 on InfiniBand with SHARP",
        Topology(nodes=2, ranks=16, gpu=BLACKWELL, ring=Graph(8, 20, 20), collnet=Graph(8, 45, 45)),
        {
            Action.COLLNET_CHAIN_SIMPLE: Surprise(18.2, 1.07, 1),
            Action.COLLNET_DIRECT_SIMPLE: Surprise(6.46, 0.44, 0.55),
            Action.RING_LL128: Surprise(7.85, 0.898, 0.556),
            Action.RING_SIMPLE: Surprise(1.85, 1.08, 0.55),
            Action.TREE_LL128: Surprise(8.83, 0.116, 0.7),
        },
    ),
}

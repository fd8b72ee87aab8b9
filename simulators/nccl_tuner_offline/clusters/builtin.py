"""Simulated clusters. NCCL's cost model makes the `default` choice, and the truth departs from that model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner_offline.clusters.cost_model import AMPERE, BLACKWELL, HOPPER, Graph, Topology
from nccl_tuner_offline.clusters.curves import Curve
from nccl_tuner_offline.clusters.timings import Timings

SIZES = tuple(2**power for power in range(10, 31))


@dataclass(frozen=True)
class Cluster:
    description: str
    topology: Topology
    surprises: Mapping[str, tuple[float, float, float]]
    """A pair's true ÷ expected latency, the same for bandwidth, and its knee. Other pairs follow their protocol."""

    def curve(self, collective: Collective, pair: Action) -> Curve:
        latency, bandwidth = self.topology.expected(collective, pair)
        kin = [factors for other, factors in self.surprises.items() if other.endswith(f"/{pair.protocol}")]
        slower, wider, knee = self.surprises.get(pair) or np.median(kin or [*self.surprises.values()], axis=0).tolist()
        return Curve(latency * slower, bandwidth * wider, knee)

    def timings(self, collective: Collective, sizes: Sequence[int] = SIZES) -> Timings:
        topology, actions = self.topology, self.topology.actions(collective)
        picked = topology.times(collective, actions[1:], sizes).argmin(axis=1)
        forced = np.column_stack([self.curve(collective, pair).times(np.array(sizes, float)) for pair in actions[1:]])
        times = np.column_stack([forced[np.arange(len(sizes)), picked], forced])
        return Timings(collective, topology.nodes, topology.ranks, actions, tuple(sizes), times)

    def resized(self, nodes: int, ranks: int) -> Self:
        """A group of another shape on the same hardware, which nobody has measured."""
        return replace(self, topology=replace(self.topology, nodes=nodes, ranks=ranks))


# `benchmarks/fit_clusters.py` prints the surprises. `docs/offline.md` credits the measurements behind them.
CLUSTERS = {
    "pcie": Cluster(
        "4 RTX A6000, in NVLink pairs joined by PCIe",
        Topology(1, 4, AMPERE, ring=Graph(4, 9, 9), tree=Graph(4, 15, 15), nvlink=False),
        {
            "ring/ll": (0.934, 0.233, 1.97),
            "ring/simple": (0.962, 0.278, 1.1),
            "tree/ll": (0.934, 0.71, 0.947),
            "tree/simple": (1.19, 0.362, 1.11),
        },
    ),
    "nvswitch": Cluster(
        "4 H100 on NVSwitch",
        Topology(1, 4, HOPPER, ring=Graph(12, 30, 30), nvls=Graph(4, 60, 60)),
        {
            "nvls/simple": (0.962, 1.58, 0.755),
            "ring/ll": (2.29, 1.04, 1.65),
            "ring/ll128": (0.952, 0.962, 1.03),
            "ring/simple": (0.562, 1.01, 0.761),
            "tree/simple": (1.11, 1.05, 0.697),
        },
    ),
    "infiniband": Cluster(
        "2 nodes of 8 GPUs on a fast fabric",
        Topology(2, 16, HOPPER, ring=Graph(16, 24, 24)),
        {
            "ring/ll": (1.71, 1.14, 0.707),
            "ring/ll128": (1.22, 1.38, 0.55),
            "ring/simple": (1.94, 1.78, 0.55),
            "tree/ll": (1.51, 2.12, 0.684),
            "tree/ll128": (1.01, 0.952, 0.83),
            "tree/simple": (0.99, 1.11, 0.752),
        },
    ),
    "collnet": Cluster(
        "2 nodes of 8 B200 on InfiniBand with SHARP",
        Topology(2, 16, BLACKWELL, ring=Graph(8, 20, 20), collnet=Graph(8, 45, 45)),
        {
            "collnet_chain/simple": (18.2, 1.07, 1),
            "collnet_direct/simple": (6.46, 0.44, 0.55),
            "ring/ll128": (7.85, 0.898, 0.556),
            "ring/simple": (1.85, 1.08, 0.55),
            "tree/ll128": (8.83, 0.116, 0.7),
        },
    ),
}

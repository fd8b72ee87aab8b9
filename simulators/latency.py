"""A latency model of a cluster, and of the mistakes that NCCL's own model makes about it.

NCCL expects latency + size/bandwidth, with step counts, hop latencies and protocol efficiencies after its
`src/graph/tuning.cc`, and picks the least. The truth departs from that by a few factors, so that `default` is
right at most sizes and wrong at some. The clusters are plausible, not fitted to any machine.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from simulators.timings import Timings
from tuner.bandwidth import bus_factor
from tuner.vocabulary import ACTIONS, Action, Algorithm, Collective, Mask, Protocol

SIZES = tuple(2**power for power in range(10, 31))

# In µs, for LL, LL128 and Simple.
_LAUNCH = (6.7, 14.0, 8.4)
_HOPS = {
    Algorithm.RING: {"nvlink": (0.6, 1.9, 3.4), "pcie": (1.0, 2.5, 5.7), "network": (2.7, 4.0, 14.0)},
    Algorithm.TREE: {"nvlink": (0.6, 1.25, 4.0), "pcie": (1.0, 1.9, 4.0), "network": (5.0, 8.5, 14.0)},
}
_EFFICIENCY = {Algorithm.RING: (0.5, 0.92, 1.0), Algorithm.TREE: (0.24, 0.78, 0.92)}


@dataclass(frozen=True)
class Cluster:
    description: str
    nodes: int
    ranks: int
    busbw: float
    """What Ring/Simple is expected to reach, in GB/s."""
    nvlink: bool = True
    nvls: bool = False
    collnet: bool = False
    surprises: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """True ÷ expected latency and bandwidth, for an algorithm, a protocol or a pair. Factors that apply multiply."""

    def actions(self, collective: Collective) -> Mask:
        """`default` and the pairs that NCCL would offer here."""
        allreduce = collective is Collective.ALLREDUCE
        rooted = collective in (Collective.BROADCAST, Collective.REDUCE)
        offered = {
            Algorithm.RING: True,
            Algorithm.TREE: allreduce,
            Algorithm.COLLNET_DIRECT: self.collnet and not rooted,
            Algorithm.COLLNET_CHAIN: self.collnet and allreduce,
            Algorithm.NVLS: self.nvls and not rooted and (self.nodes == 1 or self.collnet),
            Algorithm.NVLS_TREE: self.nvls and allreduce and self.nodes > 1,
            Algorithm.PAT: self.nodes == self.ranks and not rooted and not allreduce,
        }

        def runs(action: Action) -> bool:
            if action.algorithm is None:
                return True
            safe = action.protocol is not Protocol.LL128 or self.nvlink
            return offered[action.algorithm] and safe and (action.algorithm in _HOPS or action.protocol == "simple")

        return tuple(filter(runs, ACTIONS))

    def timings(self, collective: Collective, sizes: Sequence[int] = SIZES) -> Timings:
        actions = self.actions(collective)
        kilobytes = np.array(sizes, dtype=float)[:, None] / 1e3
        latency, bandwidth = np.array([self._expected(collective, action) for action in actions[1:]]).T
        slower, wider = np.array([self._surprise(action) for action in actions[1:]]).T
        picked = (latency + kilobytes / bandwidth).argmin(axis=1)
        forced = latency * slower + kilobytes / (bandwidth * wider)
        times = np.column_stack([forced[np.arange(len(sizes)), picked], forced])
        return Timings(collective, self.nodes, self.ranks, actions, tuple(sizes), times)

    def _surprise(self, action: Action) -> tuple[float, float]:
        factors = [self.surprises.get(str(name), (1, 1)) for name in (action.algorithm, action.protocol, action)]
        return math.prod(slower for slower, _ in factors), math.prod(wider for _, wider in factors)

    def _expected(self, collective: Collective, action: Action) -> tuple[float, float]:
        """The latency (µs) and algorithm bandwidth (GB/s) that NCCL would expect."""
        assert action.algorithm is not None
        assert action.protocol is not None
        protocol = list(Protocol).index(action.protocol)
        hops = _HOPS.get(action.algorithm, _HOPS[Algorithm.TREE])
        inside, between = hops["nvlink" if self.nvlink else "pcie"][protocol], hops["network"][protocol]
        passes = 2 if collective is Collective.ALLREDUCE else 1
        chain, depth = self.ranks // self.nodes - 1, math.floor(math.log2(self.nodes))
        algbw = self.busbw / bus_factor(collective, self.ranks)
        match action.algorithm:
            case Algorithm.RING:
                walk = passes * ((self.ranks - self.nodes) * inside + (self.nodes - 1) * between)
                return _LAUNCH[protocol] + walk, algbw * _EFFICIENCY[Algorithm.RING][protocol]
            case Algorithm.TREE:
                walk = 2 * (chain * inside + depth * between)
                return _LAUNCH[protocol] + walk, self.busbw / 2 * _EFFICIENCY[Algorithm.TREE][protocol]
            case Algorithm.COLLNET_DIRECT:
                return 38.4 + 0.8 * chain, algbw * 1.1
            case Algorithm.COLLNET_CHAIN:
                return 30 + 5.6 * chain, algbw * 1.2
            case Algorithm.NVLS:
                return 25 + 18 * (self.nodes > 1), algbw * (1.3 if passes == 2 else 0.85)
            case Algorithm.NVLS_TREE:
                return 25 + 41.8 * depth, algbw * 0.95
            case Algorithm.PAT:
                return 8 + 4 * depth + 2.8 * self.ranks, algbw * 0.75


CLUSTERS = {
    "pcie": Cluster(
        "4 GPUs on PCIe, where rings share the host bridge",
        nodes=1,
        ranks=4,
        busbw=12,
        nvlink=False,
        surprises={"ring": (1.0, 0.75), "tree": (1.05, 1.35), "ll": (0.95, 0.8)},
    ),
    "nvswitch": Cluster(
        "8 GPUs on NVSwitch, where NVLS starts slowly",
        nodes=1,
        ranks=8,
        busbw=360,
        nvls=True,
        surprises={"nvls": (2.0, 1.0), "ll128": (0.7, 0.95), "ll": (0.9, 0.75), "tree/ll": (1.2, 1.0)},
    ),
    "infiniband": Cluster(
        "4 nodes of 8 GPUs on InfiniBand, where rings cross congested links",
        nodes=4,
        ranks=32,
        busbw=180,
        surprises={"ring": (1.3, 0.7), "tree": (1.1, 1.0), "tree/ll128": (1.0, 0.8), "ll": (1.0, 0.6)},
    ),
    "collnet": Cluster(
        "8 nodes of 8 GPUs on InfiniBand with CollNet, which NCCL overrates",
        nodes=8,
        ranks=64,
        busbw=190,
        nvls=True,
        collnet=True,
        surprises={"collnet_direct": (1.1, 0.9), "collnet_chain": (1.2, 0.7), "nvls": (1.0, 0.6), "ll": (1.0, 0.6)},
    ),
}

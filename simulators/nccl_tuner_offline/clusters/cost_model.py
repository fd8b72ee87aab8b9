"""What NCCL expects of each pair, and so what `default` is. The figures are those of NCCL 2.30's `graph/tuning.cc`.

Latencies are in µs and bandwidths in GB/s. Triples are for LL, LL128 and Simple, or for 1, 2 and more nodes.
It assumes Intel hosts, no latency in the network card, and ungrouped calls.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nccl_tuner.learning.evidence.prior import Array
from nccl_tuner.vocabulary import Action, Algorithm, Collective, Mask, Protocol
from nccl_tuner_offline.pairs import pairs_for

Triple = tuple[float, float, float]


class Generation(NamedTuple):
    """Caps on bandwidth: for LL in all, and for the others on each channel."""

    ll: Triple
    ring_ll128: float
    tree_ll128: Triple
    tree: Triple
    nvls_tree: Triple
    nvls_efficiency: float


VOLTA = Generation((39, 39, 20.4), 20, (20, 20, 20), (26.5, 18.5, 10), (26.5, 18.5, 10), 0)
AMPERE = Generation((87.7, 39, 20.4), 20, (20, 20, 20), (24, 23.6, 17.8), (24, 23.6, 17.8), 0)
HOPPER = Generation((141, 39, 20.4), 36.7, (36.7, 36.7, 29), (38.7, 41.4, 36), (0, 57.7, 45.5), 0.85)
BLACKWELL = Generation((282, 39, 20.4), 40, (55.6, 31.67, 20), (70, 42.8, 24), (0, 96, 80), 0.74)

# To launch, and for a hop over NVLink, PCIe and the network.
_RING = (6.6, 14, 8.4), (0.6, 1.9, 3.4), (1, 2.5, 5.7), (2.7, 4, 14)
_TREE = (6.8, 14, 8.4), (0.6, 1.25, 4), (1, 1.9, 4), (5, 8.5, 14)

# Tenths of a tree's bandwidth that are reached, by log2(size / 64).
_TREE_TENTHS = (
    (10, 10, 10, 10, 9, 8, 7, 7, 7, 7, 6, 5, 4, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10, 10),
    (10, 10, 10, 10, 10, 9, 8, 8, 8, 7, 6, 6, 6, 6, 6, 6, 8, 9, 9, 9, 9, 10, 10, 10),
    (9, 9, 9, 9, 9, 9, 9, 8, 7, 6, 6, 5, 5, 5, 5, 6, 7, 8, 7, 7, 8, 9, 9, 10),
)


class Graph(NamedTuple):
    """What NCCL's search of the topology finds for an algorithm: channels, and each one's bandwidth."""

    channels: int
    inside: float
    between: float


@dataclass(frozen=True)
class Topology:
    nodes: int
    ranks: int
    gpu: Generation
    ring: Graph
    tree: Graph | None = None
    """By default, the ring's."""
    nvls: Graph | None = None
    collnet: Graph | None = None
    nvlink: bool = True

    def actions(self, collective: Collective) -> Mask:
        """`default` and the pairs that NCCL would offer here."""
        collnet = self.collnet and self.nodes > 1
        offered = {
            Algorithm.COLLNET_DIRECT: collnet,
            Algorithm.COLLNET_CHAIN: collnet,
            Algorithm.NVLS: self.nvls and (self.nodes == 1 or collnet),
            Algorithm.NVLS_TREE: self.nvls and self.nodes > 1,
            Algorithm.PAT: self.nodes == self.ranks,
        }
        pairs = (a for a in pairs_for(collective) if a.algorithm and offered.get(a.algorithm, True))
        return Action.DEFAULT, *(pair for pair in pairs if self.nvlink or pair.protocol is not Protocol.LL128)

    def times(self, collective: Collective, pairs: Sequence[Action], sizes: Sequence[int]) -> Array:
        """By [size, pair]. NCCL runs the least."""
        size = np.array(sizes, dtype=float)
        octave = np.floor(np.log2(size / 64)).astype(int)
        columns = []
        for pair in pairs:
            latency, bandwidth = (np.full(len(size), figure) for figure in self.expected(collective, pair))
            if pair.algorithm is Algorithm.TREE or (pair is Action.NVLS_TREE_SIMPLE and self.gpu is BLACKWELL):
                bandwidth *= np.where(octave < 0, 10, np.take(_TREE_TENTHS[_index(pair)], octave, mode="clip")) / 10
            if pair is Action.RING_SIMPLE and collective is Collective.ALLREDUCE and self.nodes > 1:
                latency[size >= 128 * self.ranks * self.ring.channels] *= 1.9 if self.gpu is VOLTA else 1.4
            columns.append(latency + size / 1e3 / bandwidth)
        return np.column_stack(columns)

    def expected(self, collective: Collective, pair: Action) -> tuple[float, float]:
        """The latency and the algorithm bandwidth, as NCCL prints them under `NCCL_DEBUG_SUBSYS=TUNING`."""
        sharded = collective in (Collective.ALLGATHER, Collective.REDUCESCATTER)
        steps = 2 * (self.ranks - 1) if collective is Collective.ALLREDUCE else self.ranks - sharded
        bandwidth = self._bus_bandwidth(pair, sharded)
        if pair.algorithm is Algorithm.RING or (not sharded and self._is_nvls(pair)):
            bandwidth *= self.ranks / steps
        elif not sharded:
            bandwidth /= 2
        return self._latency(collective, pair, steps), bandwidth

    @staticmethod
    def _is_nvls(pair: Action) -> bool:
        return pair.algorithm in (Algorithm.NVLS, Algorithm.NVLS_TREE)

    def _bus_bandwidth(self, pair: Action, sharded: bool) -> float:
        gpu, scale, per_node = self.gpu, min(self.nodes, 3) - 1, self.ranks / self.nodes
        if self.nvls and self._is_nvls(pair):
            channels, inside, between = self.nvls
            inside *= gpu.nvls_efficiency * (1 - 1 / channels) * (1 - 1 / per_node if sharded else 2)
            if pair.algorithm is Algorithm.NVLS_TREE:
                between = min(between * (2 if self.nodes <= 2 else 1), gpu.nvls_tree[scale])
            return channels * max(min(inside, between), 1e-9)
        if self.collnet and pair.algorithm in (Algorithm.COLLNET_CHAIN, Algorithm.COLLNET_DIRECT):
            channels, inside, between = self.collnet
            if pair.algorithm is Algorithm.COLLNET_CHAIN:
                return channels * inside
            if sharded:
                return per_node * min(inside, 0.9 * between)
            return 2 * channels * inside / (per_node / channels + 1) * (0.85 if gpu.nvls_efficiency else 1)

        channels, inside, between = self.ring if pair.algorithm is Algorithm.RING else self.tree or self.ring
        bus = channels * (inside if self.nodes <= 2 else between)
        if pair.algorithm is Algorithm.PAT:
            return 0.75 * bus
        if pair.algorithm is Algorithm.RING:
            return (min(gpu.ll[scale], bus / 2), min(0.92 * bus, channels * gpu.ring_ll128), bus)[_index(pair)]
        bus = min(0.92 * bus, channels * gpu.tree[scale])
        ll128 = min(bus * (7 / 9 if self.nodes == 1 else 120 / 128), channels * gpu.tree_ll128[scale])
        return (min(bus / 3.8, gpu.ll[scale]), ll128, bus)[_index(pair)] * (0.85 if per_node == 1 else 1)

    def _latency(self, collective: Collective, pair: Action, steps: int) -> float:
        chain, depth = self.ranks // self.nodes - 1, self.nodes.bit_length() - 1
        figures = _RING if pair.algorithm is Algorithm.RING else _TREE
        launch, nvlink, pcie, network = (triple[_index(pair)] for triple in figures)
        hop = nvlink if self.nvlink else pcie
        if pair.algorithm is Algorithm.RING and collective in (Collective.BROADCAST, Collective.REDUCE):
            return launch + (hop if self.nodes == 1 else network)
        if not chain:
            network = _TREE[3][_index(pair)]
        if pair.algorithm is Algorithm.RING:
            crossings = (self.nodes - 1) * (2 if collective is Collective.ALLREDUCE else 1)
            overhead = (self.nodes > 1) * (3 if pair.protocol is Protocol.SIMPLE else 1)
            return launch + (steps - crossings) * max(hop, overhead) + crossings * network
        return {
            Algorithm.COLLNET_DIRECT: 2 * (min(chain, 1) * 3.7 + 0.4 * chain) + (31 if chain else network),
            Algorithm.COLLNET_CHAIN: 2 * chain * 2.8 + (30 if chain else network),
            Algorithm.NVLS: 25 + 18 * (self.nodes > 1),
            Algorithm.NVLS_TREE: 25 + 2 * depth * 20.9,
            Algorithm.PAT: 8 + depth * network / 3.5 + 2.8 * self.ranks,
        }.get(pair.algorithm or Algorithm.TREE, launch + 2 * (chain * hop + depth * network))


def _index(pair: Action) -> int:
    return list(Protocol).index(pair.protocol or Protocol.SIMPLE)

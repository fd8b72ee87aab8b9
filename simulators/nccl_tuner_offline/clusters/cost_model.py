"""What NCCL expects of each pair, and so what `default` is. The rules are those of NCCL 2.30's `graph/tuning.cc`.

Latencies are in µs, and bandwidths in GB/s. It assumes Intel hosts, no latency in the network card, and ungrouped
calls.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nccl_tuner.learning.arrays import Array
from nccl_tuner.vocabulary import Action, Algorithm, Collective, Mask, Protocol
from nccl_tuner_offline.clusters import hardware
from nccl_tuner_offline.clusters.hardware import BLACKWELL, VOLTA, Generation, Graph, Latencies
from nccl_tuner_offline.pairs import SHARDED, pairs_for
from nccl_tuner_offline.units import BYTES_PER_US_AT_1_GBPS

_NVLS = (Algorithm.NVLS, Algorithm.NVLS_TREE)
_COLLNET = (Algorithm.COLLNET_DIRECT, Algorithm.COLLNET_CHAIN)

# The shares of its links' bandwidth that NCCL expects each to reach.
_RING_LL_SHARE = 0.5
_RING_LL128_SHARE = 0.92
_TREE_SHARE = 0.92
_TREE_LL_SLOWDOWN = 3.8
_TREE_LL128_SHARE_IN_ONE_NODE = 7 / 9
_TREE_LL128_SHARE = 120 / 128
_TREE_SHARE_WITH_LONE_RANKS = 0.85
_PAT_SHARE = 0.75
_COLLNET_NETWORK_SHARE = 0.9
_COLLNET_DIRECT_SHARE_FROM_HOPPER = 0.85
_LEAST_BANDWIDTH = 1e-9

_NETWORK_OVERHEAD_US = 1
_NETWORK_OVERHEAD_SIMPLE_US = 3
_COLLNET_DIRECT_HOP_US = 3.7
_COLLNET_DIRECT_PEER_US = 0.4
_COLLNET_DIRECT_NETWORK_US = 31
_COLLNET_CHAIN_HOP_US = 2.8
_COLLNET_CHAIN_NETWORK_US = 30
_NVLS_US = 25
_NVLS_NETWORK_US = 18
_NVLS_TREE_NETWORK_US = 20.9
_PAT_LAUNCH_US = 8
_PAT_RANK_US = 2.8
_PAT_NETWORK_SPEEDUP = 3.5

# From this size for each rank and channel, the latency of ring/simple's allreduce between nodes grows by a factor.
_PLATEAU_BYTES = 128
_PLATEAU_FACTOR = 1.4
_PLATEAU_FACTOR_ON_VOLTA = 1.9


class Expectation(NamedTuple):
    """As NCCL prints them under `NCCL_DEBUG_SUBSYS=TUNING`."""

    latency_us: float
    algbw: float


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
        return Action.DEFAULT, *self.pairs(collective)

    def pairs(self, collective: Collective) -> list[Action]:
        return [pair for pair in pairs_for(collective) if self._offers(pair)]

    def times(self, collective: Collective, pairs: Sequence[Action], sizes: Sequence[int]) -> Array:
        """By [size, pair]. NCCL runs the least."""
        size_bytes = np.array(sizes, dtype=float)
        return np.column_stack([self._times_of(collective, pair, size_bytes) for pair in pairs])

    def expected(self, collective: Collective, pair: Action) -> Expectation:
        return Expectation(self._latency(collective, pair), self._algbw(collective, pair))

    def _offers(self, pair: Action) -> bool:
        if pair.protocol is Protocol.LL128 and not self.nvlink:
            return False
        has_collnet = self.collnet is not None and self.nodes > 1
        if pair.algorithm in _COLLNET:
            return has_collnet
        if pair.algorithm is Algorithm.NVLS:
            return self.nvls is not None and (self.nodes == 1 or has_collnet)
        if pair.algorithm is Algorithm.NVLS_TREE:
            return self.nvls is not None and self.nodes > 1
        if pair.algorithm is Algorithm.PAT:
            return self.nodes == self.ranks
        return True

    def _times_of(self, collective: Collective, pair: Action, size_bytes: Array) -> Array:
        expected = self.expected(collective, pair)
        latency = np.full(len(size_bytes), expected.latency_us)
        algbw = np.full(len(size_bytes), expected.algbw)
        if pair.algorithm is Algorithm.TREE or (pair is Action.NVLS_TREE_SIMPLE and self.gpu is BLACKWELL):
            algbw *= _tree_shares(_protocol(pair), size_bytes)
        if pair is Action.RING_SIMPLE and collective is Collective.ALLREDUCE and self.nodes > 1:
            on_plateau = size_bytes >= _PLATEAU_BYTES * self.ranks * self.ring.channels
            latency[on_plateau] *= _PLATEAU_FACTOR_ON_VOLTA if self.gpu is VOLTA else _PLATEAU_FACTOR
        times: Array = latency + size_bytes / BYTES_PER_US_AT_1_GBPS / algbw
        return times

    def _ring_steps(self, collective: Collective) -> int:
        if collective is Collective.ALLREDUCE:
            return 2 * (self.ranks - 1)
        return self.ranks - 1 if collective in SHARDED else self.ranks

    def _algbw(self, collective: Collective, pair: Action) -> float:
        sharded = collective in SHARDED
        busbw = self._busbw(pair, sharded)
        if pair.algorithm is Algorithm.RING or (pair.algorithm in _NVLS and not sharded):
            return busbw * (self.ranks / self._ring_steps(collective))
        return busbw if sharded else busbw / 2

    def _busbw(self, pair: Action, sharded: bool) -> float:
        if self.nvls and pair.algorithm in _NVLS:
            return self._nvls_busbw(self.nvls, pair, sharded)
        if self.collnet and pair.algorithm is Algorithm.COLLNET_CHAIN:
            return self.collnet.channels * self.collnet.inside
        if self.collnet and pair.algorithm is Algorithm.COLLNET_DIRECT:
            return self._collnet_direct_busbw(self.collnet, sharded)
        if pair.algorithm is Algorithm.RING:
            return self._ring_busbw(_protocol(pair))
        tree = self.tree or self.ring
        if pair.algorithm is Algorithm.PAT:
            return _PAT_SHARE * self._link_bandwidth(tree)
        return self._tree_busbw(tree, _protocol(pair))

    def _link_bandwidth(self, graph: Graph) -> float:
        """Of all channels together."""
        return graph.channels * (graph.inside if self.nodes <= 2 else graph.between)

    def _ring_busbw(self, protocol: Protocol) -> float:
        links = self._link_bandwidth(self.ring)
        if protocol is Protocol.LL:
            return min(self.gpu.ll.at(self.nodes), _RING_LL_SHARE * links)
        if protocol is Protocol.LL128:
            return min(_RING_LL128_SHARE * links, self.ring.channels * self.gpu.ring_ll128)
        return links

    def _tree_busbw(self, tree: Graph, protocol: Protocol) -> float:
        busbw = min(_TREE_SHARE * self._link_bandwidth(tree), tree.channels * self.gpu.tree.at(self.nodes))
        if protocol is Protocol.LL:
            busbw = min(busbw / _TREE_LL_SLOWDOWN, self.gpu.ll.at(self.nodes))
        elif protocol is Protocol.LL128:
            share = _TREE_LL128_SHARE_IN_ONE_NODE if self.nodes == 1 else _TREE_LL128_SHARE
            busbw = min(busbw * share, tree.channels * self.gpu.tree_ll128.at(self.nodes))
        if self.ranks == self.nodes:
            busbw *= _TREE_SHARE_WITH_LONE_RANKS
        return busbw

    def _nvls_busbw(self, nvls: Graph, pair: Action, sharded: bool) -> float:
        ranks_per_node = self.ranks / self.nodes
        collective_factor = 1 - 1 / ranks_per_node if sharded else 2
        inside = nvls.inside * (self.gpu.nvls_efficiency * (1 - 1 / nvls.channels) * collective_factor)
        between = nvls.between
        if pair.algorithm is Algorithm.NVLS_TREE:
            if self.nodes <= 2:
                between *= 2
            between = min(between, self.gpu.nvls_tree.at(self.nodes))
        return nvls.channels * max(min(inside, between), _LEAST_BANDWIDTH)

    def _collnet_direct_busbw(self, collnet: Graph, sharded: bool) -> float:
        ranks_per_node = self.ranks / self.nodes
        if sharded:
            return ranks_per_node * min(collnet.inside, _COLLNET_NETWORK_SHARE * collnet.between)
        busbw = 2 * collnet.channels * collnet.inside / (ranks_per_node / collnet.channels + 1)
        if self.gpu.nvls_efficiency:
            busbw *= _COLLNET_DIRECT_SHARE_FROM_HOPPER
        return busbw

    def _latency(self, collective: Collective, pair: Action) -> float:
        tree = hardware.TREE_LATENCIES[_protocol(pair)]
        peers = self.ranks // self.nodes - 1  # In a rank's own node.
        depth = self.nodes.bit_length() - 1  # Of a binary tree of the nodes.
        match pair.algorithm:
            case Algorithm.RING:
                return self._ring_latency(collective, _protocol(pair), peers)
            case Algorithm.COLLNET_DIRECT if peers:
                return 2 * (_COLLNET_DIRECT_HOP_US + _COLLNET_DIRECT_PEER_US * peers) + _COLLNET_DIRECT_NETWORK_US
            case Algorithm.COLLNET_CHAIN if peers:
                return 2 * peers * _COLLNET_CHAIN_HOP_US + _COLLNET_CHAIN_NETWORK_US
            case Algorithm.COLLNET_DIRECT | Algorithm.COLLNET_CHAIN:
                return tree.network
            case Algorithm.NVLS:
                return _NVLS_US + _NVLS_NETWORK_US if self.nodes > 1 else _NVLS_US
            case Algorithm.NVLS_TREE:
                return _NVLS_US + 2 * depth * _NVLS_TREE_NETWORK_US
            case Algorithm.PAT:
                return _PAT_LAUNCH_US + depth * tree.network / _PAT_NETWORK_SPEEDUP + _PAT_RANK_US * self.ranks
            case _:
                return tree.launch + 2 * (peers * self._local_hop(tree) + depth * tree.network)

    def _ring_latency(self, collective: Collective, protocol: Protocol, peers: int) -> float:
        ring = hardware.RING_LATENCIES[protocol]
        local_hop = self._local_hop(ring)
        if collective in (Collective.BROADCAST, Collective.REDUCE):
            return ring.launch + (local_hop if self.nodes == 1 else ring.network)

        if self.nodes > 1:
            overhead = _NETWORK_OVERHEAD_SIMPLE_US if protocol is Protocol.SIMPLE else _NETWORK_OVERHEAD_US
            local_hop = max(local_hop, overhead)
        network_hop = ring.network if peers else hardware.TREE_LATENCIES[protocol].network
        laps = 2 if collective is Collective.ALLREDUCE else 1
        network_steps = laps * (self.nodes - 1)
        local_steps = self._ring_steps(collective) - network_steps
        return ring.launch + local_steps * local_hop + network_steps * network_hop

    def _local_hop(self, latencies: Latencies) -> float:
        return latencies.nvlink if self.nvlink else latencies.pcie


def _protocol(pair: Action) -> Protocol:
    return pair.protocol or Protocol.SIMPLE


def _tree_shares(protocol: Protocol, size_bytes: Array) -> Array:
    doublings = np.floor(np.log2(size_bytes / hardware.TREE_TENTHS_FROM_BYTES)).astype(int)
    tenths = np.take(hardware.TREE_TENTHS[protocol], doublings, mode="clip")
    return np.where(doublings < 0, 1.0, tenths / 10)

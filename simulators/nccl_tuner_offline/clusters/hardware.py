"""What NCCL believes of GPUs and links. The figures are those of NCCL 2.30's `graph/tuning.cc`.

Latencies are in µs, and bandwidths in GB/s.
"""

from typing import NamedTuple

from nccl_tuner.vocabulary import Protocol


class Graph(NamedTuple):
    """What NCCL's search of the topology finds for an algorithm: channels, and each one's bandwidth."""

    channels: int
    inside: float
    """Within a node."""
    between: float
    """From node to node."""


class Cap(NamedTuple):
    """A limit on bandwidth, which depends on the number of nodes."""

    one_node: float
    two_nodes: float
    more_nodes: float

    def at(self, nodes: int) -> float:
        if nodes == 1:
            return self.one_node
        return self.two_nodes if nodes == 2 else self.more_nodes


class Generation(NamedTuple):
    """A generation of GPU. Its cap for LL is on all channels together, and the others are on each."""

    ll: Cap
    ring_ll128: float
    tree_ll128: Cap
    tree: Cap
    nvls_tree: Cap
    nvls_efficiency: float
    """0 before Hopper, which brought NVLS."""


VOLTA = Generation(
    ll=Cap(39, 39, 20.4),
    ring_ll128=20,
    tree_ll128=Cap(20, 20, 20),
    tree=Cap(26.5, 18.5, 10),
    nvls_tree=Cap(26.5, 18.5, 10),
    nvls_efficiency=0,
)
AMPERE = Generation(
    ll=Cap(87.7, 39, 20.4),
    ring_ll128=20,
    tree_ll128=Cap(20, 20, 20),
    tree=Cap(24, 23.6, 17.8),
    nvls_tree=Cap(24, 23.6, 17.8),
    nvls_efficiency=0,
)
HOPPER = Generation(
    ll=Cap(141, 39, 20.4),
    ring_ll128=36.7,
    tree_ll128=Cap(36.7, 36.7, 29),
    tree=Cap(38.7, 41.4, 36),
    nvls_tree=Cap(0, 57.7, 45.5),
    nvls_efficiency=0.85,
)
BLACKWELL = Generation(
    ll=Cap(282, 39, 20.4),
    ring_ll128=40,
    tree_ll128=Cap(55.6, 31.67, 20),
    tree=Cap(70, 42.8, 24),
    nvls_tree=Cap(0, 96, 80),
    nvls_efficiency=0.74,
)


class Latencies(NamedTuple):
    """To launch a collective, and for one hop over each kind of link."""

    launch: float
    nvlink: float
    pcie: float
    network: float


RING_LATENCIES = {
    Protocol.LL: Latencies(launch=6.6, nvlink=0.6, pcie=1, network=2.7),
    Protocol.LL128: Latencies(launch=14, nvlink=1.9, pcie=2.5, network=4),
    Protocol.SIMPLE: Latencies(launch=8.4, nvlink=3.4, pcie=5.7, network=14),
}
TREE_LATENCIES = {
    Protocol.LL: Latencies(launch=6.8, nvlink=0.6, pcie=1, network=5),
    Protocol.LL128: Latencies(launch=14, nvlink=1.25, pcie=1.9, network=8.5),
    Protocol.SIMPLE: Latencies(launch=8.4, nvlink=4, pcie=4, network=14),
}

TREE_TENTHS_FROM_BYTES = 64
TREE_TENTHS = {
    Protocol.LL: (10, 10, 10, 10, 9, 8, 7, 7, 7, 7, 6, 5, 4, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10, 10),
    Protocol.LL128: (10, 10, 10, 10, 10, 9, 8, 8, 8, 7, 6, 6, 6, 6, 6, 6, 8, 9, 9, 9, 9, 10, 10, 10),
    Protocol.SIMPLE: (9, 9, 9, 9, 9, 9, 9, 8, 7, 6, 6, 5, 5, 5, 5, 6, 7, 8, 7, 7, 8, 9, 9, 10),
}
"""The tenths of its bandwidth that a tree reaches, at each doubling of the size from `TREE_TENTHS_FROM_BYTES`."""

"""Python's side of `live.h`. NCCL's numbers stay in this file."""

import ctypes
from collections.abc import Mapping
from ctypes import c_bool, c_char_p, c_int16, c_int32, c_uint32, c_uint64
from functools import lru_cache
from typing import NamedTuple

from nccl_tuner.plugin import library_path
from nccl_tuner.vocabulary import Action, Algorithm, Collective, Protocol

_COLLECTIVES = tuple(map(Collective, ("broadcast", "reduce", "allgather", "reducescatter", "allreduce")))
_ALGORITHMS = tuple(map(Algorithm, ("tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat")))
_PAIRS = tuple(Action(f"{algorithm}/{protocol}") for algorithm in _ALGORITHMS for protocol in Protocol)
_OCTAVES, _SLOTS = 41, 4096
_CELLS = len(_COLLECTIVES) * _OCTAVES

Cell = tuple[Collective, int]
"""A collective, and a bucket of sizes as `nccl_tuner.context.locate` gives it."""


class Communicator(NamedTuple):
    """One rank's view of a communicator."""

    serial: int
    """Its name in this process. `id` is NCCL's, which is the same on every rank."""
    id: int
    nodes: int
    ranks: int
    rank: int
    calls: int
    rhythm: int
    """A hash of `calls` as it stood at every step."""
    captured: bool
    fp8: bool
    sends_to_self: bool
    connected: frozenset[Algorithm]
    offered: dict[Cell, frozenset[Action]]
    """For each cell seen, the pairs that NCCL offered for all of its calls."""


class Sample(NamedTuple):
    serial: int
    collective: Collective
    sequence: int
    size_bytes: int
    action: Action
    """The pair that really ran."""
    epoch: int
    """That of the table in force, or 0 if there was none."""
    time_us: float


class _Status(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("serial", "id", "calls", "rhythm")),
        *((name, c_int32) for name in ("nodes", "ranks", "rank", "holders")),
        ("connected", c_uint32),
        *((name, c_bool) for name in ("captured", "fp8", "sends_to_self")),
        ("offered", c_uint32 * _CELLS),
    )


class _Sample(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("serial", "sequence", "bytes", "started_ns", "ended_ns")),
        ("epoch", c_uint32),
        ("collective", c_int16),
        ("pair", c_int16),
    )


class Plugin:
    """The library in this process. NCCL opens the same file, and so shares its state."""

    def __init__(self) -> None:
        self.path = library_path()
        # PyDLL keeps the GIL. The calls are brief, and getting it back could take milliseconds.
        self._library = library = ctypes.PyDLL(str(self.path))
        library.nccl_tuner_install.argtypes = (c_uint64, c_uint32, c_uint64, c_uint64, c_char_p)
        library.nccl_tuner_sample.argtypes = (c_bool,)
        self.go_live = library.nccl_tuner_go_live
        self.step = library.nccl_tuner_step
        self.sample = library.nccl_tuner_sample
        self.capture = library.nccl_tuner_capture
        self.estimate = library.nccl_tuner_estimate
        self._statuses = (_Status * 16)()
        self._samples = (_Sample * _SLOTS)()

    def communicators(self) -> list[Communicator]:
        """Those for which NCCL has started both the tuner and the profiler."""
        while (count := self._library.nccl_tuner_statuses(self._statuses, len(self._statuses))) > len(self._statuses):
            self._statuses = (_Status * (2 * count))()
        return [_communicator(status) for status in self._statuses[:count] if status.holders == 2]

    def samples(self) -> list[Sample]:
        """Those that have finished since the last call. The plugin keeps at most 16 per cell and 4,096 in all."""
        return [_sample(sample) for sample in self._samples[: self._library.nccl_tuner_samples(self._samples)]]

    def install(self, serial: int, epoch: int, calls: range, table: Mapping[Cell, Action]) -> None:
        """Let `table` govern these calls of a communicator. Earlier ones keep the table before it."""
        choices = bytearray(_CELLS)
        for (collective, bucket), action in table.items():
            if action is not Action.DEFAULT:
                choices[_COLLECTIVES.index(collective) * _OCTAVES + bucket] = 1 + _PAIRS.index(action)
        self._library.nccl_tuner_install(serial, epoch, calls.start, calls.stop, bytes(choices))


def _communicator(s: _Status) -> Communicator:
    connected = frozenset(algorithm for bit, algorithm in enumerate(_ALGORITHMS) if s.connected >> bit & 1)
    offered = {(_COLLECTIVES[i // _OCTAVES], i % _OCTAVES): _pairs(bits) for i, bits in enumerate(s.offered[:]) if bits}
    return Communicator(
        s.serial,
        s.id,
        s.nodes,
        s.ranks,
        s.rank,
        s.calls,
        s.rhythm,
        s.captured,
        s.fp8,
        s.sends_to_self,
        connected,
        offered,
    )


def _sample(s: _Sample) -> Sample:
    time_us = (s.ended_ns - s.started_ns) / 1e3
    return Sample(s.serial, _COLLECTIVES[s.collective], s.sequence, s.bytes, _PAIRS[s.pair], s.epoch, time_us)


@lru_cache(maxsize=256)
def _pairs(bits: int) -> frozenset[Action]:
    return frozenset(pair for bit, pair in enumerate(_PAIRS) if bits >> bit & 1)

"""Python's side of `live.h`. Its callers see names, and never NCCL's numbers or the library's bit sets."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_bool, c_char_p, c_int16, c_int32, c_uint32, c_uint64
from functools import lru_cache
from itertools import product
from typing import NamedTuple, TypeVar

from nccl_tuner.plugin import library_path
from nccl_tuner.vocabulary import (
    ALGORITHMS_BY_NUMBER,
    COLLECTIVES_BY_NUMBER,
    PROTOCOLS_BY_NUMBER,
    Action,
    Algorithm,
    Collective,
)

Cell = tuple[Collective, int]
"""A collective, and a bucket of sizes as `nccl_tuner.context.locate` gives it."""

Member = TypeVar("Member")

_OCTAVES = 41  # Buckets, from 1 byte to 2⁴⁰.
_SAMPLE_SLOTS = 4096
_USUAL_COMMUNICATORS = 16
_TUNER_AND_PROFILER = 2  # A communicator's `holders`, once NCCL has started both halves of the plugin.
_NS_PER_US = 1e3

_CELLS_BY_NUMBER = tuple(product(COLLECTIVES_BY_NUMBER, range(_OCTAVES)))
_CELL_NUMBERS = {cell: number for number, cell in enumerate(_CELLS_BY_NUMBER)}
_PAIRS_BY_NUMBER = tuple(
    Action.of(algorithm, protocol) for algorithm, protocol in product(ALGORITHMS_BY_NUMBER, PROTOCOLS_BY_NUMBER)
)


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


class _StatusStruct(ctypes.Structure):
    """`struct status` of `live.h`."""

    _fields_ = (
        ("serial", c_uint64),
        ("id", c_uint64),
        ("calls", c_uint64),
        ("rhythm", c_uint64),
        ("nodes", c_int32),
        ("ranks", c_int32),
        ("rank", c_int32),
        ("holders", c_int32),
        ("connected", c_uint32),
        ("captured", c_bool),
        ("fp8", c_bool),
        ("sends_to_self", c_bool),
        ("offered", c_uint32 * len(_CELLS_BY_NUMBER)),
    )


class _SampleStruct(ctypes.Structure):
    """`struct sample` of `profiler.c`."""

    _fields_ = (
        ("serial", c_uint64),
        ("sequence", c_uint64),
        ("bytes", c_uint64),
        ("started_ns", c_uint64),
        ("ended_ns", c_uint64),
        ("epoch", c_uint32),
        ("collective", c_int16),
        ("pair", c_int16),
    )


class Plugin:
    """The library in this process. NCCL opens the same file, and so shares its state."""

    def __init__(self) -> None:
        self.path = library_path()
        # PyDLL keeps the GIL. The calls are brief, and getting it back could take milliseconds.
        self._library = ctypes.PyDLL(str(self.path))
        self._library.nccl_tuner_install.argtypes = (c_uint64, c_uint32, c_uint64, c_uint64, c_char_p)
        self._library.nccl_tuner_sample.argtypes = (c_bool,)
        self._statuses = (_StatusStruct * _USUAL_COMMUNICATORS)()
        self._samples = (_SampleStruct * _SAMPLE_SLOTS)()

    def go_live(self) -> None:
        """Watch the communicators that NCCL creates from now on."""
        self._library.nccl_tuner_go_live()

    def step(self) -> None:
        """Fold each communicator's `calls` into its `rhythm`."""
        self._library.nccl_tuner_step()

    def sample(self, on: bool) -> None:
        """Start or stop timing collectives."""
        self._library.nccl_tuner_sample(on)

    def capture(self, change: int) -> None:
        """Give 1 before a CUDA graph's capture, and -1 after it."""
        self._library.nccl_tuner_capture(change)

    def estimate(self, change: int) -> None:
        """Give 1 before this thread asks NCCL to estimate a time, and -1 after."""
        self._library.nccl_tuner_estimate(change)

    def communicators(self) -> list[Communicator]:
        """Those for which NCCL has started both the tuner and the profiler."""
        while True:
            room = len(self._statuses)
            count = self._library.nccl_tuner_statuses(self._statuses, room)
            if count <= room:
                break
            self._statuses = (_StatusStruct * (2 * count))()
        return [_communicator(status) for status in self._statuses[:count] if status.holders == _TUNER_AND_PROFILER]

    def samples(self) -> list[Sample]:
        """Those that have finished since the last call. The plugin keeps at most 16 per cell and 4,096 in all."""
        count = self._library.nccl_tuner_samples(self._samples)
        return [_sample(sample) for sample in self._samples[:count]]

    def install(self, serial: int, epoch: int, calls: range, table: Mapping[Cell, Action]) -> None:
        """Let `table` govern these calls of a communicator. Earlier ones keep the table before it."""
        choices = bytearray(len(_CELLS_BY_NUMBER))  # 0 for NCCL's own choice, or else 1 + a pair's number.
        for cell, action in table.items():
            if action is not Action.DEFAULT:
                choices[_CELL_NUMBERS[cell]] = 1 + _PAIRS_BY_NUMBER.index(action)
        self._library.nccl_tuner_install(serial, epoch, calls.start, calls.stop, bytes(choices))


def _communicator(status: _StatusStruct) -> Communicator:
    bits_by_cell = zip(_CELLS_BY_NUMBER, status.offered[:], strict=True)
    return Communicator(
        serial=status.serial,
        id=status.id,
        nodes=status.nodes,
        ranks=status.ranks,
        rank=status.rank,
        calls=status.calls,
        rhythm=status.rhythm,
        captured=status.captured,
        fp8=status.fp8,
        sends_to_self=status.sends_to_self,
        connected=_members(status.connected, ALGORITHMS_BY_NUMBER),
        offered={cell: _pairs(bits) for cell, bits in bits_by_cell if bits},
    )


def _sample(sample: _SampleStruct) -> Sample:
    return Sample(
        serial=sample.serial,
        collective=COLLECTIVES_BY_NUMBER[sample.collective],
        sequence=sample.sequence,
        size_bytes=sample.bytes,
        action=_PAIRS_BY_NUMBER[sample.pair],
        epoch=sample.epoch,
        time_us=(sample.ended_ns - sample.started_ns) / _NS_PER_US,
    )


@lru_cache(maxsize=256)
def _pairs(bits: int) -> frozenset[Action]:
    return _members(bits, _PAIRS_BY_NUMBER)


def _members(bits: int, by_number: Sequence[Member]) -> frozenset[Member]:
    """The members of a set that has one bit for each number."""
    return frozenset(member for number, member in enumerate(by_number) if bits & (1 << number))

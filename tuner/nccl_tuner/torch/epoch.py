"""An epoch's timetable, and what the ranks tell each other in its one meeting."""

from collections.abc import Mapping
from typing import NamedTuple

from nccl_tuner.plugin.live import Cell, Communicator, Sample
from nccl_tuner.vocabulary import Action

SHORTEST_EPOCH = 8
GRACE_STEPS = 1  # A table takes effect this long after it is installed, counted in calls.


class Timetable(NamedTuple):
    """The steps in each part of an epoch, in order."""

    settling: int
    sampling: int
    draining: int
    """The GPU runs behind the host, and needs time to finish what was sampled."""
    meeting: int

    @classmethod
    def of(cls, steps: int) -> "Timetable":
        settling, sampling = GRACE_STEPS + 1, min(max(steps // 12, 2), 16)
        draining = max(steps // 2 - settling - sampling, 1)
        return cls(settling, sampling, draining, steps - settling - sampling - draining)


class Report(NamedTuple):
    """What each rank sends to rank 0."""

    step: int
    step_seconds: float
    objection: str | None
    hardware: Mapping[str, str]
    free_bytes: float
    communicators: list[Communicator]
    samples: list[Sample]


class Lease(NamedTuple):
    """A table, and the calls of one communicator that it governs. Unless renewed, it lapses to `default`."""

    calls: range
    table: Mapping[Cell, Action]


class Plan(NamedTuple):
    """What rank 0 sends to each rank, for the next epoch."""

    epoch: int
    steps: int
    leases: Mapping[int, Lease]
    """By communicator id."""
    last: bool = False

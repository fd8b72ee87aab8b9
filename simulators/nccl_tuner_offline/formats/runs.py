"""One run of an nccl-tests or rccl-tests program, in whatever form it was saved, and what the user says of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner_offline.measurements import Label, Measurement

ALGORITHM_VARIABLE = "NCCL_ALGO"
PROTOCOL_VARIABLE = "NCCL_PROTO"
CHANNEL_VARIABLES = ("NCCL_MAX_NCHANNELS", "NCCL_MAX_CTAS")
VARIABLES = (ALGORITHM_VARIABLE, PROTOCOL_VARIABLE, *CHANNEL_VARIABLES)
"""All that is kept of a run's environment, which may hold secrets."""

# The placements of a call's buffers, as the endings that they give to a run's name.
OUT_OF_PLACE = "-oop"
IN_PLACE = "-ip"

# Why a run may be unusable.
CPU_TIMES = "its times are the CPU's (-C 1)"
GROUPED_CALLS = "its calls were grouped (-m), and NCCL chooses for a group by its total size"


class PrintedTime(NamedTuple):
    """One size and placement, as the program gave it. Bandwidths are in GB/s."""

    size_bytes: int
    placement: str
    time_us: float
    algbw: float
    busbw: float
    ran: Action | None = None


@dataclass
class PerfRun:
    """What the file says of a run. None stands for what it does not say."""

    program: str | None = None
    nodes: int | None = None
    ranks: int | None = None
    variables: dict[str, str] = field(default_factory=dict)
    whole_environment: bool = False
    """Whether a variable's absence means that it was not set."""
    timings: list[PrintedTime] = field(default_factory=list)
    average_busbw: float | None = None
    """The program's own mean over its rows, which shows whether all of them were read."""
    failed: bool = False
    """Whether its data check found wrong values."""
    unusable: str | None = None
    """Why its times say nothing of one call on the GPUs."""
    cut_short: str | None = None
    """Where it stops, if it has no end."""


@dataclass(frozen=True)
class Given:
    """What the user says of the runs. What a file itself says comes first."""

    collective: Collective | None = None
    label: Label | None = None
    nodes: int | None = None
    ranks: int | None = None
    runs: frozenset[int] = frozenset()
    """If any, the only runs to read, counted from 1."""


class Reading(NamedTuple):
    measurements: list[Measurement]
    notes: list[str]
    """Everything that was left out, or that the user should know, a line each."""

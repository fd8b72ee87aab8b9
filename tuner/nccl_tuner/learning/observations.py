"""What was measured. These are the truth, and all else in this package is derived from them."""

from typing import NamedTuple

from nccl_tuner.vocabulary import Action, Collective

PROBE_CALLS = 4
"""A probe is taken to cost this many calls of its action, and as many of `default`."""


class Observation(NamedTuple):
    """One time, from a decision, a probe or an import."""

    collective: Collective
    size_bytes: int
    action: Action
    time_us: float
    default_us: float | None = None
    """The time of `default`, if it was taken side by side with this one."""
    calls: int = 0
    """How many of the job's real collectives took this time. A probe and an import have none."""
    seconds: float = 0.0
    """When it was asked for, on any one clock."""

"""A decision or a probe from the service's log, as evaluation and replay need it."""

from typing import NamedTuple

from nccl_tuner.context import Choice
from nccl_tuner_offline.measurements import Shape


class Logged(NamedTuple):
    workload: str
    shape: Shape
    choice: Choice
    time_us: float | None
    """None if no measurement was reported."""
    default_us: float | None = None
    """For a probe, the time of `default` beside it."""
    key: str | None = None
    """The entries of one call to the service share it."""

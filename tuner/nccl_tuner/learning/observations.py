"""What was measured. These are the truth, and all else in this package is derived from them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from nccl_tuner.context import Choice
from nccl_tuner.vocabulary import Action, Collective

PROBE_CALLS = 4
"""A probe is taken to cost this many calls of its action, and as many of `default`."""


class Observation(NamedTuple):
    """The time that came back for a decision or a probe."""

    choice: Choice
    time_us: float
    default_us: float | None = None
    """The time of `default`, if it was taken side by side with this one."""
    seconds: float = 0.0
    """When the choice was made, on any one clock."""


class ImportedTime(NamedTuple):
    """A time that was measured elsewhere."""

    collective: Collective
    size_bytes: int
    action: Action
    time_us: float
    default_us: float | None = None
    """The time of `default` in the same comparison, if this one stands for its action there."""


def pair_up(comparison: Iterable[ImportedTime]) -> list[ImportedTime]:
    """Times that were taken close together count once for each size and action, however many there are.

    The action's median is set beside that of `default`. Where there are two medians, the doubt goes against the action.
    """
    repeats: dict[tuple[Collective, int, Action], list[ImportedTime]] = defaultdict(list)
    for time in sorted(comparison):
        repeats[time.collective, time.size_bytes, time.action].append(time)

    paired = []
    for (collective, size_bytes, action), times in repeats.items():
        defaults = repeats.get((collective, size_bytes, Action.DEFAULT))
        if defaults and action is not Action.DEFAULT:
            middle = len(times) // 2
            times[middle] = times[middle]._replace(default_us=defaults[(len(defaults) - 1) // 2].time_us)
        paired += times
    return paired

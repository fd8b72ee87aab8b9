"""What a policy is asked, what it answers, and the buckets that sizes fall in."""

import math
from functools import lru_cache
from typing import NamedTuple

from nccl_tuner.vocabulary import Action, Collective, Mask

_KNEE_US = 50  # Latency rules times well under this, and bandwidth those well over it.
_KNEE_SHARPNESS = 1.5


class Context(NamedTuple):
    collective: Collective
    size_bytes: int
    mask: Mask
    calls: int = 1
    """How many such collectives the job will run before it asks again."""


class Choice(NamedTuple):
    context: Context
    action: Action
    probability: float
    probe: bool = False
    """Whether it is to be timed on scratch buffers beside `default`, and not run on the job's own data."""


@lru_cache(maxsize=4096)
def locate(size_bytes: int) -> tuple[int, float]:
    """A size's bucket, which is log2 of the nearest power of two, and the log of its ratio to that power."""
    octaves = math.log2(size_bytes)
    bucket = round(octaves)
    return bucket, (octaves - bucket) * math.log(2)


def octave_of(size_bytes: int) -> int:
    bucket, _offset = locate(size_bytes)
    return bucket


def slope_from_time(log_time_us: float) -> float:
    """A first guess at the slope of log time against log size: 0 where latency rules, and 1 where bandwidth does."""
    return 1 / (1 + math.exp(_KNEE_SHARPNESS * (math.log(_KNEE_US) - log_time_us)))


def moved(time_us: float, factor: float) -> float:
    """A guess at the time for a size `factor` times as large, within an octave."""
    return time_us * math.pow(factor, slope_from_time(math.log(time_us)))

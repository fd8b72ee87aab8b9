"""What a policy is asked, and what it answers."""

import math
from functools import lru_cache
from typing import NamedTuple

from nccl_tuner.vocabulary import Action, Collective, Mask


class Context(NamedTuple):
    collective: Collective
    size_bytes: int
    mask: Mask


class Choice(NamedTuple):
    context: Context
    action: Action
    probability: float


@lru_cache(maxsize=4096)
def locate(size_bytes: int) -> tuple[int, float]:
    """A size's bucket, which is log2 of the nearest power of two, and the log of its ratio to that power."""
    octaves = math.log2(size_bytes)
    bucket = round(octaves)
    return bucket, (octaves - bucket) * math.log(2)

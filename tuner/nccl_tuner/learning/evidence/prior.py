"""What is believed of log times before any are measured, as the mean and covariance of a Gaussian process.

Each covariance is a sum of terms, (how near two sizes are) × (how two actions are related). Cells are ordered
by bucket, then action. Constants are deviations of log time unless they say otherwise.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nccl_tuner.vocabulary import Action, Algorithm, Protocol

Array = NDArray[np.float64]

# Expected log time over `default` where latency rules, and where bandwidth does. LL spends half of each store on
# flags, and Simple waits on memory fences. Algorithms other than Ring and Tree offload, and follow neither.
PHYSICS = {Protocol.LL: (0.0, 0.6), Protocol.LL128: (0.3, 0.15), Protocol.SIMPLE: (0.55, 0.0)}
OFFLOADED = (0.25, 0.0)
FORCED = 0.15  # What any forced pair is expected to lose besides.
DISTRUST = 0.57  # The deviation of the factor on PHYSICS, which is learned like everything else.

# Shared by the sizes on one side of the knee.
ALGORITHM = 0.26
PROTOCOL = 0.19
PAIR = 0.17
OFFLOAD = 0.25
DEFAULT = 0.09
REACH = 0.68  # How far these carry, where the two sides are 1 apart.
OCTAVE = 0.018  # How much they fade with each octave, on either side.
KNEE_OCTAVES = 1.3

# Shared by a few neighbouring sizes: cliffs, and the stretches in which NCCL keeps to one choice.
LOCAL = 0.07
LOCAL_DEFAULT = 0.125
LOCAL_OCTAVES = 2.5
ROUGH = 0.019

# The step between two regimes, as shares of the shift that announced it.
CHANGE_ALL = 0.29
CHANGE_ALGORITHM = 0.56
CHANGE_PROTOCOL = 0.35
CHANGE_PAIR = 0.15
CHANGE_DEFAULT = 0.5
CHANGE_LOCAL = 0.05
CHANGE_OCTAVES = 60.0
LARGEST_CHANGE = 1.5  # Anything beyond this is taken to have hit every action alike, as a wrong unit would.


def knee(fastest: Mapping[int, float]) -> float:
    """The bucket at which latency and transfer take equally long, from the best log time in each bucket.

    The shortest time bounds the latency and the best rate bounds the bandwidth. Where no size lies far enough
    on that side for the bound to be tight, 30 µs and 30 GB/s stand in.
    """
    latency = min([*fastest.values(), math.log(1e3 if min(fastest, default=40) <= 17 else 30)])
    rates = [index * math.log(2) - y for index, y in fastest.items()]
    rate = max([*rates, math.log(1e3 if max(fastest, default=0) >= 22 else 30e3)])
    return min(max((latency + rate) / math.log(2), 15.0), 26.0)


def level(buckets: Array, knee: float, actions: tuple[Action, ...]) -> tuple[Array, Array]:
    """The mean and covariance of log times, up to a free constant for each bucket."""
    side = 1 / (1 + np.exp((knee - buckets) / KNEE_OCTAVES))
    octaves = np.abs(buckets[:, None] - buckets)
    kin = _kin(actions)
    broad = ALGORITHM**2 * kin.algorithm + PROTOCOL**2 * kin.protocol + PAIR**2 * kin.pair
    broad += OFFLOAD**2 * kin.offloaded + DEFAULT**2 * kin.default
    covariance = _product(
        (np.exp(-(((side[:, None] - side) / REACH) ** 2) - OCTAVE * octaves), broad),
        (np.exp(-octaves / LOCAL_OCTAVES), LOCAL**2 * kin.pair + LOCAL_DEFAULT**2 * kin.default),
        (octaves == 0, 1 + ROUGH**2 * (kin.pair + kin.default)),
    )
    forced = kin.pair.diagonal()
    physics = np.column_stack([1 - side, side]) @ kin.physics
    contrast = ((physics - physics.sum(axis=1, keepdims=True) / max(forced.sum(), 1)) * forced).ravel()
    covariance += np.outer(DISTRUST**2 * contrast, contrast)
    return (physics + FORCED * forced).ravel(), covariance


def change(buckets: Array, actions: tuple[Action, ...], shift: float) -> Array:
    """The covariance of the step between two regimes. Congestion hits families of actions."""
    octaves, kin = np.abs(buckets[:, None] - buckets), _kin(actions)
    families = CHANGE_ALGORITHM**2 * kin.algorithm + CHANGE_PROTOCOL**2 * kin.protocol + CHANGE_PAIR**2 * kin.pair
    scale = min(shift**2, LARGEST_CHANGE**2)
    return (
        shift**2
        - scale
        + scale
        * _product(
            (np.exp(-octaves / CHANGE_OCTAVES), CHANGE_ALL**2 + families),
            (np.exp(-octaves / 6), CHANGE_DEFAULT**2 * kin.default + CHANGE_LOCAL**2 * kin.pair),
        )
    )


class _Kin(NamedTuple):
    """Matrices over pairs of actions, with 1 where they have this in common; and each action's physics."""

    algorithm: Array
    protocol: Array
    pair: Array
    offloaded: Array
    default: Array
    physics: Array


@lru_cache(maxsize=64)
def _kin(actions: tuple[Action, ...]) -> _Kin:
    def same(parts: Sequence[object]) -> Array:
        return np.array([[a is not None and a is b for b in parts] for a in parts], dtype=float)

    algorithm, protocol = same([a.algorithm for a in actions]), same([a.protocol for a in actions])
    offloads = [a.algorithm not in (None, Algorithm.RING, Algorithm.TREE) for a in actions]
    physics = [
        OFFLOADED if offload else PHYSICS[action.protocol] if action.protocol else (0.0, 0.0)
        for action, offload in zip(actions, offloads, strict=True)
    ]
    pair = algorithm * protocol
    return _Kin(algorithm, protocol, pair, algorithm * offloads, np.eye(len(actions)) - pair, np.array(physics).T)


def _product(*terms: tuple[Array, Array]) -> Array:
    """Σ sizes ⊗ actions, as one matrix product."""
    sizes, actions = (np.array(factors, dtype=float) for factors in zip(*terms, strict=True))
    n, k = sizes.shape[1], actions.shape[1]
    blocks: Array = sizes.reshape(len(terms), -1).T @ actions.reshape(len(terms), -1)
    return blocks.reshape(n, n, k, k).transpose(0, 2, 1, 3).reshape(n * k, n * k)

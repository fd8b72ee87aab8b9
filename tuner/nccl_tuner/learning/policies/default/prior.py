"""What is believed of log times before any are measured, as the mean and covariance of a Gaussian process.

Each covariance is a sum of terms, (how near two sizes are) × (how two actions are related). Cells are ordered
by site, then action, and a site's position is log2 of its size.
Constants are deviations of log time unless they say otherwise.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nccl_tuner.learning.arrays import Array
from nccl_tuner.vocabulary import Action, Algorithm, Protocol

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
CHANGE_LOCAL_OCTAVES = 6.0
LEAST_UNSURE = 0.05  # Of whether `default` moves with its twin.
LARGEST_CHANGE = 1.5  # Anything beyond this is taken to have hit every action alike, as a wrong unit would.

# Where no size lies far enough on one side of the knee to show that side's limit, a usual figure stands in.
SHOWS_LATENCY = 17  # The greatest position that does.
SHOWS_BANDWIDTH = 22  # The least.
USUAL_LATENCY_US = 30.0
USUAL_BYTES_PER_US = 30e3
LONGEST_LATENCY_US = 1e3
LEAST_BYTES_PER_US = 1e3
KNEES = (15.0, 26.0)


def knee(fastest: Mapping[float, float]) -> float:
    """The position at which latency and transfer take equally long, from the best log time at each position.

    The shortest time bounds the latency, and the best rate bounds the bandwidth.
    """
    latency_us = LONGEST_LATENCY_US if min(fastest, default=math.inf) <= SHOWS_LATENCY else USUAL_LATENCY_US
    bytes_per_us = LEAST_BYTES_PER_US if max(fastest, default=0) >= SHOWS_BANDWIDTH else USUAL_BYTES_PER_US
    log_latency = min([math.log(latency_us), *fastest.values()])
    log_rate = max([math.log(bytes_per_us), *(position * math.log(2) - y for position, y in fastest.items())])
    lowest, highest = KNEES
    return min(max((log_latency + log_rate) / math.log(2), lowest), highest)


def level(positions: Array, knee: float, actions: tuple[Action, ...]) -> tuple[Array, Array]:
    """The mean and covariance of log times, up to a free constant for each site."""
    side = 1 / (1 + np.exp((knee - positions) / KNEE_OCTAVES))
    octaves = np.abs(positions[:, None] - positions)
    kin = _kin(actions)
    broad = ALGORITHM**2 * kin.algorithm + PROTOCOL**2 * kin.protocol + PAIR**2 * kin.pair
    broad += OFFLOAD**2 * kin.offloaded + DEFAULT**2 * kin.default
    covariance = _product(
        (np.exp(-(((side[:, None] - side) / REACH) ** 2) - OCTAVE * octaves), broad),
        (np.exp(-octaves / LOCAL_OCTAVES), LOCAL**2 * kin.pair + LOCAL_DEFAULT**2 * kin.default),
        (np.eye(len(positions)), 1 + ROUGH**2 * (kin.pair + kin.default)),
    )
    forced = kin.pair.diagonal()
    physics = np.column_stack([1 - side, side]) @ kin.physics
    contrast = ((physics - physics.sum(axis=1, keepdims=True) / max(forced.sum(), 1)) * forced).ravel()
    covariance += np.outer(DISTRUST**2 * contrast, contrast)
    return (physics + FORCED * forced).ravel(), covariance


def change(positions: Array, actions: tuple[Action, ...], twins: Array, shift: float) -> Array:
    """The covariance of the step between two regimes. Congestion hits families of actions, and `default` with
    whichever it is a twin of: `twins` has the chance of that, by [site, action]."""
    kin = _kin(actions)
    octaves = np.abs(positions[:, None] - positions)
    families = CHANGE_ALGORITHM**2 * kin.algorithm + CHANGE_PROTOCOL**2 * kin.protocol + CHANGE_PAIR**2 * kin.pair
    # Indexed by [site, action, the action that it moves with].
    moves_with = np.tile(kin.pair, (len(positions), 1, 1))
    moves_with[:, 0] = twins
    flat = moves_with.reshape(-1, len(actions))
    nearness = np.exp(-octaves / CHANGE_OCTAVES).repeat(len(actions), axis=0).repeat(len(actions), axis=1)
    covariance: Array = nearness * (CHANGE_ALL**2 + flat @ families @ flat.T)

    unsure = np.sqrt(1 - (twins**2).sum(axis=1).clip(max=1 - LEAST_UNSURE))
    local = np.exp(-octaves / CHANGE_LOCAL_OCTAVES)
    covariance += _product(
        (local * np.outer(unsure, unsure), CHANGE_DEFAULT**2 * kin.default), (local, CHANGE_LOCAL**2 * kin.pair)
    )
    scale = min(shift**2, LARGEST_CHANGE**2)
    return shift**2 - scale + scale * covariance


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

    algorithm = same([action.algorithm for action in actions])
    protocol = same([action.protocol for action in actions])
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
    n = sizes.shape[1]
    k = actions.shape[1]
    blocks: Array = sizes.reshape(len(terms), -1).T @ actions.reshape(len(terms), -1)
    return blocks.reshape(n, n, k, k).transpose(0, 2, 1, 3).reshape(n * k, n * k)

"""What is believed of log times before any are measured, as the mean and covariance of a Gaussian process.

Each covariance is a sum of terms, (how two actions are related) × (how near two sizes are). Cells are ordered
by bucket, then action.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tuner.vocabulary import Action, Protocol

Array = NDArray[np.float64]

# Log time over the best action's where latency rules, and where bandwidth does. LL spends half of each store on
# flags; Simple waits on memory fences.
PHYSICS = {Protocol.LL: (0.0, 0.6), Protocol.LL128: (0.3, 0.15), Protocol.SIMPLE: (0.55, 0.0)}
FORCED = 0.15  # What any forced pair is expected to lose to `default`, besides.
DISTRUST = 0.6  # The deviation of the factor on PHYSICS, which is learned like everything else.

ALGORITHM, PROTOCOL, PAIR = 0.22, 0.2, 0.15  # Deviations that are shared over a regime of sizes.
REACH = 0.7  # How far such a deviation carries, where the latency and bandwidth regimes are 1 apart.
OCTAVE = 0.02  # What an octave adds to that distance in any regime.
LOCAL, LOCAL_DEFAULT, LOCAL_OCTAVES = 0.08, 0.12, 2.5  # Cliffs, and sizes at which NCCL changes its mind.
DEFAULT = 0.1
ROUGH = 0.02
KNEE_OCTAVES = 1.3

CHANGE_ALL, CHANGE_ALGORITHM, CHANGE_PROTOCOL, CHANGE_PAIR, CHANGE_DEFAULT, CHANGE_LOCAL = (
    0.3,
    0.6,
    0.4,
    0.15,
    0.5,
    0.05,
)


def level(buckets: Array, knee: float, actions: tuple[Action, ...]) -> tuple[Array, Array]:
    """The mean and covariance of log times, up to a free constant for each bucket."""
    regime = 1 / (1 + np.exp((knee - buckets) / KNEE_OCTAVES))
    octaves = np.abs(buckets[:, None] - buckets)
    broad = np.exp(-(((regime[:, None] - regime) / REACH) ** 2) - OCTAVE * octaves)
    algorithm, protocol, pair, default = _relations(actions)
    covariance = _product(
        (broad, ALGORITHM**2 * algorithm + PROTOCOL**2 * protocol + PAIR**2 * pair + DEFAULT**2 * default),
        (np.exp(-octaves / LOCAL_OCTAVES), LOCAL**2 * pair + LOCAL_DEFAULT**2 * default),
        (octaves == 0, 1 + ROUGH**2 * (pair + default)),
    )
    ends = np.array([PHYSICS[action.protocol] if action.protocol else (0, 0) for action in actions])
    physics = np.outer(1 - regime, ends[:, 0]) + np.outer(regime, ends[:, 1])
    feature = (physics - physics[:, 1:].sum(axis=1, keepdims=True) / max(len(actions) - 1, 1)) * pair.diagonal()
    covariance += DISTRUST**2 * np.outer(feature, feature)
    return (physics + FORCED * pair.diagonal()).ravel(), covariance


def change(buckets: Array, actions: tuple[Action, ...]) -> Array:
    """The covariance of the step between two regimes, for a change of size 1. Congestion hits families of actions."""
    octaves = np.abs(buckets[:, None] - buckets)
    algorithm, protocol, pair, default = _relations(actions)
    families = CHANGE_ALL**2 + CHANGE_ALGORITHM**2 * algorithm + CHANGE_PROTOCOL**2 * protocol + CHANGE_PAIR**2 * pair
    return _product(
        (np.exp(-octaves / 100), families),
        (np.exp(-octaves / 6), CHANGE_DEFAULT**2 * default + CHANGE_LOCAL**2 * pair),
    )


@lru_cache(maxsize=64)
def _relations(actions: tuple[Action, ...]) -> tuple[Array, Array, Array, Array]:
    """Which actions share an algorithm, a protocol or both, and which one is `default`."""

    def same(parts: Sequence[object]) -> Array:
        return np.array([[a is not None and a is b for b in parts] for a in parts], dtype=float)

    algorithm, protocol = same([a.algorithm for a in actions]), same([a.protocol for a in actions])
    return algorithm, protocol, algorithm * protocol, np.eye(len(actions)) - algorithm * protocol


def _product(*terms: tuple[Array, Array]) -> Array:
    """Σ sizes ⊗ actions, as one matrix product."""
    sizes, actions = (np.array(factors, dtype=float) for factors in zip(*terms, strict=True))
    n, k = sizes.shape[1], actions.shape[1]
    blocks: Array = sizes.reshape(len(terms), -1).T @ actions.reshape(len(terms), -1)
    return blocks.reshape(n, n, k, k).transpose(0, 2, 1, 3).reshape(n * k, n * k)

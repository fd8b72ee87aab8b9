"""The critic: a belief about every action's log time at every size, from the few that were measured."""

import math
from dataclasses import dataclass

import numpy as np

from tuner.evidence import prior
from tuner.evidence.bucket import slope_from_time
from tuner.evidence.prior import Array
from tuner.evidence.series import Series
from tuner.vocabulary import ACTIONS, Action

DOUBT = 0.12  # A lone sample may be a stall: its deviation grows by this share of its distance from the best.
FAR = 1.0  # Beyond this distance in log time, a slow action says little more about its relatives.
TYPICAL_KNEE = 19.5


@dataclass(frozen=True)
class Belief:
    """Log times: `mean` is indexed by [bucket, action], and `covariance` by two such pairs."""

    buckets: list[int]
    actions: tuple[Action, ...]
    mean: Array
    covariance: Array


def believe(series: Series, far: float = FAR) -> Belief:
    """Condition the prior on the cells of both regimes: μ = m + K C⁻¹ (y − m), Σ = K₀ − K C⁻¹ Kᵀ."""
    indices = sorted(series.buckets)
    buckets = [series.buckets[index] for index in indices]
    known = {a for bucket in buckets for group in (*bucket.masks, bucket.cells, bucket.former) for a in group}
    actions = tuple(action for action in ACTIONS if action in known or action is Action.DEFAULT)
    column = {action: i for i, action in enumerate(actions)}

    samples, floors, fastest = [], np.zeros(len(buckets)), {}
    for row, bucket in enumerate(buckets):
        for is_former, cells in ((True, bucket.former), (False, bucket.cells)):
            if not cells:
                continue
            estimates = series.estimates(bucket, cells)
            best = min(y for y, _ in estimates.values())
            if indices[row] not in fastest:
                floors[row] = fastest[indices[row]] = best
            for action, (y, variance) in estimates.items():
                excess = y - best
                variance += (DOUBT * excess / cells[action].runs ** 2) ** 2
                if excess > far:
                    y = best + far + math.log1p(excess - far)
                samples.append((row * len(actions) + column[action], is_former, y - floors[row], variance))

    for index, guess in _slopes(fastest).items():
        series.buckets[index].fit_slope(guess, series.noise_in(series.buckets[index]))
    positions = np.array(indices, dtype=float)
    mean, covariance = prior.level(positions, _knee(fastest), actions)
    if samples:
        cell, former, ys, variances = map(np.array, zip(*samples, strict=True))
        cross = covariance[:, cell]
        gram = cross[cell]
        if former.any():
            # The level belongs to the former regime, and the present one lies a step away from it.
            step = min(abs(series.shift), 1.5) ** 2 * prior.change(positions, actions)
            stepped = step[:, cell] * ~former
            gram += stepped[cell] * ~former[:, None]
            cross += stepped
            covariance += step
        gain = cross @ np.linalg.inv(gram + np.diag(variances))
        mean = mean + gain @ (ys - mean[cell])
        covariance -= gain @ cross.T
    shape = (len(buckets), len(actions))
    return Belief(indices, actions, mean.reshape(shape) + floors[:, None], covariance.reshape(shape + shape))


def expected_improvement(gap: Array, deviation: Array) -> Array:
    """E[max(0, deviation·Z − gap)]. Z is logistic, whose tails forgive a prior that is too sure."""
    scale = deviation * (math.sqrt(3) / math.pi) + 1e-9
    odds = np.exp(np.maximum(-np.abs(gap) / scale, -30))
    improvement: Array = scale * np.log1p(odds) + np.maximum(-gap, 0)
    return improvement


def _slopes(fastest: dict[int, float]) -> dict[int, float]:
    """dy/dx in each bucket, from the best times of its neighbours if they are near."""
    slopes = {}
    for index, y in fastest.items():
        low, high = (index + side if index + side in fastest else index for side in (-1, 1))
        slope = (fastest[high] - fastest[low]) / (high - low) / math.log(2) if high > low else slope_from_time(y)
        slopes[index] = min(max(slope, 0.0), 1.0)
    return slopes


def _knee(fastest: dict[int, float]) -> float:
    """The bucket at which latency and transfer take equally long: log2(latency × bandwidth)."""
    if not fastest:
        return TYPICAL_KNEE
    # The shortest time bounds the latency and the best rate bounds the bandwidth. A bound is tight only if some
    # size lies well on its side of the knee, so the estimate is held within the range that real clusters show.
    latency = min(min(fastest.values()), math.log(30 if min(fastest) > 17 else 1000))
    rate = max(
        max(index * math.log(2) - y for index, y in fastest.items()), math.log(3e4 if max(fastest) < 22 else 1e3)
    )
    return min(max((latency + rate) / math.log(2), 15.0), 26.0)

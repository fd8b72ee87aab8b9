"""The critic: a belief about every action's log time at every size, from the few that were measured."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nccl_tuner.learning.evidence import prior
from nccl_tuner.learning.evidence.prior import Array
from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.vocabulary import ACTIONS, Action

DOUBT = 0.12  # A lone sample may be a stall: its deviation grows by this share of its distance from the best.
FIRST_DOUBT = 0.2  # All else is judged against `default`, so its very first sample needs a second.
TRUST = 3.0  # How many measured cells the prior's scale is worth.
FAR = 1.5  # Beyond this distance in log time, a slow action says little more about its relatives.


@dataclass(frozen=True)
class Belief:
    """Log times: `mean` is indexed by [bucket, action], and `covariance` by two such pairs."""

    buckets: list[int]
    actions: tuple[Action, ...]
    mean: Array
    covariance: Array
    excesses: list[list[float]]
    """For each action, its measured log times over the best of their buckets, with none shrunk by `FAR`."""

    def proven(self) -> NDArray[np.bool_]:
        """Which actions may lead. One that has run at no size gets a trial first, however good its relatives are."""
        return np.array(
            [bool(seen) or a is Action.DEFAULT for a, seen in zip(self.actions, self.excesses, strict=True)]
        )


def believe(series: Series, far: float | None = None) -> Belief:
    """Condition the prior on the cells of both regimes: μ = m + K C⁻¹ (y − m), Σ = K₀ − K C⁻¹ Kᵀ."""
    far = far or FAR
    indices = sorted(series.buckets)
    known = {Action.DEFAULT}
    for bucket in series.buckets.values():
        known.update(bucket.tallies, *(demand.mask for demand in bucket.demands))
    actions = tuple(action for action in ACTIONS if action in known)
    column = {action: i for i, action in enumerate(actions)}
    hopes = {(wild.bucket, wild.action): -wild.shift for wild in series.held if wild.shift < 0}
    default_runs = sum(b.cells[Action.DEFAULT].runs for b in series.buckets.values() if Action.DEFAULT in b.cells)

    samples, fastest, excesses = [], dict[int, float](), {action: list[float]() for action in actions}
    for row, index in enumerate(indices):
        bucket = series.buckets[index]
        for is_former, cells in ((True, bucket.former), (False, bucket.cells)):
            if not cells:
                continue
            estimates = series.estimates(bucket, cells)
            best = min(estimates.values())[0]
            floor = fastest.setdefault(index, best)
            for action, (y, variance) in estimates.items():
                excess = y - best
                doubt = DOUBT * excess / cells[action].runs ** 2
                if action is Action.DEFAULT and default_runs == 1:
                    doubt += FIRST_DOUBT
                if not is_former:
                    doubt += min(hopes.get((index, action), 0), excess)
                excesses[action].append(excess)
                if excess > far:
                    excess = far + math.log1p(excess - far)
                cell = row * len(actions) + column[action]
                samples.append((cell, is_former, best - floor + excess, variance + doubt**2))

    positions = np.array(indices, dtype=float)
    mean, covariance = prior.level(positions, prior.knee(fastest), actions)
    if samples:
        seen, former, ys, variances = map(np.array, zip(*samples, strict=True))
        cross = covariance[seen]
        gram = cross[:, seen]
        if former.any():
            # The level belongs to the former regime, and the present one lies a step away from it.
            step = prior.change(positions, actions, series.shift)
            stepped = step[seen] * ~former[:, None]
            gram += stepped[:, seen] * ~former
            cross += stepped
            covariance += step
        precision, residuals = np.linalg.inv(gram + np.diag(variances)), ys - mean[seen]
        gain = precision @ cross
        mean = mean + residuals @ gain
        covariance -= cross.T @ gain
        # As in a Student's t process: a cluster that has defied the prior so far is expected to do so again.
        surprise = (TRUST + residuals @ precision @ residuals) / (TRUST + len(seen) - len(fastest))
        covariance *= min(max(surprise, 0.5), 4)
    shape = (len(indices), len(actions))
    floors = np.array([fastest.get(index, 0.0) for index in indices])
    mean = mean.reshape(shape) + floors[:, None]
    for (index, action), penalty in series.stall_penalties().items():
        mean[indices.index(index), column[action]] += penalty
    return Belief(indices, actions, mean, covariance.reshape(shape + shape), list(excesses.values()))


def expected_improvement(gap: Array, variance: Array) -> Array:
    """E[max(0, X − gap)] for X with mean 0 and Student's t distribution of 4 degrees of freedom.

    Its heavy tails forgive a prior that is too sure, so that no action is written off for good.
    """
    square = gap * gap + variance
    improvement: Array = (square / np.sqrt(square + variance + 1e-18) - gap) / 2
    return improvement

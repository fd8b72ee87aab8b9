"""What tuning is worth: the gain of a table of actions over `default`, with its uncertainty."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nccl_tuner.learning.evidence.critic import Belief, believe, expected_improvement
from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.vocabulary import Action, Mask

Z95 = 2.2  # Wider than the normal 1.96, because the noise and the prior's scales are themselves estimates.
SETTLED = 0.01


@dataclass(frozen=True)
class Gain:
    """`default`'s time ÷ the table's time − 1, with a 95% interval."""

    estimate: float
    low: float
    high: float


class Share(NamedTuple):
    """One collective's part in a gain: the two total times, and the variance of the log of their ratio."""

    default_us: float
    table_us: float
    variance: float


def gain(*shares: Share) -> Gain:
    default_us, table_us = sum(s.default_us for s in shares), sum(s.table_us for s in shares)
    spread = Z95 * math.sqrt(sum(s.variance * (s.default_us / default_us) ** 2 for s in shares))
    return Gain(*(default_us / table_us * math.exp(side) - 1 for side in (0, -spread, spread)))


def net_gain(*appraisals: "Appraisal") -> float | None:
    """`default`'s time ÷ that of all that really ran, trials included, − 1: since the last change, at today's times."""
    default_us = spent_us = 0.0
    for appraisal in appraisals:
        belief, buckets = appraisal.belief, appraisal.series.buckets
        for index, times in zip(belief.buckets, np.exp(belief.mean).tolist(), strict=True):
            for action, tally in buckets[index].tallies.items():
                if runs := tally.rewards - tally.billed:
                    default_us += runs * times[0]
                    spent_us += runs * times[belief.actions.index(action)]
    return default_us / spent_us - 1 if spent_us else None


class Appraisal:
    """The critic's view of one collective's evidence, whichever policy gathered it."""

    def __init__(self, series: Series) -> None:
        self.series = series
        self.belief: Belief = believe(series, far=math.inf)

    def share(self, table: Mapping[int, Action]) -> Share:
        """Each bucket in `table` counts by the time that it takes and by how often it was asked for."""
        belief = self.belief
        default, chosen = np.zeros((2, *belief.mean.shape))
        for index, action in table.items():
            row, column = belief.buckets.index(index), belief.actions.index(action)
            requests = max(self.series.buckets[index].requests, 1)
            default[row, 0] = requests * math.exp(belief.mean[row, 0])
            chosen[row, column] = requests * math.exp(belief.mean[row, column])
        slope = (default / default.sum() - chosen / chosen.sum()).ravel()
        variance = slope @ belief.covariance.reshape(len(slope), -1) @ slope
        return Share(float(default.sum()), float(chosen.sum()), max(float(variance), 0.0))

    def settled(self, index: int, leader: Action, mask: Mask) -> bool:
        """Whether the leader has been run here, and no other action is expected to improve on it by 1%."""
        cell = self.series.buckets[index].cells.get(leader)
        if cell is None or cell.runs < 3:
            return False
        belief = self.belief
        row, best = belief.buckets.index(index), belief.actions.index(leader)
        others = [belief.actions.index(action) for action in mask if action is not leader and action in belief.actions]
        mean, covariance = belief.mean[row], belief.covariance[row, :, row, :]
        variance = covariance.diagonal() - 2 * covariance[best] + covariance[best, best]
        return bool((expected_improvement(mean - mean[best], variance.clip(0))[others] < SETTLED).all())

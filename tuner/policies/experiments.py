"""Which actions are worth trying, and where: what a trial may save in future, against what it costs now."""

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from tuner.evidence.critic import Belief, expected_improvement
from tuner.evidence.series import Series
from tuner.vocabulary import Action

FIRST_HORIZON = 100.0  # A workload is expected to go on for this many rounds,
HORIZON_GROWTH = 1.5  # plus this many for each that it has had.
THRIFT = 0.5  # 0 picks the trial with the most value, and 1 that with the most value for its cost.
LEAST_COST = 0.01
AT_ONCE = 4
RUNS = np.array([1, 6])  # One run cannot part near ties, so a trial may be longer.
RECOVERY_ROUNDS = 100.0  # How long a slowdown is expected to last, beyond its age.


class Trial(NamedTuple):
    bucket: int
    action: Action
    runs: int


def worthwhile(series: Series, belief: Belief, busy: Container[Action]) -> list[Trial]:
    """The best trial of each action that is not `busy`, if its knowledge gradient outweighs its cost.

    Running action a at size s moves the believed gap g between a and the leader at every size s′ by some σ(s′).
    That is worth Σ future(s′) · E[max(0, σ(s′)·Z − g(s′))], and costs E[exp g(s)] − 1 per run.
    """
    rows, allowed, future, noise = _demand(series, belief)
    if not len(rows):
        return []
    mean, covariance, actions = belief.mean[rows], belief.covariance, np.arange(len(belief.actions))
    leaders = np.where(allowed, mean, np.inf).argmin(axis=1)
    gap = (mean - mean[np.arange(len(rows)), leaders][:, None]).T

    # Indexed by [action, the row that gains, the row that is tried].
    own = covariance.diagonal(axis1=1, axis2=3).transpose(2, 0, 1)[:, rows][:, :, rows]
    with_leader = covariance[rows, leaders][:, rows].transpose(2, 0, 1)
    variance, shared = own.diagonal(axis1=1, axis2=2), with_leader.diagonal(axis1=1, axis2=2)
    gap_variance = (variance - 2 * shared + covariance[rows, leaders, rows, leaders]).clip(0)
    cost = RUNS[:, None, None] * (np.expm1((gap + gap_variance / 2).clip(0, 20)) + LEAST_COST * 0.1)

    spread = np.sqrt(variance + noise / RUNS[:, None, None])[:, :, None, :]
    rival = (allowed & (actions != leaders[:, None])).T
    improvement = expected_improvement(gap[:, :, None], np.abs(own - with_leader) / spread)
    value = ((rival * future)[:, None, :] @ improvement)[:, :, 0]

    merit = np.where(rival & (value > cost) & (future > 1), (value - cost) / (cost + LEAST_COST) ** THRIFT, 0)
    merit = merit.transpose(1, 0, 2).reshape(len(actions), -1)
    trials = []
    for action in np.argsort(-merit.max(axis=1)).tolist():
        if merit[action].any() and belief.actions[action] not in busy:
            runs, row = divmod(int(merit[action].argmax()), len(rows))
            trials.append(Trial(belief.buckets[rows[row]], belief.actions[action], int(RUNS[runs])))
    return trials[:AT_ONCE]


def recovery_check(series: Series, belief: Belief) -> tuple[Trial, float] | None:
    """The cheapest run that would show a slowed action to be well again, and the rounds between such runs.

    Checking every T rounds at cost c, when a recovery comes with chance h a round and is worth G a round,
    loses c/T + h·G·T/2, which is least at T = √(2c / hG).
    """
    worth, checks = 0.0, []
    for index, means in zip(belief.buckets, belief.mean.tolist(), strict=True):
        bucket = series.buckets[index]
        if not bucket.former or not bucket.masks or series.now - bucket.asked > 10:
            continue
        present = {action: y for action, y in zip(belief.actions, means, strict=True) if action in bucket.masks[-1]}
        leader = min(present, key=present.__getitem__)
        former = {action: y for action, (y, _) in series.estimates(bucket, bucket.former).items() if action in present}
        if former:
            worth += max(math.expm1(former.get(leader, present[leader]) - min(former.values())), 0)
        visible = max(4.5 * math.sqrt(series.noise_in(bucket)), 0.15)
        checks += [
            (math.expm1(present[action] - present[leader]), index, action)
            for action, y in former.items()
            if action in bucket.cells and present[action] - y > visible
        ]
    if not checks or not worth or not series.changes:
        return None
    cost, index, action = min(checks)
    if not cost:  # A slowed action still leads somewhere, and will show its recovery for free.
        return None
    hazard = 1 / (RECOVERY_ROUNDS + series.now - series.changed)
    return Trial(index, action, 1), math.sqrt(2 * cost / (hazard * worth))


def _demand(series: Series, belief: Belief) -> tuple[np.ndarray, ...]:
    """One row for each bucket and mask in use: its bucket, allowed actions, expected future requests and noise."""
    rows, allowed, future, noise = [], [], [], []
    for row, index in enumerate(belief.buckets):
        bucket = series.buckets[index]
        rate = bucket.requests / (series.now - bucket.born + 1)
        missed = rate * (series.now - bucket.asked)
        horizon = FIRST_HORIZON + HORIZON_GROWTH * (series.now - (0 if series.returned else series.changed))
        for mask in bucket.masks:
            rows.append(row)
            allowed.append([action in mask for action in belief.actions])
            future.append(rate * horizon / len(bucket.masks) * 0.5 ** max(missed - 3, 0))
            noise.append(series.noise_in(bucket))
    return np.array(rows), np.array(allowed), np.array(future), np.array(noise)

"""Which actions are worth trying, and where: what a trial may save in future, against what it costs now."""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from nccl_tuner.learning.evidence.critic import Belief, expected_improvement
from nccl_tuner.learning.evidence.series import ABSURD, Series
from nccl_tuner.vocabulary import Action, Mask

FIRST_HORIZON = 40.0  # A workload is expected to go on for this many rounds,
HORIZON_GROWTH = 1.0  # plus this many for each that it has had.
THRIFT = 0.42  # 0 picks the trial with the most value, and 1 that with the most value for its cost.
LEAST_COST = 0.003  # No trial is free. Without this, ties would be retried without end.
WAITING = 0.02  # Beside the best trial, another starts only if a round's delay would forgo this share of its cost.
RUNS = np.array([1, 6])  # One run cannot part near ties, so a trial may be longer.
RECOVERY_ROUNDS = 125.0  # How long a slowdown is expected to last, beyond its age.


class Trial(NamedTuple):
    bucket: int
    action: Action
    runs: int


class Stream(NamedTuple):
    """The requests for one bucket under one mask."""

    row: int
    """The bucket's place in the belief."""
    mask: Mask
    rate: float
    """Requests per round, discounted if they seem to have stopped."""
    noise: float


def worthwhile(series: Series, belief: Belief, busy: Container[Action]) -> list[Trial]:
    """The best trial of each action that is not `busy`, if its knowledge gradient outweighs its cost.

    Running action a at size s moves the believed gap g between a and the leader, at every size s′, by some X(s′).
    That is worth horizon · Σ rate(s′) · E[max(0, X(s′) − g(s′))], and costs E[exp g(s)] − 1 per run.
    """
    if not (streams := list(_streams(series, belief))):
        return []
    rows, rate, noise = (np.array(column) for column in zip(*((s.row, s.rate, s.noise) for s in streams), strict=True))
    offered = {mask: [action in mask for action in belief.actions] for mask in {stream.mask for stream in streams}}
    rival = np.array([offered[stream.mask] for stream in streams]).T
    mean, covariance, each = belief.mean[rows].T, belief.covariance, np.arange(len(rows))
    leaders = np.where(rival & belief.proven()[:, None], mean, np.inf).argmin(axis=0)
    rival[leaders, each] = False
    gap = np.maximum(mean - mean[leaders, each], 0)

    # Indexed by [action, the stream that gains, the stream that is tried].
    own = covariance.diagonal(axis1=1, axis2=3)[rows[:, None], rows].transpose(2, 0, 1)
    with_leader = covariance[rows, leaders][:, rows].transpose(2, 0, 1)
    variance, shared = own[:, each, each], with_leader[:, each, each]
    gap_variance = variance - 2 * shared + covariance[rows, leaders, rows, leaders]

    # Indexed by [length of trial, action, the stream that is tried].
    runs = RUNS[:, None, None]
    expected = np.expm1(np.minimum(gap, 20) + np.minimum(gap_variance, 1) / 2)
    cost = runs * (np.maximum(expected, [[_danger(excesses)] for excesses in belief.excesses]) + LEAST_COST)
    moves = (own - with_leader) ** 2 / (variance + noise / runs)[:, :, None, :]
    saving = ((rival * rate)[:, None, :] @ expected_improvement(gap[:, :, None], moves))[:, :, 0]
    horizon = FIRST_HORIZON + HORIZON_GROWTH * (series.now - (0 if series.returned else series.changed))
    merit = rival * (horizon * saving - cost) / cost**THRIFT

    trials: list[Trial] = []
    for column in np.argsort(-merit.max(axis=(0, 2))).tolist():
        length, stream = divmod(int(merit[:, column].argmax()), len(rows))
        best, action = (length, column, stream), belief.actions[column]
        if merit[best] <= 0:
            break
        if action not in busy and (not trials or saving[best] > WAITING * cost[best]):
            trials.append(Trial(belief.buckets[rows[stream]], action, int(RUNS[length])))
    return trials


def recovery_check(series: Series, belief: Belief) -> tuple[Trial, float] | None:
    """The cheapest run that would show a slowed action to be well again, and the rounds between such runs.

    Checking every T rounds at cost c, when a recovery comes with chance h a round and is worth G a round,
    loses c/T + h·G·T/2, which is least at T = √(2c / hG).
    """
    if not series.changes:
        return None
    worth, checks = 0.0, []
    for row, mask, rate, noise in _streams(series, belief):
        index = belief.buckets[row]
        bucket = series.buckets[index]
        present = {a: y for a, y in zip(belief.actions, belief.mean[row].tolist(), strict=True) if a in mask}
        lived = {action: cell for action, cell in bucket.former.items() if action in mask and not cell.hearsay}
        former = {action: y for action, (y, _) in series.estimates(bucket, lived).items()}
        if not former:
            continue
        leader = min(present, key=present.__getitem__)
        worth += rate * math.expm1(min(max(former.get(leader, present[leader]) - min(former.values()), 0), 2))
        visible = max(4.5 * math.sqrt(noise), 0.12)
        checks += [
            (math.expm1(present[action] - present[leader]), index, action)
            for action, y in former.items()
            if action in bucket.cells and bucket.cells[action].runs > 1 and present[action] - y > visible
        ]
    if not checks or not worth:
        return None
    cost, index, action = min(checks)
    if not cost:  # A slowed action still leads somewhere, and will show its recovery for free.
        return None
    hazard = 1 / (RECOVERY_ROUNDS + series.now - series.changed)
    return Trial(index, action, 1), math.sqrt(2 * cost / (hazard * worth))


def _danger(excesses: list[float]) -> float:
    """The cost to expect of an action that was a disaster wherever it ran, which no normal belief would foresee."""
    least = min(excesses, default=0)
    return math.expm1(least) * (1 - 0.5 ** len(excesses)) if least > ABSURD else 0.0


def _streams(series: Series, belief: Belief) -> Iterator[Stream]:
    for row, index in enumerate(belief.buckets):
        bucket = series.buckets[index]
        for demand in bucket.demands:
            rate = bucket.requests / (series.now - bucket.born + 1) / len(bucket.demands)
            missed = rate * (series.now - demand.asked)
            if missed < 8:
                yield Stream(row, demand.mask, rate * 0.5 ** max(missed - 3, 0), series.noise_in(bucket))

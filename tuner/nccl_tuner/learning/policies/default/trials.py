"""On decisions, which actions are worth trying, and where: what a trial may save in future, against its cost now."""

import math
from collections.abc import Container

import numpy as np

from nccl_tuner.learning.evidence.changes import ABSURD
from nccl_tuner.learning.policies.default.critic import expected_improvement
from nccl_tuner.learning.policies.default.streams import Streams, Trial
from nccl_tuner.vocabulary import Action

FIRST_HORIZON = 40.0  # A workload is expected to go on for this many rounds more than it has had.
THRIFT = 0.42  # 0 picks the trial with the most value, and 1 that with the most value for its cost.
LEAST_COST = 0.003  # No trial is free. Without this, ties would be retried without end.
WAITING = 0.02  # Beside the best trial, another starts only if a round's delay would forgo this share of its cost.
RUNS = np.array([1, 6])  # One run cannot part near ties, so a trial may be longer.
LARGEST_GAP = 20.0
RECOVERY_ROUNDS = 125.0  # How long a slowdown is expected to last, beyond its age.
VISIBLE = 4.5  # Deviations by which an action must have slowed for one run to show its recovery,
LEAST_VISIBLE = 0.12  # and the least such shift in log time.


def worthwhile(streams: Streams, busy: Container[Action]) -> list[Trial]:
    """The best trial of each action that is not `busy`, if its knowledge gradient outweighs its cost.

    Running action a at size s moves the believed gap g between a and the leader, at every size s′, by some X(s′).
    That is worth horizon · Σ rate(s′) · E[max(0, X(s′) − g(s′))], and costs E[exp g(s)] − 1 per run.
    """
    belief = streams.belief
    covariance = belief.covariance
    rows = streams.rows
    each = np.arange(len(rows))

    # Indexed by [action, stream].
    mean = belief.mean[rows].T
    rival = streams.offered.T.copy()
    leaders = np.where(rival & belief.tried[:, None], mean, np.inf).argmin(axis=0)
    rival[leaders, each] = False
    gap = np.maximum(mean - mean[leaders, each], 0)
    stakes = _stakes(streams, mean[leaders, each])

    # Indexed by [action, the stream that gains, the stream that is tried].
    own = covariance.diagonal(axis1=1, axis2=3)[rows[:, None], rows].transpose(2, 0, 1)
    with_leader = covariance[rows, leaders][:, rows].transpose(2, 0, 1)
    variance = own[:, each, each]
    gap_variance = variance - 2 * with_leader[:, each, each] + covariance[rows, leaders, rows, leaders]

    # Indexed by [length of trial, action, the stream that is tried].
    runs = RUNS[:, None, None]
    expected = np.expm1(np.minimum(gap, LARGEST_GAP) + np.minimum(gap_variance, 1) / 2)
    danger = [[_danger(belief.excesses[action])] for action in belief.actions]
    cost = runs * (np.maximum(expected, danger) + LEAST_COST) * stakes
    moves = (own - with_leader) ** 2 / (variance + streams.noise / runs)[:, :, None, :]
    weights = rival * streams.rates * stakes
    saving = (weights[:, None, :] @ expected_improvement(gap[:, :, None], moves))[:, :, 0]
    merit = rival * ((FIRST_HORIZON + streams.age()) * saving - cost) / cost**THRIFT

    trials: list[Trial] = []
    for column in np.argsort(-merit.max(axis=(0, 2))).tolist():
        length, stream = divmod(int(merit[:, column].argmax()), len(rows))
        best = (length, column, stream)
        if merit[best] <= 0:
            break
        action = belief.actions[column]
        if action not in busy and (not trials or saving[best] > WAITING * cost[best]):
            trials.append(Trial(streams.each[stream].site.size_bytes, action, int(RUNS[length])))
    return trials


def recovery_check(streams: Streams) -> tuple[Trial, float] | None:
    """The cheapest run that would show a slowed action to be well again, and the rounds between such runs.

    Checking every T rounds at cost c, when a recovery comes with chance h a round and is worth G a round,
    loses c/T + h·G·T/2, which is least at T = √(2c / hG).
    """
    series = streams.series
    worth = 0.0
    checks = []
    for stream in streams.each if series.changes else ():
        site = stream.site
        present = _believed(streams, stream.row, stream.mask)
        former = {
            action: estimate.mean
            for action, estimate in series.estimates(site, site.former).items()
            if action in present and not site.former.cells[action].imported
        }
        if not former:
            continue
        leader = min(present, key=present.__getitem__)
        forgone = former.get(leader, present[leader]) - min(former.values())
        worth += stream.rate * math.expm1(min(max(forgone, 0), 2))
        visible = max(VISIBLE * math.sqrt(series.noise_in(site)), LEAST_VISIBLE)
        for action, y in former.items():
            cell = site.present.cells.get(action)
            if cell and cell.runs > 1 and present[action] - y > visible:
                checks.append((math.expm1(present[action] - present[leader]), Trial(site.size_bytes, action)))
    if not checks or not worth:
        return None
    cost, trial = min(checks)
    if not cost:  # A slowed action still leads somewhere, and will show its recovery for free.
        return None
    hazard = 1 / (RECOVERY_ROUNDS + series.now - series.changed)
    return trial, math.sqrt(2 * cost / (hazard * worth))


def witness(streams: Streams) -> Trial | None:
    """All that is running has slowed. This is the cheapest run that would show whether the other actions have too:
    a measured one that has as little as possible in common with those that are running."""
    belief = streams.belief
    twins = belief.twins
    running = np.zeros(len(belief.actions))
    options = []
    for stream in streams.each:
        believed = _believed(streams, stream.row, stream.mask)
        leader = min(believed, key=believed.__getitem__)
        running += _pairs(belief.actions, leader, twins[stream.row]) / len(streams.each)
        for action in stream.site.present.cells.keys() & believed.keys() - {leader}:
            options.append((stream, action, math.expm1(min(believed[action] - believed[leader], LARGEST_GAP))))
    if not options:
        return None

    algorithms = np.array([action.algorithm or "" for action in belief.actions])
    protocols = np.array([action.protocol or "" for action in belief.actions])
    unrelated = (0.6 * (algorithms[:, None] != algorithms) + 0.4 * (protocols[:, None] != protocols)) @ running

    def merit(option: tuple) -> tuple[float, int]:
        stream, action, cost = option
        telling = _pairs(belief.actions, action, twins[stream.row]) @ unrelated
        return telling**2 / (cost + 0.3), -action.number

    stream, action, _ = max(options, key=merit)
    return Trial(stream.site.size_bytes, action)


def _pairs(actions, action, twins):
    return twins if action is Action.DEFAULT else np.array([float(other is action) for other in actions])


def _believed(streams: Streams, row: int, mask) -> dict[Action, float]:
    belief = streams.belief
    return {action: y for action, y in zip(belief.actions, belief.mean[row].tolist(), strict=True) if action in mask}


def _stakes(streams: Streams, log_times):
    """What a share of each stream's time is worth. Where jobs do not say how often they call, all count alike."""
    if (streams.calls == 1).all():
        return np.ones(len(log_times))
    stakes = streams.calls * np.exp(log_times - log_times.max())
    return stakes / stakes.mean() + 1e-6


def _danger(excesses: list[float]) -> float:
    """The cost to expect of an action that was a disaster wherever it ran, which no normal belief would foresee."""
    least = min(excesses, default=0)
    return math.expm1(least) * (1 - 0.5 ** len(excesses)) if least > ABSURD else 0.0

"""On decisions, which actions are worth trying, and where: what a trial may save in future, against its cost now."""

import math
from collections.abc import Container

import numpy as np

from nccl_tuner.learning.arrays import Array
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
LEAST_STAKE = 1e-6
WITNESS_COST = 0.3  # Added to each cost, so that a near twin of the leader is not chosen for being free.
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
        believed = zip(streams.belief.actions, streams.belief.mean[stream.row].tolist(), strict=True)
        present = {action: y for action, y in believed if action in stream.mask}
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
    """All that is running has slowed. This is the run that would best show, for its cost, whether the other actions
    have too: one that was measured before, and has little in common with those that are running."""
    belief = streams.belief
    believed = np.where(streams.offered, belief.mean[streams.rows], np.inf)
    leaders = believed.argmin(axis=1)
    each = np.arange(len(leaders))

    # By [stream, action, family], the chance that the action belongs to it.
    members = np.tile(belief.families.T, (len(leaders), 1, 1))
    members[:, 0] = belief.twins[streams.rows] @ belief.families.T
    running = members[each, leaders].mean(axis=0)
    telling = members @ (1 - running)

    measured = [[action in stream.site.present.cells for action in belief.actions] for stream in streams.each]
    cost = np.expm1((believed - believed[each, leaders, None]).clip(max=LARGEST_GAP))
    merit = streams.offered * measured * telling**2 / (cost + WITNESS_COST)
    merit[each, leaders] = 0
    if not merit.any():
        return None
    stream, column = divmod(int(merit.argmax()), len(belief.actions))
    return Trial(streams.each[stream].site.size_bytes, belief.actions[column])


def _stakes(streams: Streams, log_times: Array) -> Array:
    """What a share of each stream's time is worth. Where jobs do not say how often they call, all count alike."""
    if (streams.calls == 1).all():
        return np.ones(len(log_times))
    times = streams.calls * np.exp(log_times - log_times.max())
    stakes: Array = (times / times.mean()).clip(LEAST_STAKE)
    return stakes


def _danger(excesses: list[float]) -> float:
    """The cost to expect of an action that was a disaster wherever it ran, which no normal belief would foresee."""
    least = min(excesses, default=0)
    return math.expm1(least) * (1 - 0.5 ** len(excesses)) if least > ABSURD else 0.0

"""What another way of choosing would have earned on logged decisions, from those on which it agrees with the log.

Within each bucket, with y the time, less its trend with size, and w = π(a) ÷ the logged probability of a:

    self-normalised:  Σ w·y ÷ Σ w
    doubly robust:    mean of  Σₐ π(a)·q(a) + w·(y − q(a)),  where q is each action's mean y

Buckets are then weighted by their share of the logged time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nccl_tuner.context import locate
from nccl_tuner.learning import policies
from nccl_tuner.learning.evidence.appraisal import Gain
from nccl_tuner.learning.evidence.bucket import STEEPEST, moved
from nccl_tuner.learning.policies import Policy, PolicySettings
from nccl_tuner.vocabulary import ACTIONS, Action
from nccl_tuner_offline.intervals import student_95
from nccl_tuner_offline.logged import Logged
from nccl_tuner_offline.measurements import Measurement, Shape, label
from nccl_tuner_offline.units import size

LEAST_SAMPLES = 10.0
MOST_UNSEEN = 0.02  # Of the target's choices, the share that may be of actions that the log never ran.
MOST_LEFT_OUT = 0.01  # Of the logged time.
UNSEEN_STALLS = 3 * 5.0**2  # A log with no stall cannot rule out three. These are their squares, at six usual times.


def as_measurements(log: Iterable[Logged]) -> list[Measurement]:
    """The rewards, each moved to its bucket's power of two."""
    measurements = []
    for _, shape, (context, action, _), time_us in log:
        if time_us:
            power = 2 ** locate(context.size_bytes)[0]
            time_us = moved(time_us, power / context.size_bytes)
            measurements.append(Measurement("log", shape, power, label(*action.split("/")), "", time_us))
    return measurements


Target = Callable[[Logged], Sequence[float]]
"""The chance of each action in the entry's mask. It is called once for each entry, in order."""


def fixed(choose: Callable[[Logged], Action]) -> Target:
    """Where the action was not allowed it runs `default`, as the plugin would."""

    def target(entry: Logged) -> list[float]:
        mask, action = entry.choice.context.mask, choose(entry)
        return [float(allowed is (action if action in mask else Action.DEFAULT)) for allowed in mask]

    return target


def learning(settings: PolicySettings) -> Target:
    """A policy that has seen the log up to each entry. It is spared its own exploring where the log explored."""
    tuners: dict[str, Policy] = defaultdict(lambda: policies.create(settings))

    def target(entry: Logged) -> Sequence[float]:
        policy = tuners[entry.workload]
        probabilities = list(policy.probabilities(entry.choice.context))
        policy.record(entry.choice)
        policy.learn(entry.choice, entry.time_us)
        return probabilities

    return target


@dataclass
class Evaluation:
    """Each gain is the logged time ÷ the target's − 1. Both are None if the log cannot tell."""

    self_normalised: Gain | None
    doubly_robust: Gain | None
    effective_samples: float
    rewards: int
    reasons: list[str]
    """Why the log cannot tell, or for which minor sizes it cannot."""


@dataclass
class Stratum:
    """The rewarded decisions of one workload, collective and bucket."""

    rows: list[tuple[float, float, int, float]] = field(default_factory=list)
    """The log of the size, the log of the time, the action's number and w."""
    wanted: list[float] = field(default_factory=lambda: [0.0] * len(ACTIONS))
    """Σ π(a)."""


class Estimate(NamedTuple):
    """`ratios` are the target's time ÷ the logged, by each estimator. `leverage` scales one sample's variance."""

    time_us: float
    samples: float
    ratios: tuple[float, float]
    variances: tuple[float, float]
    leverage: float
    squares: float
    freedom: int
    flaw: str | None


def evaluate(log: Iterable[Logged], target: Target) -> Evaluation:
    strata: dict[tuple[str, Shape, int], Stratum] = defaultdict(Stratum)
    for entry in log:
        (context, action, logged), probabilities = entry.choice, target(entry)
        if entry.time_us:
            bucket, x = locate(context.size_bytes)
            stratum = strata[entry.workload, entry.shape, bucket]
            weight = probabilities[context.mask.index(action)] / logged
            stratum.rows.append((x, math.log(entry.time_us), action.number, weight))
            for allowed, probability in zip(context.mask, probabilities, strict=True):
                stratum.wanted[allowed.number] += probability
    if not strata:
        return Evaluation(None, None, 0, 0, ["no decision in the log has a measured reward"])

    estimates = {key: _estimate(stratum) for key, stratum in strata.items()}
    rewards, samples = sum(len(s.rows) for s in strata.values()), sum(e.samples for e in estimates.values())
    costliest = sorted(estimates.items(), key=lambda item: -item[1].time_us)
    reasons = [f"{shape.collective} near {size(2**bucket)}: {e.flaw}" for (_, shape, bucket), e in costliest if e.flaw]
    sound = [estimate for estimate in estimates.values() if not estimate.flaw]
    if (covered := sum(e.time_us for e in sound)) < (1 - MOST_LEFT_OUT) * sum(e.time_us for e in estimates.values()):
        return Evaluation(None, None, samples, rewards, reasons)

    # A few samples may hold no stall and look too steady, so the whole log's scatter, with some more, is a floor.
    squares = sum(e.squares for e in estimates.values()) + UNSEEN_STALLS
    scatter = squares / max(sum(e.freedom for e in estimates.values()), 1)
    shares = np.array([estimate.time_us for estimate in sound]) / covered
    ratios = (shares @ np.array([estimate.ratios for estimate in sound])).clip(1e-9)
    variances = shares**2 @ np.array([np.maximum(e.variances, scatter * e.leverage) for e in sound])
    margins = student_95(int(1 / (shares**2 @ [1 / e.samples for e in sound])) - 1) * np.sqrt(variances) / ratios
    first, second = (Gain(*(np.exp([0, -m, m]) / r - 1).tolist()) for r, m in zip(ratios, margins, strict=True))
    return Evaluation(first, second, samples, rewards, reasons)


def _estimate(stratum: Stratum) -> Estimate:
    x, y, numbers, w = np.array(stratum.rows).T
    action, n, time_us = numbers.astype(int), len(y), float(np.exp(y).sum())
    runs, wanted = np.bincount(action, minlength=len(ACTIONS)), np.array(stratum.wanted) / n
    samples = float(w.sum() ** 2 / (w @ w)) if w @ w else 0.0

    dx = x - (np.bincount(action, x, len(ACTIONS)) / runs.clip(1))[action]
    y = np.exp(y - x * np.clip(dx @ y / (dx @ dx), 0, STEEPEST) if dx @ dx > 1e-9 else y)
    y /= y.mean()
    q = np.where(runs, np.bincount(action, y, len(ACTIONS)) / runs.clip(1), 1)
    residual, freedom = y - q[action], int(n - np.count_nonzero(runs))
    squares = float(((residual / q[action]) ** 2).sum())

    flaw = None
    if wanted[runs == 0].sum() > MOST_UNSEEN:
        flaw = f"the log never ran {ACTIONS[np.where(runs, 0, wanted).argmax()]}"
    elif not 0.5 < w.mean() < 2:
        flaw = f"the log seldom chose as the target does (importance weights average {w.mean():.2g}, not 1)"
    elif samples < LEAST_SAMPLES:
        flaw = f"only {samples:.1f} effective samples"
    if flaw:
        return Estimate(time_us, samples, (0, 0), (0, 0), 0, squares, freedom, flaw)

    normalised, robust = w @ y / w.sum(), wanted @ q + w @ residual / n
    variances = ((w * (y - normalised)) ** 2).sum() / w.sum() ** 2, ((w * residual) ** 2).sum() / w.sum() ** 2
    return Estimate(time_us, samples, (normalised, robust), variances, normalised**2 / samples, squares, freedom, None)

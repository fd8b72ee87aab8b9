"""What another way of choosing would have earned on logged decisions, from those on which it agrees with the log.

Within each bucket, with y the time, less its trend with size, and w = π(a) ÷ the logged probability of a:

    self-normalised:  Σ w·y ÷ Σ w
    doubly robust:    mean of  Σₐ π(a)·q(a) + w·(y − q(a)),  where q is each action's mean y

Each decision counts by its `calls`, and buckets are then weighted by their share of the logged time. Probes are left
out: they never ran on the job's own data.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nccl_tuner.context import locate, moved
from nccl_tuner.learning import policies
from nccl_tuner.learning.arrays import Array
from nccl_tuner.learning.evidence.cell import STEEPEST
from nccl_tuner.learning.evidence.gains import Gain
from nccl_tuner.learning.observations import Observation
from nccl_tuner.learning.policies import Policy, PolicySettings
from nccl_tuner.vocabulary import ACTIONS, Action
from nccl_tuner_offline.intervals import student_95
from nccl_tuner_offline.logged import Logged
from nccl_tuner_offline.measurements import Measurement, Shape, label
from nccl_tuner_offline.units import size

LEAST_SAMPLES = 10.0
MOST_UNSEEN = 0.02  # Of the target's choices, the share that may be of actions that the log never ran.
MOST_LEFT_OUT = 0.01  # Of the logged time.
MOST_WEIGHT_BIAS = 2  # The factor by which the mean of w may miss 1, which is its expectation.
UNSEEN_STALLS = 3 * 5.0**2  # A log with no stall cannot rule out three. These are their squares, at six usual times.
ONLY_PROBES = "the log has only probes, and what a job on plans really ran is not logged"
_NEARLY_ZERO = 1e-9

Target = Callable[[Logged], Sequence[float]]
"""The chance of each action in the entry's mask. It is called once for each entry, in order."""


def fixed(choose: Callable[[Logged], Action]) -> Target:
    """Where the action was not allowed it runs `default`, as the plugin would."""

    def target(entry: Logged) -> list[float]:
        mask = entry.choice.context.mask
        action = choose(entry)
        if action not in mask:
            action = Action.DEFAULT
        return [1.0 if allowed is action else 0.0 for allowed in mask]

    return target


def learning(settings: PolicySettings) -> Target:
    """A policy that has seen the log up to each entry. It is spared its own exploring where the log explored."""
    by_workload: dict[str, Policy] = defaultdict(lambda: policies.create(settings))

    def target(entry: Logged) -> Sequence[float]:
        policy = by_workload[entry.workload]
        policy.refresh()
        probabilities = list(policy.probabilities(entry.choice.context))
        policy.record([entry.choice])
        if entry.time_us:
            policy.learn([Observation(entry.choice, entry.time_us)])
        return probabilities

    return target


def as_measurements(log: Iterable[Logged]) -> list[Measurement]:
    """The times of decisions and of both sides of probes, each moved to its bucket's power of two."""
    measurements = []
    for entry in log:
        if not entry.time_us:
            continue
        size_bytes = entry.choice.context.size_bytes
        bucket, _ = locate(size_bytes)
        bucket_bytes = 2**bucket
        times_us = {Action.DEFAULT: entry.default_us, entry.choice.action: entry.time_us}
        for action, time_us in times_us.items():
            if time_us:
                forced = label(*action.split("/"))
                moved_us = moved(time_us, bucket_bytes / size_bytes)
                measurements.append(Measurement("log", entry.shape, bucket_bytes, forced, run="", time_us=moved_us))
    return measurements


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
class _Stratum:
    """The rewarded decisions of one workload, shape and bucket. The first five lists have an item for each."""

    name: str
    log_sizes: list[float] = field(default_factory=list)
    log_times: list[float] = field(default_factory=list)
    action_numbers: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    calls: list[int] = field(default_factory=list)
    wanted: list[float] = field(default_factory=lambda: [0.0] * len(ACTIONS))
    """Σ calls · π(a), by the action's number."""


class _ByEstimator(NamedTuple):
    self_normalised: float = 0
    doubly_robust: float = 0


@dataclass
class _StratumEstimate:
    name: str
    logged_us: float
    samples: float
    """Effective samples: (Σ w)² ÷ Σ w²."""
    squares: float
    """Σ (y ÷ q − 1)², with `freedom` degrees of freedom."""
    freedom: int
    flaw: str | None
    """Why the log cannot tell here. If so, the fields below stay at 0."""
    ratios: _ByEstimator = field(default_factory=_ByEstimator)
    """The target's time ÷ the logged."""
    variances: _ByEstimator = field(default_factory=_ByEstimator)
    leverage: float = 0
    """A ratio's variance ÷ one sample's."""


def evaluate(log: Iterable[Logged], target: Target) -> Evaluation:
    entries = list(log)
    decisions = [entry for entry in entries if not entry.choice.probe]
    if entries and not decisions:
        return Evaluation(None, None, 0, 0, [ONLY_PROBES])
    strata = _stratify(decisions, target)
    if not strata:
        return Evaluation(None, None, 0, 0, ["no decision in the log has a measured reward"])

    estimates = [_estimate(stratum) for stratum in strata]
    rewards = sum(len(stratum.weights) for stratum in strata)
    samples = sum(estimate.samples for estimate in estimates)
    costliest_first = sorted(estimates, key=lambda estimate: -estimate.logged_us)
    reasons = [f"{estimate.name}: {estimate.flaw}" for estimate in costliest_first if estimate.flaw]

    sound = [estimate for estimate in estimates if not estimate.flaw]
    if _logged_us(sound) < (1 - MOST_LEFT_OUT) * _logged_us(estimates):
        return Evaluation(None, None, samples, rewards, reasons)

    self_normalised, doubly_robust = _gains(sound, _scatter(estimates))
    return Evaluation(self_normalised, doubly_robust, samples, rewards, reasons)


def _stratify(log: Iterable[Logged], target: Target) -> list[_Stratum]:
    strata: dict[tuple[str, Shape, int], _Stratum] = {}
    for entry in log:
        probabilities = target(entry)
        if not entry.time_us:
            continue
        choice = entry.choice
        mask = choice.context.mask
        bucket, log_size = locate(choice.context.size_bytes)
        key = (entry.workload, entry.shape, bucket)
        if key not in strata:
            strata[key] = _Stratum(f"{entry.shape.collective} near {size(2**bucket)}")

        stratum = strata[key]
        stratum.log_sizes.append(log_size)
        stratum.log_times.append(math.log(entry.time_us))
        stratum.action_numbers.append(choice.action.number)
        stratum.weights.append(probabilities[mask.index(choice.action)] / choice.probability)
        stratum.calls.append(choice.context.calls)
        for allowed, probability in zip(mask, probabilities, strict=True):
            stratum.wanted[allowed.number] += choice.context.calls * probability
    return list(strata.values())


def _estimate(stratum: _Stratum) -> _StratumEstimate:
    """`y`, `w` and `q` are those of the equations above, with y scaled to a mean of 1."""
    log_sizes = np.array(stratum.log_sizes)
    log_times = np.array(stratum.log_times)
    calls = np.array(stratum.calls, float)
    w = np.array(stratum.weights) * calls / calls.mean()
    actions = np.array(stratum.action_numbers)
    count = len(actions)
    runs = np.bincount(actions, minlength=len(ACTIONS))
    wanted = np.array(stratum.wanted) / calls.sum()
    samples = float(w.sum() ** 2 / (w @ w)) if w @ w else 0.0

    y = np.exp(log_times - log_sizes * _slope(log_sizes, log_times, actions))
    y /= np.average(y, weights=calls)
    q = np.where(runs, _means_by_action(y, actions), 1)
    residuals = y - q[actions]

    estimate = _StratumEstimate(
        name=stratum.name,
        logged_us=float(calls @ np.exp(log_times)),
        samples=samples,
        squares=float(((residuals / q[actions]) ** 2).sum()),
        freedom=int(count - np.count_nonzero(runs)),
        flaw=_flaw(runs, wanted, w.mean(), samples),
    )
    if estimate.flaw:
        return estimate

    self_normalised = w @ y / w.sum()
    doubly_robust = wanted @ q + w @ residuals / count
    estimate.ratios = _ByEstimator(self_normalised, doubly_robust)
    estimate.variances = _ByEstimator(_variance(w, y - self_normalised), _variance(w, residuals))
    estimate.leverage = self_normalised**2 / samples
    return estimate


def _slope(log_sizes: Array, log_times: Array, actions: NDArray[np.int_]) -> float:
    """Of log time against log size, within each action, so that the actions' own differences do not bend it."""
    offsets = log_sizes - _means_by_action(log_sizes, actions)[actions]
    spread = offsets @ offsets
    if spread <= _NEARLY_ZERO:
        return 0.0
    return float(np.clip(offsets @ log_times / spread, 0, STEEPEST))


def _means_by_action(values: Array, actions: NDArray[np.int_]) -> Array:
    """By the action's number. It is 0 for one that never ran."""
    sums = np.bincount(actions, values, len(ACTIONS))
    runs = np.bincount(actions, minlength=len(ACTIONS))
    means: Array = sums / runs.clip(1)
    return means


def _variance(w: Array, errors: Array) -> float:
    """Of a weighted mean."""
    return float(((w * errors) ** 2).sum() / w.sum() ** 2)


def _flaw(runs: NDArray[np.intp], wanted: Array, mean_weight: float, samples: float) -> str | None:
    if wanted[runs == 0].sum() > MOST_UNSEEN:
        most_missed = ACTIONS[np.where(runs, 0, wanted).argmax()]
        return f"the log never ran {most_missed}"
    if not 1 / MOST_WEIGHT_BIAS < mean_weight < MOST_WEIGHT_BIAS:
        return f"the log seldom chose as the target does (importance weights average {mean_weight:.2g}, not 1)"
    if samples < LEAST_SAMPLES:
        return f"only {samples:.1f} effective samples"
    return None


def _logged_us(estimates: Iterable[_StratumEstimate]) -> float:
    return sum(estimate.logged_us for estimate in estimates)


def _scatter(estimates: Sequence[_StratumEstimate]) -> float:
    """One sample's relative variance over the whole log, with the stalls that the log may have missed."""
    squares = sum(estimate.squares for estimate in estimates) + UNSEEN_STALLS
    freedom = sum(estimate.freedom for estimate in estimates)
    return squares / max(freedom, 1)


def _gains(estimates: Sequence[_StratumEstimate], scatter: float) -> list[Gain]:
    """One for each estimator, over all of these strata."""
    shares = np.array([estimate.logged_us for estimate in estimates]) / _logged_us(estimates)
    ratios = (shares @ np.array([estimate.ratios for estimate in estimates])).clip(_NEARLY_ZERO)

    # A few samples may hold no stall and look too steady, so the whole log's scatter is a floor.
    floored = [np.maximum(estimate.variances, scatter * estimate.leverage) for estimate in estimates]
    variances = shares**2 @ np.array(floored)
    samples = 1 / (shares**2 @ [1 / estimate.samples for estimate in estimates])
    log_margins = student_95(int(samples) - 1) * np.sqrt(variances) / ratios

    gains = []
    for ratio, log_margin in zip(ratios, log_margins, strict=True):
        middle, low, high = (np.exp([0, -log_margin, log_margin]) / ratio - 1).tolist()
        gains.append(Gain(middle, low, high))
    return gains

"""The critic: a belief about every action's log time at every size, from the few that were measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nccl_tuner.learning.arrays import Array, Flags
from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.learning.evidence.site import Regime, Site
from nccl_tuner.learning.policies.default import prior
from nccl_tuner.vocabulary import ACTIONS, Action

DOUBT = 0.12  # A lone sample may be a stall: its deviation grows by this share of its distance from the best.
FIRST_DOUBT = 0.2  # All else is judged against `default`, so its very first sample needs a second.
TRUST = 3.0  # How many measured cells the prior's scale is worth.
SURPRISES = (0.5, 4.0)  # The bounds on the factor by which the measurements rescale the prior's variance.
FAR = 1.5  # Beyond this distance in log time, a slow action says little more about its relatives.
TWIN = 0.045  # How far `default`'s log time may be from that of the pair which it runs.
UNLISTED = 0.5  # The likelihood that it runs a pair which the job does not allow.


class Reading(NamedTuple):
    """One measured cell, as the critic sees it."""

    cell: int
    """Its place in the belief, by site and then action."""
    former: bool
    y: float
    """Over the site's floor."""
    variance: float


@dataclass(frozen=True)
class Belief:
    """Log times: `mean` is indexed by [site, action], and `covariance` by two such pairs."""

    sites: Sequence[Site]
    actions: tuple[Action, ...]
    mean: Array
    covariance: Array
    excesses: dict[Action, list[float]]
    """Each action's measured log times over the best of their sites, with none shrunk by `FAR`."""
    former_mean: Array | None = None
    """The mean as the former regime alone would have it, if there is one."""

    @cached_property
    def tried(self) -> Flags:
        """Which actions have run at any size. No other may lead, however good its relatives are."""
        return np.array([bool(self.excesses[action]) or action is Action.DEFAULT for action in self.actions])

    @cached_property
    def positions(self) -> Array:
        return _positions(self.sites)

    @cached_property
    def families(self) -> Array:
        """A row for each algorithm and each protocol, with 1 for the actions that use it."""
        parts = [(action.algorithm, action.protocol) for action in self.actions]
        names = dict.fromkeys(name for pair in parts for name in pair if name)
        return np.array([[name in pair for pair in parts] for name in names], dtype=float).reshape(-1, len(parts))

    def variance_from_default(self) -> Array:
        """By [site, action], of the action's log time less that of `default`."""
        rows = np.arange(len(self.sites))
        own = self.covariance[rows, :, rows, :]
        variance: Array = own.diagonal(axis1=1, axis2=2) - 2 * own[:, 0] + own[:, :1, 0]
        return variance.clip(0)

    @cached_property
    def twins(self) -> Array:
        """By [site, action], the chance that `default` runs that pair, as far as their times show it."""
        variance = self.variance_from_default() + TWIN**2
        likelihood: Array = np.exp(-((self.mean - self.mean[:, :1]) ** 2) / variance / 2) / np.sqrt(variance)
        likelihood[:, 0] = 0
        likelihood /= likelihood.sum(axis=1, keepdims=True) + UNLISTED
        return likelihood


def actions_at(sites: Sequence[Site]) -> tuple[Action, ...]:
    known = {Action.DEFAULT}
    for site in sites:
        known.update(site.present.cells, site.former.cells, *(demand.mask for demand in site.demands))
    return tuple(action for action in ACTIONS if action in known)


def believe(series: Series, sites: Sequence[Site]) -> Belief:
    """Condition the prior on the cells of both regimes: μ = m + K C⁻¹ (y − m), Σ = K₀ − K C⁻¹ Kᵀ."""
    actions = actions_at(sites)
    survey = _Survey(series, sites, actions)
    positions = _positions(sites)
    floors = np.array([survey.floors.get(row, 0.0) for row in range(len(sites))])
    knee = prior.knee({float(positions[row]): floor for row, floor in survey.floors.items()})
    mean, covariance = prior.level(positions, knee, actions)

    def conditioned(readings: Sequence[Reading], step: Array | None = None) -> Belief:
        new_mean, new_covariance = _condition(mean, covariance, step, readings, len(survey.floors))
        shape = (len(sites), len(actions))
        new_mean = new_mean.reshape(shape) + floors[:, None]
        return Belief(sites, actions, new_mean, new_covariance.reshape(shape + shape), survey.excesses)

    former = [reading for reading in survey.readings if reading.former]
    if former:
        # The prior belongs to the former regime, and the present one lies a step away from it.
        before = conditioned(former)
        step = prior.change(positions, actions, before.twins, series.shift)
        unanchored = np.diag([float(site.present.relative or site.former.relative) for site in sites])
        belief = conditioned(survey.readings, step + np.kron(unanchored, np.ones((len(actions), len(actions)))))
        belief = replace(belief, former_mean=before.mean)
    else:
        belief = conditioned(survey.readings)

    for action, stalls in series.stalls.items():
        if stalls.count > 1 and action in actions:
            belief.mean[:, actions.index(action)] += [series.stall_penalty(site, action) for site in sites]
    return belief


def expected_improvement(gap: Array, variance: Array) -> Array:
    """E[max(0, X − gap)] for X with mean 0 and Student's t distribution of 4 degrees of freedom.

    Its heavy tails forgive a prior that is too sure, so that no action is written off for good.
    """
    square = gap * gap + variance
    improvement: Array = (square / np.sqrt(square + variance + 1e-18) - gap) / 2
    return improvement


class _Survey:
    """Turns the cells of both regimes into readings."""

    def __init__(self, series: Series, sites: Sequence[Site], actions: tuple[Action, ...]) -> None:
        self.readings: list[Reading] = []
        self.floors: dict[int, float] = {}
        """By row: the best log time of the site's earliest regime."""
        self.excesses: dict[Action, list[float]] = {action: [] for action in actions}
        self._series = series
        self._columns = {action: column for column, action in enumerate(actions)}
        self._hopes = {(wild.site, wild.action): -wild.shift for wild in series.held if wild.shift < 0}
        defaults = (site.present.cells.get(Action.DEFAULT) for site in sites)
        self._default_runs = sum(cell.runs for cell in defaults if cell)
        for row, site in enumerate(sites):
            for regime in (site.former, site.present):
                if regime.cells:
                    self._read(row, site, regime)

    def _read(self, row: int, site: Site, regime: Regime) -> None:
        estimates = self._series.estimates(site, regime)
        best = min(estimates.values()).mean
        floor = self.floors.setdefault(row, best)
        is_former = regime is site.former
        for action, estimate in estimates.items():
            excess = estimate.mean - best
            self.excesses[action].append(excess)
            doubt = 0.0 if regime.relative else DOUBT * excess / regime.cells[action].runs ** 2
            if action is Action.DEFAULT and self._default_runs == 1:
                doubt += FIRST_DOUBT
            if self._hopes and not is_former:
                doubt += min(self._hopes.get((site.size_bytes, action), 0), excess)
            if excess > FAR:
                excess = FAR + math.log1p(excess - FAR)
            cell = row * len(self._columns) + self._columns[action]
            variance = estimate.variance + doubt**2
            if not is_former:
                variance += self._series.level.staleness(regime.cells[action].level)
            self.readings.append(Reading(cell, is_former, best - floor + excess, variance))


def _positions(sites: Sequence[Site]) -> Array:
    return np.array([math.log2(site.size_bytes) + site.x / math.log(2) for site in sites])


def _condition(
    mean: Array, covariance: Array, step: Array | None, readings: Sequence[Reading], levels: int
) -> tuple[Array, Array]:
    """`levels` is how many of the readings only fix their site's free constant."""
    if not readings:
        return mean, covariance
    seen, former, ys, variances = map(np.array, zip(*readings, strict=True))
    cross = covariance[seen]
    gram = cross[:, seen]
    if step is not None:
        stepped = step[seen] * ~former[:, None]
        gram += stepped[:, seen] * ~former
        cross += stepped
        covariance = covariance + step
    precision = np.linalg.inv(gram + np.diag(variances))
    residuals = ys - mean[seen]
    gain = precision @ cross
    # As in a Student's t process: a cluster that has defied the prior so far is expected to do so again.
    surprise = (TRUST + residuals @ precision @ residuals) / (TRUST + max(len(seen) - levels, 0))
    least, most = SURPRISES
    return mean + residuals @ gain, (covariance - cross.T @ gain) * min(max(surprise, least), most)

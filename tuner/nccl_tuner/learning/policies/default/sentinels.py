"""On plans, real collectives are not timed. These are the cheap probes that are repeated to notice a change.

Checking every T rounds at cost c, for a change that comes with chance h a round and then costs G a round, loses
c/T + h·G·T/2, which is least at T = √(2c / hG).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nccl_tuner.learning.arrays import Array
from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.learning.policies.default.market import Market
from nccl_tuner.learning.policies.default.streams import Trial
from nccl_tuner.vocabulary import Action

CHANGE_ROUNDS = 2500.0  # A given algorithm or protocol is expected to slow within this many rounds, plus the age,
SLOWDOWN = 0.7  # by this much log time.
RECOVERY_ROUNDS = 200.0  # And a change to be undone within this many, plus its age.
VISIBLE = 0.25  # The least difference in log time between two regimes that one probe shows.
REACH_OCTAVES = 300.0  # A change shows at other sizes with a chance that fades over this distance.
BOTH_SLOW = 0.5  # What it is worth to see both of a probe's times rise, since a witness must then say why.
MOST_SENTINELS = 4
AUDIT_SHARE = 1e-4  # Of a size's time, what checking its own `run` may cost.
MINOR_SHARE = 0.05  # A size with less of the job's time than this
MINOR_RARITY = 5.0  # is checked this many times more rarely.
RUNS_PER_STALL = 15.0  # An action that has stalled more often than this is a suspect,
SUSPECT_SHARE = 0.005  # and is probed at the size where that costs nearest to this share of a round.
YOUNG_ROUNDS = 40.0  # So that a settled job logs little, checks grow rarer once the timings have held this long:
AGE_PER_CHECK = 12.0  # one round further apart for each this many more,
LONGEST_FLOOR = 120.0  # up to this many.


class Sentinel(NamedTuple):
    site: int
    action: Action
    interval: float
    """In rounds."""


class Threat(NamedTuple):
    """One way in which the timings may change."""

    harms_us: Array
    """h·G, for each stream."""
    seen: Array
    """For each offer, the chance that a probe of it would show the change, if that reaches its size."""


def choose(market: Market) -> list[Sentinel]:
    """The best value first. Each is credited only with the harm that those before it would miss."""
    streams = market.streams
    threats = [*_slowdowns(market), *_recovery(market)]
    if not threats:
        return []
    unwatched_us = np.array([threat.harms_us for threat in threats])
    seen = np.array([threat.seen for threat in threats]) * market.forced
    positions = streams.belief.positions
    reach = np.exp(-np.abs(positions[streams.rows, None] - positions[market.row]) / REACH_OCTAVES)
    floor = _least_interval(streams.series)

    chosen = []
    for _ in range(MOST_SENTINELS):
        worth_us = ((unwatched_us @ reach) * seen).sum(axis=0)
        best = int((worth_us / market.costs_us).argmax())
        if worth_us[best] <= 0:
            break
        trial = market.trials[best]
        interval = math.sqrt(2 * market.costs_us[best] / worth_us[best])
        chosen.append(Sentinel(trial.site, trial.action, max(interval, floor)))
        unwatched_us *= 1 - np.outer(seen[:, best], reach[:, best])
        seen[:, best] = 0
    return chosen


def audits(market: Market) -> Iterator[Sentinel]:
    """A change may hit one size alone, so each forced action that runs is also checked where it runs."""
    floor = _least_interval(market.streams.series)
    for offer in market.leaders():
        stake_us = market.stakes_us[offer]
        rarest = floor if stake_us > MINOR_SHARE * market.round_us else MINOR_RARITY * floor
        interval = max(market.costs_us[offer] / (AUDIT_SHARE * stake_us), rarest)
        yield Sentinel(market.trials[offer].site, market.trials[offer].action, float(interval))


def suspects(market: Market) -> Iterator[Trial]:
    """A running action that has stalled is probed in every round, until it is clear whether stalls follow it."""
    series = market.streams.series
    affordable_us = SUSPECT_SHARE * market.round_us
    for action in dict.fromkeys(market.trials[offer].action for offer in market.leaders()):
        stalls = series.stalls.get(action)
        if stalls and stalls.runs < RUNS_PER_STALL * stalls.count:
            offers = [offer for offer, trial in enumerate(market.trials) if trial.action is action]
            yield market.trials[min(offers, key=lambda offer: abs(math.log(market.costs_us[offer] / affordable_us)))]


def witness(market: Market, site: int) -> Trial | None:
    """The time of `default` has moved at this site. This probe would best show whether other actions' have too."""
    belief = market.streams.belief
    kinship = sum(np.outer(members, members) for members in belief.families)
    related = (belief.twins @ kinship)[market.row, market.column]
    here = [offer for offer, trial in enumerate(market.trials) if trial.site == site and market.forced[offer]]
    timed = [offer for offer in here if market.timed[offer]]
    if not timed:
        return None
    return market.trials[min(timed, key=lambda offer: (related[offer] + 0.2) * market.costs_us[offer])]


def _least_interval(series: Series) -> float:
    return min((series.now - series.changed - YOUNG_ROUNDS) / AGE_PER_CHECK, LONGEST_FLOOR)


def _slowdowns(market: Market) -> Iterator[Threat]:
    streams = market.streams
    belief = streams.belief
    hazard = 1 / (CHANGE_ROUNDS + streams.series.now - streams.series.changed)
    for members in belief.families:
        # By [site, action], the chance of being hit.
        hit = np.tile(members, (len(belief.sites), 1))
        hit[:, 0] = belief.twins @ members
        own = hit[market.row, market.column]
        of_default = hit[market.row, 0]
        one = own + of_default - 2 * own * of_default
        yield Threat(hazard * _harms_us(market, belief.mean + SLOWDOWN * hit), one + BOTH_SLOW * own * of_default)


def _recovery(market: Market) -> Iterator[Threat]:
    streams = market.streams
    series = streams.series
    belief = streams.belief
    if series.returned or not series.changes or belief.former_mean is None:
        return
    step = belief.mean - belief.former_mean
    moved = np.abs(step - step[:, :1])[market.row, market.column] > VISIBLE
    measured = [trial.action in series.sites[trial.site].former.cells for trial in market.trials]
    hazard = 1 / (RECOVERY_ROUNDS + series.now - series.changed)
    yield Threat(hazard * _harms_us(market, belief.former_mean), (moved & measured).astype(float))


def _harms_us(market: Market, log_times: Array) -> Array:
    """What each stream would lose in a round by keeping to its `run`, if these were the times."""
    streams = market.streams
    firsts = ~market.forced  # Each stream's first offer.
    best = np.where(streams.offered, log_times[streams.rows], np.inf).min(axis=1)
    behind = log_times[streams.rows, market.run[firsts]] - best
    harms_us: Array = market.stakes_us[firsts] * np.expm1(behind.clip(0, 2))
    return harms_us

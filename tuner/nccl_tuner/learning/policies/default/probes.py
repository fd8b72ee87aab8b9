"""On plans, which probes repay their cost: those that may find a faster action, and those that may notice a change."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nccl_tuner.learning.arrays import Array
from nccl_tuner.learning.evidence.gains import default_us
from nccl_tuner.learning.observations import PROBE_CALLS
from nccl_tuner.learning.policies.default import prior
from nccl_tuner.learning.policies.default.critic import FAR, expected_improvement
from nccl_tuner.learning.policies.default.streams import Streams, Trial
from nccl_tuner.vocabulary import Action

OVERHEAD_US = 100.0  # What any probe costs besides its calls: lining up the ranks, and a row in the log.
LEAST_COST_SHARE = 1e-5  # And no probe counts as less than this share of a round, or ties would be probed for ever.
HASTE = 3.0  # A probe cannot wait for the others' results if it is expected to repay itself in this many rounds.
PATIENT = 0.7  # One that can wait goes now only if this share of its value is left once the others are known.
UNPROBED = 0.8  # What news of an action is worth at a site where it must still be probed before it can run.
THRIFT = 1.0
TWIN_DISCOUNT = 0.5
CONFIDENCE = 1.0
FIRST_HORIZON = 15.0
HORIZON_GROWTH = 0.2
MOST_PROBES = 48
REPEATS = 4.0
MOST_REPEATS = 3
RISK = 1.0
CHANGE_GROWTH = 1.0
MOST_RIVALS = 64  # Only the cells with the most to gain are weighed.
LONGEST_LOG_RATIO = 8.0

CHANGE_ROUNDS = 500.0
RECOVERY_ROUNDS = 100.0  # A change is expected within this many rounds, plus the present regime's age.
CHANGE_SHIFT = 0.7
MOST_SENTINELS = 5
AGE_PER_CHECK = 25.0  # Checks are at least the regime's age ÷ this apart,
LONGEST_FLOOR = 120.0  # or this many rounds.


class Sentinel(NamedTuple):
    """A probe that is repeated to notice a change."""

    site: int
    action: Action
    interval: float
    """In rounds."""


class Lookahead:
    """What probes that are chosen one after another are expected to save, before any of their results is known.

    A rival is a cell that might displace its site's `run`. A probe of a beside `default` moves each rival's believed
    gap by a normal amount, whose variance is cov(gap, probe)² ÷ var(probe), given the probes that were chosen before.
    """

    def __init__(self, market: "Market", covariance: Array, runnable: Array, discount: float = 0.0) -> None:
        """`runnable` is what news of each cell is worth, as a share, before it has been probed itself."""
        flat = covariance.reshape(market.size, market.size)
        cells = market.cells
        by_probe = flat[:, cells] - flat[:, market.defaults]
        gap_variance = flat[cells, cells] - 2 * flat[cells, market.runs] + flat[market.runs, market.runs]
        hope = market.stakes * expected_improvement(market.gaps, gap_variance.clip(0)) * (cells != market.runs)
        rivals = np.argsort(-hope)[:MOST_RIVALS]
        rivals = rivals[hope[rivals] > 0]

        self._noise = market.noise
        self._between = by_probe[cells] - by_probe[market.defaults]
        self._first_variance = self._between.diagonal().clip(1e-12)
        self._cross = by_probe[cells[rivals]] - by_probe[market.runs[rivals]]
        self._gaps = market.gaps[rivals, None]
        self._stakes = (market.stakes * (1 - min(discount, 1) * market.twinned))[rivals]
        self._own = rivals[:, None] == np.arange(len(cells))
        self._runnable = runnable[rivals, None]
        self._moved = np.zeros((len(rivals), 1))

    def savings(self, repeats: float = 1) -> Array:
        """For each cell, what probing it next adds, in µs a round for each repeat."""
        moves = self._cross**2 / (self._between.diagonal() + self._noise / repeats)
        after = np.maximum(self._runnable, self._own) * expected_improvement(self._gaps, self._moved + moves)
        before = self._runnable * expected_improvement(self._gaps, self._moved)
        savings: Array = self._stakes @ (after - before) / repeats
        return savings

    def unexplained(self) -> Array:
        """For each cell, the share of its variance that the probes chosen so far will leave."""
        share: Array = self._between.diagonal() / self._first_variance
        return share

    def choose(self, probe: int) -> None:
        deviation = math.sqrt(max(self._between[probe, probe], 0) + self._noise[probe])
        gaps_move = self._cross[:, probe] / deviation
        probes_move = self._between[probe] / deviation
        self._moved += gaps_move[:, None] ** 2
        self._runnable = np.maximum(self._runnable, self._own[:, probe, None])
        self._cross -= gaps_move[:, None] * probes_move
        self._between -= probes_move[:, None] * probes_move


class Market:
    """Every action that is offered at each stream, in one row: what it stands to gain, and what a probe of it costs."""

    def __init__(self, streams: Streams, values: Array) -> None:
        """`values` are those by which each site's `run` is chosen, by [site, action]."""
        belief = streams.belief
        width = len(belief.actions)
        stream, column = np.nonzero(streams.offered)
        row = streams.rows[stream]
        run = np.where(streams.offered, values[streams.rows], -np.inf).argmax(axis=1)[stream]

        self.streams = streams
        self.size = belief.mean.size
        self.trials = [
            Trial(belief.sites[r].size_bytes, belief.actions[c])
            for r, c in zip(row.tolist(), column.tolist(), strict=True)
        ]
        # Places in the flattened belief.
        self.cells = row * width + column
        self.defaults = row * width
        self.runs = row * width + run

        untuned_us = np.array([default_us(streams.series, each.site) for each in streams.each])[stream]
        ratios = np.exp((belief.mean - belief.mean[:, :1]).clip(-LONGEST_LOG_RATIO, LONGEST_LOG_RATIO))
        self.gaps = belief.mean[row, column] - belief.mean[row, run]
        self.stakes = (streams.rates * streams.calls)[stream] * untuned_us * ratios[row, run]
        """The time that the cell's stream takes, in µs a round."""
        self.round_us = float(self.stakes[column == 0].sum())
        least_us = max(OVERHEAD_US, LEAST_COST_SHARE * self.round_us)
        expected = ratios * np.exp(RISK * belief.variance_from_default().clip(max=1) / 2)
        disasters = [max(min(belief.excesses[action], default=0), 0) for action in belief.actions]
        expected = np.maximum(
            expected, np.exp(np.where(np.greater(disasters, FAR), disasters, -np.inf).clip(max=LONGEST_LOG_RATIO))
        )
        self.costs_us = PROBE_CALLS * untuned_us * (1 + expected[row, column]) + least_us
        self.noise = streams.noise[stream]
        self.twinned = np.where(column == 0, belief.twins[row, run], belief.twins[row, column] * (run == 0))
        self.forced = column > 0
        self.runnable = np.isfinite(values[row, column])


def worthwhile(market: Market, awaited: Mapping[tuple[int, Action], int]) -> list[Trial]:
    """The probes whose knowledge gradient over the horizon outweighs their cost, less those that had better wait."""
    lookahead = Lookahead(
        market, CONFIDENCE * market.streams.belief.covariance, np.where(market.runnable, 1, UNPROBED), TWIN_DISCOUNT
    )
    is_open = market.forced.copy()
    for place, trial in enumerate(market.trials if awaited else ()):
        for _ in range(awaited.get((trial.site, trial.action), 0)):
            lookahead.choose(place)
            is_open[place] = False

    horizon = FIRST_HORIZON + HORIZON_GROWTH * market.streams.age()
    costs_us = market.costs_us
    chosen: list[Trial] = []
    while len(chosen) < MOST_PROBES:
        # One noisy probe may be unable to overturn a leader, where a few could.
        savings = np.maximum(lookahead.savings(), lookahead.savings(REPEATS))
        goes_now = (HASTE * savings > costs_us) | (lookahead.unexplained() > PATIENT)
        merit = is_open * goes_now * (horizon * savings - costs_us) / costs_us**THRIFT
        best = int(merit.argmax())
        if merit[best] <= 0:
            break
        chosen.append(market.trials[best])
        is_open[best] = chosen.count(market.trials[best]) < MOST_REPEATS
        lookahead.choose(best)
    return chosen


def sentinels(market: Market) -> list[Sentinel]:
    """The probes that would best show a change, for their cost, and how often to repeat each.

    Checking every T rounds at cost c, when a change comes with chance h a round and knowing of it is worth G a round,
    loses c/T + h·G·T/2, which is least at T = √(2c / hG). Each probe's G is what it adds to those before it.
    """
    series = market.streams.series
    belief = market.streams.belief
    change = prior.change(belief.positions, belief.actions, belief.twins, CHANGE_SHIFT)
    lookahead = Lookahead(market, change, np.ones(len(market.cells)))
    is_open = market.forced & [trial.action in series.sites[trial.site].present.cells for trial in market.trials]
    age = series.now - series.changed
    hazard = 1 / (CHANGE_GROWTH * age + (RECOVERY_ROUNDS if series.changes and not series.returned else CHANGE_ROUNDS))
    floor = min(age / AGE_PER_CHECK, LONGEST_FLOOR)

    chosen = []
    for _ in range(MOST_SENTINELS):
        savings = is_open * lookahead.savings()
        best = int((savings / market.costs_us).argmax())
        if savings[best] <= 0:
            break
        trial = market.trials[best]
        interval = math.sqrt(2 * market.costs_us[best] / (hazard * savings[best]))
        chosen.append(Sentinel(trial.site, trial.action, max(interval, floor)))
        is_open[best] = False
        lookahead.choose(best)
    return chosen

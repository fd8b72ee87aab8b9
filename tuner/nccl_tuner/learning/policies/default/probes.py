"""On plans, the probes that may find a faster action, and are expected to repay their cost."""

import math
from collections.abc import Mapping

import numpy as np

from nccl_tuner.learning.arrays import Array
from nccl_tuner.learning.policies.default.critic import expected_improvement
from nccl_tuner.learning.policies.default.market import Market
from nccl_tuner.learning.policies.default.streams import Trial
from nccl_tuner.vocabulary import Action

FIRST_HORIZON = 48.0  # What is learned is expected to be of use for this many rounds,
HORIZON_GROWTH = 0.1  # plus this many for each that the timings have held.
LONG_ROUNDS = 100.0  # Timings that have held this long are likely to last. From then on the horizon grows faster,
LONG_GROWTH = 0.2  # by this many rounds for each,
MOST_LONG_ROUNDS = 400.0  # for up to this many, in which the discount for twins also fades away.
SETTLED_ROUNDS = 1500.0  # That second look ends here, or a settled job would fill the log with probes of ties.
HASTE = 8.0  # A probe does not wait for the others' results if it is expected to repay itself in this many rounds,
UNEXPLAINED = 0.65  # or if they will leave this share of its variance.
CONFIDENCE = 0.35  # The share of a rival's variance that counts. Rivals' gains are summed, though only one can win.
TIMED_CONFIDENCE = 0.45  # The same, for one that has been timed.
UNPROBED = 0.7  # What news of an action is worth at a site where it must still be probed before it can run.
TWIN_DISCOUNT = 0.95  # The pair that `default` runs has nothing to gain on it.
CLIFF_CHANCE = 0.02  # An action that was never probed at a size may be better there than its neighbours suggest,
CLIFF = 0.3  # by this much log time on average.
MOST_REPEATS = 3  # In one plan.
MOST_PROBES = 32
MOST_RIVALS = 48  # Only the offers with the most to gain are weighed.


class Lookahead:
    """What probes that are chosen one after another are expected to save, before any of their results is known.

    A rival is an offer that might displace its stream's `run`. A probe of a beside `default` moves each rival's
    believed gap by a normal amount, whose variance is cov(gap, probe)² ÷ var(probe), given the probes before it.
    """

    def __init__(self, market: Market) -> None:
        belief = market.streams.belief
        covariance = belief.covariance.reshape(belief.mean.size, -1)
        defaults = market.row * len(belief.actions)
        offers = defaults + market.column
        runs = defaults + market.run

        twins = belief.twins[market.row, np.maximum(market.column, market.run)]
        discount = TWIN_DISCOUNT * (1 - _long_rounds(market) / MOST_LONG_ROUNDS)
        ties_with_default = np.minimum(market.column, market.run) == 0
        stakes_us = market.stakes_us * (1 - discount * twins * ties_with_default) * (offers != runs)
        gap_variance = covariance[offers, offers] - 2 * covariance[offers, runs] + covariance[runs, runs]
        hopes_us = stakes_us * expected_improvement(market.gaps, gap_variance.clip(0))
        rivals = np.argsort(-hopes_us)[:MOST_RIVALS]

        # Indexed by [offer], by [offer, the offer that is probed], or by [rival, the offer that is probed].
        with_probes = covariance[:, offers] - covariance[:, defaults]
        self._noise = market.noise
        self._between = with_probes[offers] - with_probes[defaults]
        self._first_variance = self._between.diagonal().clip(1e-12)
        self._cliffs_us = ~market.timed * stakes_us * CLIFF_CHANCE * CLIFF * np.exp(-market.gaps.clip(0) / CLIFF)
        self._cross = np.where(market.timed, TIMED_CONFIDENCE, CONFIDENCE)[rivals, None] ** 0.5 * (
            with_probes[offers[rivals]] - with_probes[runs[rivals]]
        )
        self._gaps = market.gaps[rivals, None]
        self._stakes_us = stakes_us[rivals]
        self._own = rivals[:, None] == np.arange(len(offers))
        self._runnable = np.where(market.timed, 1, UNPROBED)[rivals, None]
        self._moved = np.zeros((len(rivals), 1))

    def savings_us(self) -> Array:
        """For each offer, what probing it next adds in a round."""
        savings_us: Array = self._knowledge_gradient() + self._cliffs_us
        return savings_us

    def unexplained(self) -> Array:
        """For each offer, the share of its variance that the probes chosen so far will leave."""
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
        self._cliffs_us[probe] = 0

    def _knowledge_gradient(self) -> Array:
        moves = self._cross**2 / (self._between.diagonal().clip(0) + self._noise)
        after = np.maximum(self._runnable, self._own) * expected_improvement(self._gaps, self._moved + moves)
        before = self._runnable * expected_improvement(self._gaps, self._moved)
        gradient: Array = self._stakes_us @ (after - before)
        return gradient


def worthwhile(market: Market, awaited: Mapping[tuple[int, Action], int]) -> list[Trial]:
    """The probes that save more over the horizon than they cost, the best value first, less those that can wait."""
    lookahead = Lookahead(market)
    is_open = market.forced.copy()
    for offer, trial in enumerate(market.trials if awaited else ()):
        for _ in range(awaited.get((trial.site, trial.action), 0)):
            lookahead.choose(offer)
            is_open[offer] = False

    horizon = FIRST_HORIZON + HORIZON_GROWTH * market.streams.age() + LONG_GROWTH * _long_rounds(market)
    chosen: list[Trial] = []
    while len(chosen) < MOST_PROBES:
        repaid = lookahead.savings_us() / market.costs_us  # The share of its cost that each repays in a round.
        goes_now = (HASTE * repaid > 1) | (lookahead.unexplained() > UNEXPLAINED)
        best = int((is_open * goes_now * repaid).argmax())
        if not (is_open[best] and goes_now[best] and horizon * repaid[best] > 1):
            break
        chosen.append(market.trials[best])
        is_open[best] = chosen.count(market.trials[best]) < MOST_REPEATS
        lookahead.choose(best)
    return chosen


def _long_rounds(market: Market) -> float:
    age = market.streams.age()
    return min(age - LONG_ROUNDS, MOST_LONG_ROUNDS) if LONG_ROUNDS < age < SETTLED_ROUNDS else 0.0

"""The one rule of proof, behind every exported row, frozen leader, "settled" and lower bound on a gain.

A claim rests only on comparisons: an action and `default`, timed close together at one site. With n of them, whose mean
advantage is d and whose deviation is s on ν degrees of freedom, the advantage lies in

    d ± z · (1 + (z² + 1) / 4ν) · s / √n,      z² = 2 ln(k · (1 + ln n) / α)

The bracket widens a normal interval towards Student's. In z, k allows for having picked among k pairs of a size and
an action, and 1 + ln n for looking again after every comparison.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.learning.evidence.site import Comparison, Regime, Site
from nccl_tuner.vocabulary import Action

LEAST_COMPARISONS = 3
LEAST_GAIN = 0.005  # The whole interval must lie above this.
ALPHA = 0.05
LEAST_CANDIDATES = 4  # A policy may have passed over actions that it never compared.
LEAST_DEVIATION = 0.008  # Times that agree better than this have shared their luck.
OUTLYING = 4.0  # Deviations from the median.
FORGIVEN_SHARE = 1 / 8  # Of an action's comparisons, the share that may be stalls which only happened to hit it.
SANDWICH_VARIANCE = 1.5  # That of B less the mean of the As in A, B, A, as a multiple of one sample's.
ENOUGH_RUNS = 20  # To say that an action is free of the stalls that follow `default`.
_MAD_TO_DEVIATION = 1.4826


class Advantage(NamedTuple):
    """The log of `default`'s time ÷ an action's, with its interval. `low` is over 0 only if that is proven."""

    estimate: float
    low: float
    high: float
    comparisons: int

    @property
    def proven(self) -> bool:
        return self.low > LEAST_GAIN


class Spread(NamedTuple):
    variance: float
    freedom: float


class Proof:
    """What can be claimed of a series as it stands."""

    def __init__(self, series: Series) -> None:
        self.series = series

    def advantage(self, site: Site, action: Action, regime: Regime | None = None) -> Advantage | None:
        """None if the action has not been compared with `default` here, in the present regime or the one given."""
        comparisons = (regime or site.present).comparisons.get(action)
        if not comparisons:
            return None
        usual = self._usual_spread(site)
        kept = _without_chance_stalls([comparison.advantage for comparison in comparisons], usual.variance)
        count = len(kept)
        estimate = -math.log(statistics.fmean(math.exp(-advantage) for advantage in kept))
        estimate -= self._stall_penalty(site, action)

        # An action that is less steady than the others is judged by its own spread.
        own = _squares(kept) / max(count - 1, 1)
        variance = max(usual.variance, (own * (count - 1) + usual.variance * 2) / (count + 1))
        z_squared = 2 * math.log(self._candidates * (1 + math.log(count)) / ALPHA)
        student = 1 + (z_squared + 1) / (4 * usual.freedom)
        margin = student * math.sqrt(z_squared * variance / count)

        low = estimate - margin
        if count < LEAST_COMPARISONS or not _holds_across_sizes(comparisons):
            low = min(low, 0.0)
        return Advantage(estimate, low, estimate + margin, count)

    def proven(self, site: Site, among: Iterable[Action] | None = None) -> dict[Action, Advantage]:
        """The actions that surely beat `default` here, the fastest first."""
        found = {}
        for action in site.present.comparisons if among is None else among:
            advantage = self.advantage(site, action)
            if advantage and advantage.proven:
                found[action] = advantage
        return dict(sorted(found.items(), key=lambda item: -item[1].estimate))

    def _stall_penalty(self, site: Site, action: Action) -> float:
        stalls = site.tally(action).stalls
        penalty = stalls.penalty(self.series.now)
        if stalls.runs > ENOUGH_RUNS:
            penalty -= site.tally(Action.DEFAULT).stalls.penalty(self.series.now)
        return penalty

    def _usual_spread(self, site: Site) -> Spread:
        """Of one comparison. Where decisions run, all their samples show the noise, and not only the few compared."""
        pooled = self._pooled_spread
        if not site.turns:
            return pooled or Spread(2 * self.series.noise, 1)
        variance = max(SANDWICH_VARIANCE * self.series.noise_in(site), LEAST_DEVIATION**2)
        return Spread(max(variance, pooled.variance if pooled else 0), self.series.residuals)

    @cached_property
    def _candidates(self) -> int:
        compared = sum(len(site.present.comparisons) for site in self.series.sites.values())
        return max(compared, LEAST_CANDIDATES)

    @cached_property
    def _pooled_spread(self) -> Spread | None:
        """Over every site and action, with outliers left out."""
        groups = [
            [comparison.advantage for comparison in comparisons]
            for site in self.series.sites.values()
            for comparisons in (*site.present.comparisons.values(), *site.former.comparisons.values())
            if len(comparisons) > 1
        ]
        if not groups:
            return None
        steps = [abs(first - second) for group in groups for first, second in pairwise(group)]
        rough = max(_MAD_TO_DEVIATION * statistics.median(steps) / math.sqrt(2), LEAST_DEVIATION)
        squares = 0.0
        freedom = 0
        for group in groups:
            centre = statistics.median(group)
            limit = OUTLYING * rough
            squares += _squares([min(max(advantage - centre, -limit), limit) for advantage in group])
            freedom += len(group) - 1
        return Spread(max(squares / freedom, LEAST_DEVIATION**2), freedom)


def _squares(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    return sum((value - mean) ** 2 for value in values)


def _without_chance_stalls(advantages: Sequence[float], variance: float) -> list[float]:
    """A stall of `default` never counts for the action. The action's own are forgiven only while they are rare, or
    `default` has as many."""
    centre = statistics.median_low(advantages)
    limit = OUTLYING * math.sqrt(variance)
    kept = [advantage for advantage in advantages if advantage < centre + limit]
    steady = [advantage for advantage in kept if advantage > centre - limit]
    forgiven = FORGIVEN_SHARE * len(advantages) + len(advantages) - len(kept)
    return steady if len(kept) - len(steady) <= forgiven else kept


def _holds_across_sizes(comparisons: Sequence[Comparison]) -> bool:
    """Where different sizes share a site, the action must also win at the smallest third and at the largest."""
    by_size = sorted(comparisons)
    if by_size[0].size_bytes == by_size[-1].size_bytes:
        return True
    third = math.ceil(len(by_size) / 3)
    return all(statistics.median(c.advantage for c in part) > 0 for part in (by_size[:third], by_size[-third:]))

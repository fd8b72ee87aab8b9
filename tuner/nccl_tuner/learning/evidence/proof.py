"""The one rule of proof, behind every exported row, frozen leader, "settled" and lower bound on a gain.

A claim rests only on comparisons: an action and `default`, timed close together at one site. With n of them, whose mean
advantage is d and whose deviation is s, the advantage lies in

    d ± t · s / √n,      where Student's t has the tail of a normal z, and z² = 2 ln(k · (1 + ln n) / α)

k allows for having picked among k pairs of a size and an action, and 1 + ln n for looking after every comparison.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.learning.evidence.site import Comparison, Regime, Site
from nccl_tuner.learning.evidence.spread import OUTLYING, Spread, spread_at, squares, student
from nccl_tuner.vocabulary import Action

LEAST_COMPARISONS = 3
LEAST_GAIN = 0.005  # The whole interval must lie above this.
ALPHA = 0.05
LEAST_CANDIDATES = 4  # A policy may have passed over actions that it never compared.
PRIOR_FREEDOM = 3  # What is known of the noise before any is measured.
ALIKE = 2.5  # A site whose variance is within this factor of all sites' is taken to share their noise.
SANDWICH_VARIANCE = 1.5  # That of B less the mean of the As in A, B, A, as a multiple of one sample's.
FORGIVEN_SHARE = 1 / 8  # Of an action's comparisons, the share that may be stalls which only happened to hit it.


class Advantage(NamedTuple):
    """The log of `default`'s time ÷ an action's, with its interval."""

    estimate: float
    low: float
    high: float
    comparisons: int

    @property
    def proven(self) -> bool:
        return self.low > LEAST_GAIN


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
        estimate -= self.series.stall_penalty(site, action) - self.series.stall_credit(site, action)

        # An action that is less steady than the others is judged by its own spread.
        variance = max(usual.variance, squares(kept) / max(count - 1, 1))
        z_squared = 2 * math.log(self._candidates * (1 + math.log(count)) / ALPHA)
        margin = student(z_squared, usual.freedom + PRIOR_FREEDOM) * math.sqrt(variance / count)

        low = estimate - margin
        # Probes are few, so they may have met only some of an action's stalls.
        suspect = site.present.relative and self.series.is_suspect(action)
        if count < LEAST_COMPARISONS or suspect or action in site.slower_nearby or _is_contradicted(comparisons):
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

    def _usual_spread(self, site: Site) -> Spread:
        """The worse of the site's own and all sites'. Jobs' other samples there show its noise too."""
        pooled = self._pooled_spread
        own = spread_at([site], least_limit=OUTLYING * math.sqrt(pooled.variance))
        variance = max(own.variance, site.noise)
        freedom = own.freedom
        if site.turns:
            variance = max(variance, SANDWICH_VARIANCE * max(site.noise, self.series.noise_in(site)))
            freedom = max(freedom, site.residuals)
        if not pooled.freedom:
            variance = max(variance, 2 * self.series.noise)
        elif variance < ALIKE * pooled.variance:
            freedom = max(freedom, pooled.freedom)
        return Spread(max(variance, pooled.variance), freedom)

    @cached_property
    def _pooled_spread(self) -> Spread:
        return spread_at(self.series.sites.values())

    @cached_property
    def _candidates(self) -> int:
        compared = sum(len(site.present.comparisons) for site in self.series.sites.values())
        return max(compared, LEAST_CANDIDATES)


def _without_chance_stalls(advantages: Sequence[float], variance: float) -> list[float]:
    """A stall of `default` never counts for the action. The action's own are forgiven only while they are rare, or
    `default` has as many."""
    centre = statistics.median_low(advantages)
    limit = OUTLYING * math.sqrt(variance)
    kept = [advantage for advantage in advantages if advantage < centre + limit]
    steady = [advantage for advantage in kept if advantage > centre - limit]
    forgiven = FORGIVEN_SHARE * len(advantages) + len(advantages) - len(kept)
    return steady if len(kept) - len(steady) <= forgiven else kept


def _is_contradicted(comparisons: Sequence[Comparison]) -> bool:
    """Whether the action lost its latest comparisons; or, where several sizes share a site, loses at one that recurs,
    at the smallest third or at the largest."""
    parts = [comparisons[-LEAST_COMPARISONS:]]
    by_size = sorted(comparisons)
    if by_size[0].size_bytes != by_size[-1].size_bytes:
        third = math.ceil(len(by_size) / 3)
        repeats = defaultdict(list)
        for comparison in by_size:
            repeats[comparison.size_bytes].append(comparison)
        parts += [by_size[:third], by_size[-third:], *(part for part in repeats.values() if len(part) > 1)]
    return any(statistics.median(comparison.advantage for comparison in part) <= 0 for part in parts)

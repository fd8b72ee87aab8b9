"""How much repeated comparisons differ, with stalls left out."""

import math
import statistics
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from nccl_tuner.learning.evidence.site import Site

LEAST_DEVIATION = 0.008  # Times that agree better than this have shared their luck.
OUTLYING = 4.0  # Deviations from the median.
_MEDIAN_STEP_TO_DEVIATION = 1.05  # For normal samples.


class Spread(NamedTuple):
    """The variance of one comparison, and its degrees of freedom."""

    variance: float = LEAST_DEVIATION**2
    freedom: int = 0


def spread_at(sites: Iterable[Site], least_limit: float = 0.0) -> Spread:
    """Within each action's comparisons at these sites. One that lies far out counts as if it lay at the limit."""
    groups = [
        [comparison.advantage for comparison in comparisons]
        for site in sites
        for regime in (site.present, site.former)
        for comparisons in regime.comparisons.values()
        if len(comparisons) > 1
    ]
    if not groups:
        return Spread()
    steps = [abs(first - second) for group in groups for first, second in pairwise(group)]
    limit = max(OUTLYING * max(_MEDIAN_STEP_TO_DEVIATION * statistics.median(steps), LEAST_DEVIATION), least_limit)
    total = 0.0
    for group in groups:
        centre = statistics.median(group)
        total += squares([min(max(advantage - centre, -limit), limit) for advantage in group])
    return Spread(max(total / len(steps), LEAST_DEVIATION**2), len(steps))


def squares(values: Sequence[float]) -> float:
    """About their mean."""
    mean = sum(values) / len(values)
    return sum((value - mean) ** 2 for value in values)


def student(z_squared: float, freedom: float) -> float:
    """The quantile of Student's t that has the same tail as z, by Wallace's approximation (1959)."""
    return math.sqrt(freedom * math.expm1(z_squared * (freedom - 1.5) / (freedom - 1) ** 2))

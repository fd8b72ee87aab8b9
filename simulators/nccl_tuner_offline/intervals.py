"""Confidence intervals."""

import math
import statistics
from collections.abc import Sequence

_STUDENT_95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228}
"""By degrees of freedom."""


def mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its 95% interval by Student's t. One value has no interval."""
    count = len(values)
    if count == 1:
        return values[0], None
    margin = student_95(count - 1) * statistics.stdev(values) / math.sqrt(count)
    return statistics.fmean(values), margin


def student_95(freedom: int) -> float:
    """The standard errors in half of a 95% interval. Past the table, a series in 1 ÷ freedom gives them."""
    if freedom in _STUDENT_95:
        return _STUDENT_95[freedom]
    return 1.96 + 2.37 / freedom + 3 / freedom**2

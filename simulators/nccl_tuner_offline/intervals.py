"""Confidence intervals."""

import math
import statistics
from collections.abc import Sequence

_T95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


def mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its 95% interval by Student's t. One value has no interval."""
    freedom = len(values) - 1
    if not freedom:
        return values[0], None
    return statistics.fmean(values), student_95(freedom) * statistics.stdev(values) / math.sqrt(len(values))


def student_95(freedom: int) -> float:
    return _T95[freedom - 1] if freedom <= len(_T95) else 1.96 + 2.37 / freedom + 3 / freedom**2

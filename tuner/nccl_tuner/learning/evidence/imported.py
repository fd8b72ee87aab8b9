"""Times from outside the log of decisions, such as a sweep with nccl-tests."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from nccl_tuner.context import locate
from nccl_tuner.learning.evidence.bucket import Cell, slope_from_time
from nccl_tuner.learning.evidence.series import HINT_SHIFT, Series
from nccl_tuner.vocabulary import Action

Sweep = Mapping[tuple[int, Action], Sequence[float]]
"""Times in µs, by size and action."""

MOST_WEIGHT = 3  # Repeats within a sweep share its conditions, so more of them prove little.
LEAST_NOISE = 0.02  # For the same reason, their spread can only be a lower bound.


def take_in(series: Series, sweep: Sweep) -> None:
    """`sweep` is all that has been imported, and replaces what was before.

    Once jobs have sent rewards, it cannot outrank them: it becomes a former regime, which only guides exploring.
    """
    cells: dict[int, dict[Action, Cell]] = defaultdict(dict)
    spreads = []
    for (size_bytes, action), times in sorted(sweep.items()):
        (index, x), logs = locate(size_bytes), [math.log(time_us) for time_us in times]
        y = statistics.median(logs)
        if len(logs) > 1:
            spreads.append(statistics.stdev(logs))
        if cell := cells[index].get(action):
            cell.add(x, y, series.now, series.noise)
        else:
            cells[index][action] = Cell(x, y, series.now, min(len(logs), MOST_WEIGHT), runs=max(len(logs), 2))

    for index, imported in cells.items():
        fastest = min(imported.values(), key=lambda cell: cell.y)
        bucket = series.bucket(index, fastest.x)
        for action, cell in imported.items():
            bucket.tally(action)
            cell.hearsay = True
        if not bucket.cells:
            bucket.slope = slope_from_time(fastest.y)
        if series.samples:
            bucket.former = bucket.former | imported if not series.changes else imported | bucket.former
        else:
            bucket.cells = imported
    if series.samples:
        series.shift = series.shift or HINT_SHIFT
    elif len(spreads) >= 8:
        series.noise = max(1.5 * statistics.median(spreads), LEAST_NOISE) ** 2
    series.fit_slopes()

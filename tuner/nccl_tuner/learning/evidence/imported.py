"""Times from outside the log of decisions, such as a sweep with nccl-tests."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

from nccl_tuner.context import slope_from_time
from nccl_tuner.learning.evidence.cell import Cell
from nccl_tuner.learning.evidence.series import HINT_SHIFT, Series
from nccl_tuner.learning.evidence.site import COMPARISONS_KEPT, Comparison, Site
from nccl_tuner.learning.observations import ImportedTime
from nccl_tuner.vocabulary import Action

MOST_WEIGHT = 3  # Repeats within a sweep share its conditions, so more of them say little.
LEAST_NOISE = 0.02  # For the same reason, their spread can only be a lower bound.
LEAST_SPREADS = 8


def take_in(series: Series, times: Iterable[ImportedTime]) -> None:
    """`times` are all that has been imported for their sizes and actions, and replace what was before.

    Once jobs have sent rewards, they cannot outrank those: they become a former regime, which only guides exploring.
    """
    repeats: dict[tuple[int, Action], list[float]] = defaultdict(list)
    for time in times:
        repeats[time.size_bytes, time.action].append(math.log(time.time_us))

    cells: dict[int, dict[Action, Cell]] = defaultdict(dict)
    for (size_bytes, action), ys in sorted(repeats.items()):
        site = series.own_site(size_bytes)
        x = site.x_of(size_bytes)
        y = statistics.median(ys)
        cell = cells[site.size_bytes].get(action)
        if cell is None:
            cell = cells[site.size_bytes][action] = Cell(x, y, series.now, min(len(ys), MOST_WEIGHT))
            cell.runs = max(len(ys), 2)
        else:
            cell.add(x, y, series.now, series.noise)
        cell.imported = True
    for size_bytes, imported in cells.items():
        _place(series, series.sites[size_bytes], imported)

    spreads = [statistics.stdev(ys) for ys in repeats.values() if len(ys) > 1]
    if series.samples:
        series.shift = series.shift or HINT_SHIFT
    elif len(spreads) >= LEAST_SPREADS:
        series.noise = max(1.5 * statistics.median(spreads), LEAST_NOISE) ** 2
    series.fit_slopes()
    series.news += 1


def take_comparisons(series: Series, times: Iterable[ImportedTime]) -> None:
    """Add those that were timed beside `default`. A job's own comparisons count as the newer, and so are kept longer."""
    for time in times:
        if time.default_us is None:
            continue
        site = series.own_site(time.size_bytes)
        comparison = Comparison(time.size_bytes, math.log(time.default_us / time.time_us))
        if not series.samples:
            site.present.compare(time.action, comparison)
            continue
        comparisons = site.present.comparisons.setdefault(time.action, [])
        if len(comparisons) < COMPARISONS_KEPT:
            comparisons.insert(0, comparison)


def _place(series: Series, site: Site, imported: dict[Action, Cell]) -> None:
    if not site.present.cells:
        site.slope = slope_from_time(min(cell.y for cell in imported.values()))
    if not series.samples:
        site.present.cells |= imported
    elif series.changes:
        site.former.cells = imported | site.former.cells
    else:
        site.former.cells |= imported

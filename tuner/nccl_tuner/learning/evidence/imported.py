"""Times from outside the log of decisions, such as a sweep with nccl-tests."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from nccl_tuner.context import octave_of, slope_from_time
from nccl_tuner.learning.evidence.cell import Cell
from nccl_tuner.learning.evidence.series import HINT_SHIFT, SITES_PER_OCTAVE, Series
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

    _make_sites(series, {size_bytes for size_bytes, _ in repeats})
    cells: dict[int, dict[Action, Cell]] = defaultdict(dict)
    for (size_bytes, action), ys in sorted(repeats.items()):
        site = series.site(size_bytes)
        x = site.x_of(size_bytes)
        y = statistics.median(ys)
        if (
            x
            and y > statistics.median(repeats.get((size_bytes, Action.DEFAULT), ys))
            and action not in site.slower_nearby
        ):
            site.slower_nearby.append(action)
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
    """Add those that were timed beside `default`, at a site's own size: one pass over many sizes repeats nothing."""
    advantages: dict[tuple[int, Action], list[float]] = defaultdict(list)
    for time in times:
        if time.default_us is not None and time.size_bytes in series.sites:
            advantages[time.size_bytes, time.action].append(math.log(time.default_us / time.time_us))

    for (size_bytes, action), new in advantages.items():
        site = series.sites[size_bytes]
        if _jobs_found_it_slower(site, action):
            continue
        known = site.present.comparisons.get(action, [])
        added = [Comparison(size_bytes, advantage) for advantage in new]
        # A job's own count as the newer, and so are kept longer.
        merged = added + known if site.tally(action).rewards else known + added
        site.present.comparisons[action] = merged[-COMPARISONS_KEPT:]

        typical = statistics.median(comparison.advantage for comparison in merged)
        for advantage in new:
            for each, shift in ((action, typical - advantage), (Action.DEFAULT, advantage - typical)):
                series.count_run(site.tally(each), each)
                series.count_stall(site, each, shift)


def _make_sites(series: Series, sizes: Iterable[int]) -> None:
    """Where an octave has more sizes than it has room for, its sites are spread evenly among them."""
    for _, group in groupby(sorted(sizes), key=octave_of):
        own = list(group)
        for number in range(SITES_PER_OCTAVE):
            series.own_site(own[round(number * (len(own) - 1) / (SITES_PER_OCTAVE - 1))])


def _jobs_found_it_slower(site: Site, action: Action) -> bool:
    cell = site.present.cells.get(action)
    default = site.present.cells.get(Action.DEFAULT)
    return bool(cell and default and not cell.imported and cell.y > default.y)


def _place(series: Series, site: Site, imported: dict[Action, Cell]) -> None:
    if not site.present.cells:
        site.slope = slope_from_time(min(cell.y for cell in imported.values()))
    if not series.samples:
        site.present.cells |= imported
    elif series.changes:
        site.former.cells = imported | site.former.cells
    else:
        site.former.cells |= imported

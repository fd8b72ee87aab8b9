"""Judges wild samples. Each is a stall, the correction of a thin cell, or a sign that the timings have changed."""

import math
from collections.abc import Sequence

from nccl_tuner.learning.evidence.cell import MEMORY, Cell
from nccl_tuner.learning.evidence.gains import account
from nccl_tuner.learning.evidence.proof import Proof
from nccl_tuner.learning.evidence.series import Series, Wild
from nccl_tuner.learning.evidence.site import Regime, Site
from nccl_tuner.vocabulary import Action

ABSURD = 2.5  # A shift this large, 12-fold, may be a wrong unit. It is believed only when it is repeated.
FALSE_ALARM = 3e-6  # Wild samples announce a change once stalls would explain them less often than this.
PROBE_STALL_SHARE = 0.012
QUIET = 0.06  # The deviation of a log time.
LEAST_STALL_SHARE = 0.004
MOST_REPEATS = 8
MISSED = 3.0  # Deviations by which an action must stand apart from a rise of the level.
BRIEF = 5.0  # A regime that ends within this many rounds was a glitch, and is not worth remembering.
MOST_HELD = 64


def detect(series: Series, wilds: Sequence[Wild], paired: bool) -> bool:
    """Begin another regime, if one moment's wild samples call for it. Returns whether they did."""
    for wild in wilds:
        cell = series.sites[wild.site].present.cells[wild.action]
        if cell.runs < 2 and not paired:
            continue
        recent = [other for other in series.held if other.same_cell(wild) or series.now - other.seen < BRIEF]
        earlier = [other for other in recent if other.agrees(wild)]
        alike = [other for other in wilds if other is not wild and other.agrees(wild)]
        goes_back = (paired or wild.shift < 0) and _matches_former(series, wild)
        if goes_back or _rules_out_stalls(series, wild, earlier + alike, paired):
            witnesses = [*earlier, *alike, wild]
            returning = 2 * sum(_matches_former(series, witness) for witness in witnesses) > len(witnesses)
            _begin_regime(series, wild, earlier, returning)
            return True
    return False


def detect_missed_rise(series: Series, cell: Cell, sample: Wild) -> bool:
    """Begin another regime, if an action that was not running is as fast as it was before the level rose.

    What was taken for a slow cluster was then the running actions' own doing. Returns whether it was.
    """
    rise = series.level.value - cell.level
    deviation = math.sqrt(sample.variance)
    unmoved = abs(sample.shift + rise) < min(3 * deviation, rise / 3)
    if not unmoved or sample.shift > -MISSED * deviation or rise > ABSURD or series.level.unrest > rise**2 / 6:
        return False
    series.level.go_back(cell.level)
    _begin_regime(series, sample._replace(shift=rise), _running(series, rise), returning=False)
    return True


def hold(series: Series, wild: Wild) -> None:
    """Keep a wild sample until the next of its cell shows what it was."""
    site = series.sites[wild.site]
    if wild.shift < 0 or site.present.relative:
        series.news += 1
    if site.present.cells[wild.action].runs < 2 and not site.present.relative:
        # One sample against another. Stalls only slow things down, so the faster is believed.
        repeated = any(other.same_cell(wild) and other.agrees(wild) for other in series.held)
        if repeated or -ABSURD < wild.shift < 0:
            site.present.cells[wild.action] = Cell(wild.x, wild.y, series.now, level=series.level.usual)
            _forget(series, wild)
            series.news += 1
            return
    series.held = [*series.held[-MOST_HELD:], wild]


def dismiss(series: Series, site: Site, action: Action) -> None:
    """A cell is as it was, so what it had held back were stalls."""
    _learn_stall_share(series, stalled=False)
    if not series.held:
        return
    for wild in [wild for wild in series.held if wild.site == site.size_bytes and wild.action is action]:
        series.held.remove(wild)
        _learn_stall_share(series, stalled=True)
        _count_stall(series, wild)


def explain(series: Series, jump: float, count: int) -> None:
    """The level has jumped, which accounts for up to `count` of the latest samples held."""
    if count:
        unexplained = [wild for wild in series.held[-count:] if abs(wild.shift - jump) > abs(jump) / 2]
        series.held[-count:] = unexplained


def is_credible(series: Series, first: Wild) -> bool:
    """Whether a cell's first sample is to be believed, given its shift from the site's best. If not, it is held."""
    if abs(first.shift) > ABSURD:
        # Those that were as absurd, in the same direction.
        alike = [wild for wild in series.held if wild.action is first.action and wild.shift * first.shift > ABSURD**2]
        if not any(wild.site == first.site or wild.seen < series.now for wild in alike):
            series.held = [*series.held[-MOST_HELD:], first]
            return False
    _forget(series, first)
    return True


def first_cell(series: Series, x: float, y: float) -> Cell:
    """For a sample that announced a change, and so has been borne out by others."""
    return Cell(x, y, series.now, runs=2, level=series.level.usual)


def anchor(site: Site, now: float) -> Cell:
    """The cell of `default` at a site that is probed. The other cells are measured against it, so it is exact."""
    cell = site.present.cells.get(Action.DEFAULT)
    if cell is None:
        former = site.former.cells[Action.DEFAULT]
        cell = site.present.cells[Action.DEFAULT] = Cell(former.x, former.y, now)
    cell.seen = now
    cell.weight = MEMORY
    cell.runs = max(cell.runs, 2)
    cell.imported = False
    site.present.relative = True
    return cell


def _forget(series: Series, wild: Wild) -> None:
    series.held = [other for other in series.held if not other.same_cell(wild)]


def _count_stall(series: Series, wild: Wild) -> None:
    """A probe that reads too fast is a stall of the `default` beside it."""
    site = series.sites[wild.site]
    if wild.shift > 0:
        series.count_stall(site, wild.action, wild.shift)
    elif site.present.relative:
        series.count_stall(site, Action.DEFAULT, -wild.shift)


def _learn_stall_share(series: Series, stalled: bool) -> None:
    series.stall_share += (stalled - series.stall_share) / min(series.samples + 100, 1000)


def _running(series: Series, rise: float) -> list[Wild]:
    """The actions that ran last at each site, as they really are: slower by the rise that was put down to the level."""
    return [
        Wild(site.size_bytes, action, cell.x, cell.y + rise, rise, series.noise, series.now)
        for site in series.sites.values()
        for action, cell in site.present.cells.items()
        if site.is_running(site.tally(action)) and cell.runs > 1
    ]


def _rules_out_stalls(series: Series, wild: Wild, agreeing: Sequence[Wild], paired: bool) -> bool:
    """The chance of a stall, of as many like it in a row, and of as many in other cells (by Poisson's law)."""
    repeats = sum(other.same_cell(wild) for other in agreeing)
    elsewhere = len(agreeing) - repeats
    if abs(wild.shift) > ABSURD and not repeats:
        return False
    share = max(series.stall_share, LEAST_STALL_SHARE)
    if paired:
        if series.is_suspect(wild.action):
            return repeats > 1
        # One wild probe is enough while the cluster is quiet and has not stalled. A false alarm costs only more probes.
        return bool(agreeing) or (share < PROBE_STALL_SHARE and series.noise < QUIET**2)
    alike = share / 2
    expected = alike * series.in_use
    chance = share * alike**repeats * expected**elsewhere / math.factorial(elsewhere)
    return chance < FALSE_ALARM or repeats > MOST_REPEATS


def _matches_former(series: Series, wild: Wild) -> bool:
    site = series.sites[wild.site]
    former = site.former.cells.get(wild.action)
    if former is None:
        return False
    noise = series.noise_in(site)
    mean, variance = former.at(wild.x, site.slope, series.now, noise)
    return abs(wild.y - mean) < min(3 * math.sqrt(variance + noise), abs(wild.shift) / 2)


def _begin_regime(series: Series, herald: Wild, witnesses: Sequence[Wild], returning: bool) -> None:
    """`witnesses` are the held samples that belong to the new regime."""
    brief = series.now - series.changed < BRIEF
    # A return that is contradicted at once was a third state, not the old one.
    series.returned = returning and not (brief and series.returned)
    if series.returned and brief and series.herald:
        _learn_stall_share(series, stalled=True)
        _count_stall(series, series.herald)
    sites = series.sites.values()
    present_is_richer = sum(len(site.present.cells) - len(site.former.cells) for site in sites) >= 0
    proof = Proof(series)
    for site in sites:
        ending = site.present
        former = site.former
        # One regime is kept beside the present one, and the other's account is closed.
        if series.returned:
            kept, dropped = (Regime(), ending) if brief else (ending, Regime())
        elif ending.cells and (present_is_richer or Action.DEFAULT not in former.cells):
            kept, dropped = ending, former
        else:
            kept, dropped = former, ending
        series.closed.add(account(proof, site, dropped))
        site.present = former if series.returned else Regime()
        site.former = kept
        if ending.relative and Action.DEFAULT not in site.present.cells | site.former.cells:
            site.present.cells[Action.DEFAULT] = ending.cells[Action.DEFAULT]
    for wild in witnesses:
        site = series.sites[wild.site]
        site.present.cells.setdefault(wild.action, first_cell(series, wild.x, wild.y))
        if site.former.relative:
            anchor(site, series.now)
    series.held = []
    series.lurched = None
    series.changed = series.now
    series.shift = herald.shift
    series.herald = herald
    series.changes += 1
    series.news += 1

"""The summary: the evidence in a stored format that outlives the pruning of the log, and any change to a policy.

Its fields are released, so they may only be added to, with defaults. It holds what was measured, with actions by name,
and leaves out what the next few samples will show again.
"""

from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from nccl_tuner.learning.evidence.cell import Cell
from nccl_tuner.learning.evidence.level import Level
from nccl_tuner.learning.evidence.series import Account, Evidence, Series
from nccl_tuner.learning.evidence.site import Comparison, Demand, Regime, Site, Tally, Turn
from nccl_tuner.learning.evidence.stalls import Stalls
from nccl_tuner.vocabulary import Action, Collective, mask_from

StallsSummary = tuple[float, float, float, float, bool]
"""Recent runs, the stalls among them, the sum of their excess times, the round of the last, and whether they count."""


@dataclass
class MeanSummary:
    """Of the log of a time in µs, at a size whose log is `offset` over its site's."""

    offset: float
    log_time: float
    weight: float
    runs: int
    seen: float
    imported: bool


@dataclass
class RegimeSummary:
    means: dict[Action, MeanSummary]
    comparisons: dict[Action, list[tuple[int, float]]]
    """Each is a size, and the log of `default`'s time ÷ the action's."""
    calls: dict[Action, int]
    relative: bool


@dataclass
class ActionSummary:
    decisions: int
    rewards: int
    stalls: StallsSummary
    latest: tuple[int, int, float | None, float, float, bool] | None = None
    """Its last turn: the number, the size, the log time, the seconds, the level, and whether others showed that."""
    first_side: tuple[int, float] | None = None


@dataclass
class SiteSummary:
    size_bytes: int
    offset: float
    slope: float
    born: float
    requests: int
    calls: int
    turns: int
    masks: list[tuple[list[Action], float]]
    """Each with the round in which it was last sent."""
    offered: tuple[list[Action], float] | None
    actions: dict[Action, ActionSummary]
    present: RegimeSummary
    former: RegimeSummary
    slower_nearby: list[Action]


@dataclass
class SeriesSummary:
    rounds: float
    samples: int
    noise: float
    residuals: int
    level: float
    level_moves: int
    changes: int
    changed: float
    shift: float
    returned: bool
    untuned_us: float
    spent_us: float
    best_us: float
    probing_us: float
    stalls: dict[Action, StallsSummary]
    sites: list[SiteSummary]


@dataclass
class Summary:
    format: Literal[1]
    collectives: dict[Collective, SeriesSummary]


_ADAPTER = TypeAdapter(Summary)


def dump(evidence: Evidence) -> str:
    summary = Summary(1, {collective: _summarise_series(series) for collective, series in evidence.items()})
    return _ADAPTER.dump_json(summary).decode()


def load(text: str) -> Evidence:
    """Raises `ValueError` if the text is not a summary."""
    summary = _ADAPTER.validate_json(text)
    return {collective: _restore_series(series) for collective, series in summary.collectives.items()}


def _summarise_series(series: Series) -> SeriesSummary:
    return SeriesSummary(
        rounds=series.now,
        samples=series.samples,
        noise=series.noise,
        residuals=series.residuals,
        level=series.level.value,
        level_moves=series.level.moves,
        changes=series.changes,
        changed=series.changed,
        shift=series.shift,
        returned=series.returned,
        untuned_us=series.closed.untuned_us,
        spent_us=series.closed.spent_us,
        best_us=series.closed.best_us,
        probing_us=series.probing_us,
        stalls={action: _summarise_stalls(stalls) for action, stalls in series.stalls.items()},
        sites=[_summarise_site(site) for site in series.sites.values()],
    )


def _restore_series(summary: SeriesSummary) -> Series:
    series = Series(
        in_use=sum(site.requests > 0 for site in summary.sites),
        now=summary.rounds,
        samples=summary.samples,
        noise=summary.noise,
        residuals=summary.residuals,
        level=Level(summary.level, usual=summary.level, reported=summary.level, moves=summary.level_moves),
        changes=summary.changes,
        changed=summary.changed,
        shift=summary.shift,
        returned=summary.returned,
        closed=Account(summary.untuned_us, summary.spent_us, summary.best_us),
        probing_us=summary.probing_us,
        stalls={action: Stalls(*stalls) for action, stalls in summary.stalls.items()},
    )
    for site in summary.sites:
        series.add_site(_restore_site(site, summary.level))
    return series


def _summarise_site(site: Site) -> SiteSummary:
    return SiteSummary(
        size_bytes=site.size_bytes,
        offset=site.x,
        slope=site.slope,
        born=site.born,
        requests=site.requests,
        calls=site.calls,
        turns=site.turns,
        masks=[(list(demand.mask), demand.asked) for demand in site.demands],
        offered=(list(site.offered.mask), site.offered.asked) if site.offered else None,
        actions={action: _summarise_tally(tally) for action, tally in site.tallies.items()},
        present=_summarise_regime(site.present),
        former=_summarise_regime(site.former),
        slower_nearby=site.slower_nearby,
    )


def _restore_site(summary: SiteSummary, level: float) -> Site:
    return Site(
        size_bytes=summary.size_bytes,
        x=summary.offset,
        slope=summary.slope,
        born=summary.born,
        requests=summary.requests,
        calls=summary.calls,
        turns=summary.turns,
        demands=[_restore_demand(*mask) for mask in summary.masks],
        offered=_restore_demand(*summary.offered) if summary.offered else None,
        tallies={action: _restore_tally(each) for action, each in summary.actions.items()},
        present=_restore_regime(summary.present, level),
        former=_restore_regime(summary.former, level),
        slower_nearby=summary.slower_nearby,
    )


def _restore_demand(actions: list[Action], asked: float) -> Demand:
    return Demand(mask_from(tuple(actions)), asked)


def _summarise_tally(tally: Tally) -> ActionSummary:
    latest = tally.latest if tally.latest.number else None
    return ActionSummary(tally.decisions, tally.rewards, _summarise_stalls(tally.stalls), latest, tally.first_side)


def _restore_tally(summary: ActionSummary) -> Tally:
    latest = Turn(*summary.latest) if summary.latest else Turn()
    return Tally(summary.decisions, summary.rewards, Stalls(*summary.stalls), latest, summary.first_side)


def _summarise_stalls(stalls: Stalls) -> StallsSummary:
    return stalls.runs, stalls.count, stalls.excess, stalls.latest, stalls.erratic


def _summarise_regime(regime: Regime) -> RegimeSummary:
    means = {
        action: MeanSummary(cell.x, cell.y, cell.weight, cell.runs, cell.seen, cell.imported)
        for action, cell in regime.cells.items()
    }
    return RegimeSummary(
        means, {action: list(each) for action, each in regime.comparisons.items()}, regime.calls, regime.relative
    )


def _restore_regime(summary: RegimeSummary, level: float) -> Regime:
    cells = {
        action: Cell(mean.offset, mean.log_time, mean.seen, mean.weight, runs=mean.runs, imported=mean.imported)
        for action, mean in summary.means.items()
    }
    for cell in cells.values():
        cell.level = level
    comparisons = {action: [Comparison(*pair) for pair in pairs] for action, pairs in summary.comparisons.items()}
    return Regime(cells, comparisons, summary.calls, summary.relative)

"""A site: one message size of one collective, with all that was asked for and measured there."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from nccl_tuner.learning.evidence.cell import SLOPE_SPREAD, STEEPEST, Cell
from nccl_tuner.learning.evidence.stalls import Stalls
from nccl_tuner.vocabulary import Action, Mask

MASKS_KEPT = 4
SIZES_AVERAGED = 50
RUNNING_TURNS = 2
COMPARISONS_KEPT = 40


class Comparison(NamedTuple):
    """A forced action and `default`, timed close together."""

    size_bytes: int
    advantage: float
    """The log of `default`'s time ÷ the action's."""


class Turn(NamedTuple):
    """A sample from a decision, which the next of another action may be compared with."""

    number: int = 0
    size_bytes: int = 0
    y: float | None = None
    """Less the level, and moved to the site's size. None if the level was in doubt."""
    seconds: float = 0.0
    level: float = 0.0
    witnessed: bool = False
    """Whether other sites showed the level in the same moment."""


@dataclass(slots=True)
class Regime:
    """What was measured at a site while the actions' relative speeds stayed the same."""

    cells: dict[Action, Cell] = field(default_factory=dict)
    comparisons: dict[Action, list[Comparison]] = field(default_factory=dict)
    """The latest of each forced action, oldest first."""
    calls: dict[Action, int] = field(default_factory=dict)
    """The real collectives that ran each action."""
    relative: bool = False
    """Whether the cells come from probes, and so say only how the actions stand to `default`."""

    def ran(self, action: Action, calls: int) -> None:
        self.calls[action] = self.calls.get(action, 0) + calls

    def compare(self, action: Action, comparison: Comparison) -> None:
        comparisons = self.comparisons.setdefault(action, [])
        comparisons.append(comparison)
        del comparisons[:-COMPARISONS_KEPT]

    def forget_comparisons(self, action: Action) -> None:
        """The action's speed has shifted. If it is `default`, that outdates every comparison."""
        if action is Action.DEFAULT:
            self.comparisons.clear()
        else:
            self.comparisons.pop(action, None)


@dataclass(slots=True)
class Tally:
    """What one action has done at one site."""

    decisions: int = 0
    rewards: int = 0
    stalls: Stalls = field(default_factory=Stalls)
    latest: Turn = field(default_factory=Turn)
    first_side: tuple[int, float] | None = None
    """If it has been A or B in the first two of A, B, A: the turn of B, and the advantage so far."""


@dataclass(slots=True)
class Demand:
    """A mask in use, and the round in which it was last sent."""

    mask: Mask
    asked: float


@dataclass(slots=True)
class Site:
    size_bytes: int
    x: float = 0.0
    """Where recent requests lie. It is 0 unless sizes that never recur are served here too."""
    born: float = 0.0
    """The round of the first request."""
    requests: int = 0
    calls: int = 0
    """The real collectives that all those requests stood for."""
    demands: list[Demand] = field(default_factory=list)
    """The last few distinct masks, the latest at the end."""
    offered: Demand | None = None
    """The latest mask that had any forced action."""
    tallies: dict[Action, Tally] = field(default_factory=dict)
    present: Regime = field(default_factory=Regime)
    former: Regime = field(default_factory=Regime)
    """How things were before the timings changed, and may be again."""
    slower_nearby: list[Action] = field(default_factory=list)
    """Those that an import found slower than `default` at another size which this site stands for."""
    turns: int = 0
    """How many samples have come from decisions."""
    slope: float = 0.5
    noise: float = 0.0
    """The variance of one sample's y, as far as this site's residuals show it."""
    residuals: int = 0

    def x_of(self, size_bytes: int) -> float:
        return 0.0 if size_bytes == self.size_bytes else math.log(size_bytes / self.size_bytes)

    def typical_size(self) -> int:
        return round(self.size_bytes * math.exp(self.x))

    def request(self, size_bytes: int, mask: Mask, calls: int, now: float) -> None:
        self.requests += 1
        self.calls += calls
        if self.x or size_bytes != self.size_bytes:
            self.x += (self.x_of(size_bytes) - self.x) / min(self.requests, SIZES_AVERAGED)
        if self.demands and self.demands[-1].mask == mask:
            self.demands[-1].asked = now
        else:
            others = [demand for demand in self.demands if demand.mask != mask]
            self.demands = [*others, Demand(mask, now)][-MASKS_KEPT:]
        if len(mask) > 1:
            self.offered = self.demands[-1]

    def known(self) -> bool:
        """Whether it was asked for or measured, and is not only another workload's hint."""
        return bool(self.demands or self.present.cells or self.present.comparisons)

    def is_running(self, tally: Tally) -> bool:
        """Whether its action ran so recently that its times show the level."""
        return tally.latest.number > 0 and self.turns - tally.latest.number <= RUNNING_TURNS

    def tally(self, action: Action) -> Tally:
        return self.tallies.get(action) or self.tallies.setdefault(action, Tally())

    def fit_slope(self, guess: float, noise: float) -> None:
        """Pool the cells' slopes. Time grows little faster than size, and rarely falls."""
        prior = noise / SLOPE_SPREAD**2
        xx = prior
        xy = prior * guess
        for cell in (*self.present.cells.values(), *self.former.cells.values()):
            share = prior / (cell.xx + prior)
            xx += share * cell.xx
            xy += share * cell.xy
        self.slope = min(max(xy / xx, 0.0), STEEPEST)

"""One collective's evidence: its sites, and what they share."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from nccl_tuner.context import Context, octave_of, slope_from_time
from nccl_tuner.learning.evidence.cell import Cell, Estimate
from nccl_tuner.learning.evidence.level import Level
from nccl_tuner.learning.evidence.site import Regime, Site, Tally
from nccl_tuner.learning.evidence.stalls import SERIES_MEMORY, SITE_MEMORY, Stalls
from nccl_tuner.vocabulary import Action, Collective

SITES_PER_OCTAVE = 6
SAME_SIZE = 0.005  # Sizes this close share a site, or padding would make one collective pay to learn several times.
STRANGERS_KEPT = 8
FIRST_NOISE = 0.05  # The assumed deviation of a log time, until residuals say otherwise.
LEAST_NOISE = 0.005
NOISE_MEMORY = 300  # Residuals, for the collective,
SITE_NOISE_MEMORY = 100  # and for a site,
POOLED_RESIDUALS = 30  # at which the collective's noise counts as this many.
HINT_SHIFT = 0.2  # How unlike a workload its hints are expected to be, in log time.
HINT_WEIGHT = 2.0
SUSPECT_SHARE = 0.03
ENOUGH_RUNS = 20  # To say that an action is free of the stalls that follow `default`.


class Wild(NamedTuple):
    """A sample that was held back, and by how much it missed."""

    site: int
    action: Action
    x: float
    y: float
    shift: float
    variance: float
    seen: float

    def same_cell(self, other: "Wild") -> bool:
        return self.site == other.site and self.action is other.action

    def agrees(self, other: "Wild") -> bool:
        tolerance = 2.5 * math.sqrt(self.variance + other.variance) + 0.1 * abs(self.shift)
        return self.shift * other.shift > 0 and abs(self.shift - other.shift) < tolerance


@dataclass(slots=True)
class Octave:
    """The sizes nearest to one power of two."""

    sites: list[int] = field(default_factory=list)
    strangers: list[int] = field(default_factory=list)
    """The latest sizes that were served by the nearest site. One that comes again gets its own."""


@dataclass(slots=True)
class Account:
    """Total times, in µs, of a job's real collectives."""

    untuned_us: float = 0.0
    spent_us: float = 0.0
    best_us: float = 0.0

    def add(self, other: "Account") -> None:
        self.untuned_us += other.untuned_us
        self.spent_us += other.spent_us
        self.best_us += other.best_us


@dataclass(slots=True)
class Series:
    """Time is counted in rounds: one round passes with as many requests as there are sites in use."""

    sites: dict[int, Site] = field(default_factory=dict)
    """By size."""
    octaves: dict[int, Octave] = field(default_factory=dict)
    in_use: int = 0
    now: float = 0.0
    samples: int = 0
    news: int = 0
    """Rises with whatever a policy should look at again: a new site or mask, a first sample, a surprise."""
    noise: float = FIRST_NOISE**2
    residuals: int = 3
    level: Level = field(default_factory=Level)
    held: list[Wild] = field(default_factory=list)
    lurched: int | None = None
    """A site at which a probe has just found `default`'s own time far from the last."""
    stalls: dict[Action, Stalls] = field(default_factory=dict)
    """Over all sites."""
    stall_share: float = 0.01
    changes: int = 0
    changed: float = 0.0
    """When the present regime began."""
    shift: float = 0.0
    """How far the log times that announced the present regime had moved."""
    herald: Wild | None = None
    """One of those samples."""
    returned: bool = False
    """Whether the present regime is an earlier one come back."""
    closed: Account = field(default_factory=Account)
    """That of the regimes which are no longer kept."""
    probing_us: float = 0.0

    def find(self, size_bytes: int) -> Site | None:
        """The size's own site, or else the nearest in its octave."""
        site = self.sites.get(size_bytes)
        if site is not None:
            return site
        octave = self.octaves.get(octave_of(size_bytes))
        if octave is None:
            return None
        return self.sites[min(octave.sites, key=lambda own: max(own / size_bytes, size_bytes / own))]

    def own_site(self, size_bytes: int) -> Site:
        """The size's own site, which is made if its octave has room."""
        octave = self.octaves.get(octave_of(size_bytes), Octave())
        if size_bytes not in self.sites and len(octave.sites) < SITES_PER_OCTAVE:
            self.add_site(Site(size_bytes))
        return self.site(size_bytes)

    def add_site(self, site: Site) -> None:
        self.octaves.setdefault(octave_of(site.size_bytes), Octave()).sites.append(site.size_bytes)
        self.sites[site.size_bytes] = site

    def site(self, size_bytes: int) -> Site:
        return self.find(size_bytes) or self.own_site(size_bytes)

    def request(self, context: Context, call_began: float) -> Site:
        """Count one request, of a call that began in the round `call_began`."""
        site = self.sites.get(context.size_bytes) or self._place(context.size_bytes, call_began)
        if not site.requests:
            self.in_use += 1
            site.born = self.now
        if not site.demands or site.demands[-1].mask != context.mask:
            self.news += all(demand.mask != context.mask for demand in site.demands)
        self.now += 1 / self.in_use
        site.request(context.size_bytes, context.mask, context.calls, self.now)
        return site

    def shift_site(self, site: Site, shift: float) -> None:
        """Move every action's time there alike."""
        for cell in (*site.present.cells.values(), *site.former.cells.values()):
            cell.y += shift
        self.held = [wild._replace(y=wild.y + shift) if wild.site == site.size_bytes else wild for wild in self.held]

    def noise_in(self, site: Site) -> float:
        """A site's noise, which leans on the collective's until it has many residuals of its own."""
        pooled = site.noise * site.residuals + self.noise * POOLED_RESIDUALS
        return pooled / (site.residuals + POOLED_RESIDUALS) + LEAST_NOISE**2

    def learn_noise(self, site: Site, square: float) -> None:
        if self.residuals < NOISE_MEMORY:
            self.residuals += 1
        self.noise += (square - self.noise) / self.residuals
        if site.residuals < SITE_NOISE_MEMORY:
            site.residuals += 1
        site.noise += (square - site.noise) / site.residuals

    def count_run(self, tally: Tally, action: Action) -> None:
        tally.stalls.ran(SITE_MEMORY)
        (self.stalls.get(action) or self.stalls.setdefault(action, Stalls())).ran(SERIES_MEMORY)

    def count_stall(self, site: Site, action: Action, shift: float) -> None:
        """One of the action's runs had a log time that was `shift` over the usual."""
        before = self.stall_penalty(site, action)
        site.tally(action).stalls.stalled(shift, self.now, len(self.sites))
        self.stalls.setdefault(action, Stalls()).stalled(shift, self.now)
        self.news += site.present.relative or self.stall_penalty(site, action) > before

    def stall_penalty(self, site: Site, action: Action) -> float:
        """What stalls add to the action's log time: those that follow it here, or at all sites more than `default`."""
        everywhere = self.stalls.get(action)
        if everywhere is None or not everywhere.count:
            return 0.0
        of_default = self.stalls.get(Action.DEFAULT) or Stalls()
        return max(
            site.tally(action).stalls.penalty(self.now), everywhere.penalty(self.now) - of_default.penalty(self.now)
        )

    def is_suspect(self, action: Action) -> bool:
        """Whether it has stalled clearly more often than `default`."""
        own = self.stalls.get(action) or Stalls()
        of_default = self.stalls.get(Action.DEFAULT) or Stalls()
        return own.share() > of_default.share() + SUSPECT_SHARE

    def stall_credit(self, site: Site, action: Action) -> float:
        """The penalty of `default`, once the action has run often enough to show whether it shares it."""
        return self.stall_penalty(site, Action.DEFAULT) if site.tally(action).stalls.runs > ENOUGH_RUNS else 0.0

    def estimates(self, site: Site, regime: Regime) -> dict[Action, Estimate]:
        """Each cell's log time without stalls or the level, at the size that its site is asked for."""
        noise = self.noise_in(site)
        return {a: Estimate(*cell.at(site.x, site.slope, self.now, noise)) for a, cell in regime.cells.items()}

    def times_us(self, site: Site, regime: Regime | None = None) -> dict[Action, float]:
        """Each measured action's mean time, in the present regime or the one given, with the stalls that follow it."""
        return {
            action: math.exp(estimate.mean + self.stall_penalty(site, action))
            for action, estimate in self.estimates(site, regime or site.present).items()
        }

    def fit_slopes(self) -> None:
        """Where sizes vary at a site, so that a larger message is not taken for a slower action."""
        measured = [site for _, site in sorted(self.sites.items()) if site.present.cells]
        for place, site in enumerate(measured):
            if all(cell.x == site.x for cell in site.present.cells.values()):
                continue
            around = measured[max(place - 1, 0) : place + 2]
            near = [other for other in around if 1 / 3 < other.size_bytes / site.size_bytes < 3]
            span = math.log(near[-1].size_bytes / near[0].size_bytes)
            if span > math.log(1.3):
                guess = (_fastest(near[-1]) - _fastest(near[0])) / span
            else:
                guess = slope_from_time(_fastest(site))
            site.fit_slope(min(max(guess, 0.0), 1.0), self.noise_in(site))

    def as_hint(self) -> Self:
        """These measurements as weak evidence for a similar workload: a former regime, which the first samples test."""
        hint = type(self)(shift=HINT_SHIFT)
        for size_bytes, site in self.sites.items():
            copy = hint.own_site(size_bytes)
            copy.x = site.x
            copy.slope = site.slope
            for action, cell in site.present.cells.items():
                weight = min(cell.weight, HINT_WEIGHT)
                copy.former.cells[action] = Cell(cell.x, cell.y, 0.0, weight, runs=cell.runs, imported=True)
        return hint

    def _place(self, size_bytes: int, call_began: float) -> Site:
        """Sizes that recur, or are asked for together, may have different winners. Those that wander share a site."""
        nearest = self.find(size_bytes)
        if nearest and abs(nearest.x_of(size_bytes)) < SAME_SIZE:
            return nearest
        if nearest is None or not nearest.demands or nearest.demands[-1].asked > call_began:
            return self.own_site(size_bytes)
        octave = self.octaves[octave_of(size_bytes)]
        if size_bytes in octave.strangers:
            return self.own_site(size_bytes)
        octave.strangers = [*octave.strangers, size_bytes][-STRANGERS_KEPT:]
        return nearest


Evidence = dict[Collective, Series]


def _fastest(site: Site) -> float:
    return min(cell.y - site.slope * cell.x for cell in site.present.cells.values())

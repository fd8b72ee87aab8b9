"""Running statistics for one octave of message sizes.

Throughout, y is the log of a time, x the log of a size over its bucket's power of two, and `now` is in rounds.
"""

import math
from dataclasses import dataclass, field

from nccl_tuner.vocabulary import Action, Collective, Mask, mask_of

MEMORY = 100.0  # A mean rests on at most this many samples, so that it can follow a slow change.
WANDER = 0.0008  # How far a log time is expected to move per √round.
STEEPEST = 1.2  # Of log time against log size.
HEARSAY_FADE = 0.002  # Per round, the deviation added to a time that no job has confirmed: it may be stale.
SLOPE_SPREAD = 0.28  # How far an action's dy/dx is expected to be from its bucket's.
MASKS_KEPT = 4
STALLS_HALF_LIFE = 1000.0  # Rounds, so that an erratic action is given another chance.


@dataclass(slots=True)
class Cell:
    """The samples of one action in one bucket, as a weighted least-squares line."""

    x: float
    y: float
    seen: float
    weight: float = 1.0
    xx: float = 0.0
    xy: float = 0.0
    runs: int = 1
    lean: float = 0.0
    """The recent mean of residuals, in deviations: far from 0 after a shift too small to look wild."""
    hearsay: bool = False

    def drift(self, now: float) -> float:
        """The variance that has built up since the last sample."""
        age = now - self.seen
        return min(HEARSAY_FADE * age, 1) ** 2 if self.hearsay else WANDER**2 * age

    def add(self, x: float, y: float, now: float, noise: float) -> None:
        kept = min(noise / (noise / self.weight + self.drift(now)), MEMORY)
        dx, dy, fade = x - self.x, y - self.y, kept / self.weight
        self.weight = kept + 1
        self.x += dx / self.weight
        self.y += dy / self.weight
        self.xx = fade * self.xx + dx * (x - self.x)
        self.xy = fade * self.xy + dx * (y - self.y)
        self.seen, self.hearsay = now, False
        self.runs += 1

    def at(self, x: float, slope: float, now: float, noise: float) -> tuple[float, float]:
        """The mean and variance of the expected y at x, given the bucket's slope as a prior."""
        variance = noise / self.weight + self.drift(now)
        if not (dx := x - self.x):
            return self.y, variance
        prior = noise / SLOPE_SPREAD**2
        own_slope = (self.xy + prior * slope) / (self.xx + prior)
        return self.y + own_slope * dx, variance + noise * dx * dx / (self.xx + prior)


@dataclass(slots=True)
class Tally:
    """What one action has done in one bucket, in any regime."""

    decisions: int = 0
    rewards: int = 0
    billed: int = 0
    """Rewards from earlier regimes, whose cost is already counted."""
    stalls: float = 0.0
    """Their share of about the last 64 rewards, as of the round `stalled`."""
    stalled: float = 0.0

    def stall_share(self, now: float) -> float:
        return self.stalls * math.pow(0.5, (now - self.stalled) / STALLS_HALF_LIFE)

    def stall(self, now: float) -> None:
        self.stalls, self.stalled = self.stall_share(now) + 1 / 64, now


@dataclass(slots=True)
class Demand:
    """A mask in use, and the round in which it was last sent."""

    mask: Mask
    asked: float


@dataclass(slots=True)
class Bucket:
    """Requests and measurements for the sizes nearest to one power of two."""

    x: float
    """Where in the octave recent requests lie."""
    born: float = 0.0
    """The round of the first request."""
    requests: int = 0
    demands: list[Demand] = field(default_factory=list)
    """The last few distinct masks, the latest at the end."""
    tallies: dict[Action, Tally] = field(default_factory=dict)
    cells: dict[Action, Cell] = field(default_factory=dict)
    former: dict[Action, Cell] = field(default_factory=dict)
    """The cells of the other regime: how things were before the cluster changed, and may be again."""
    slope: float = 0.5
    noise: float = 0.0
    """The variance of one sample's y, as far as this bucket's residuals show it."""
    residuals: int = 0

    def request(self, x: float, mask: Mask, action: Action, now: float) -> None:
        self.requests += 1
        if x != self.x:
            self.x += (x - self.x) / min(self.requests, 50)
        self.tally(action).decisions += 1
        if self.demands and self.demands[-1].mask == mask:
            self.demands[-1].asked = now
        else:
            self.demands = [*(other for other in self.demands if other.mask != mask), Demand(mask, now)][-MASKS_KEPT:]

    def known(self) -> bool:
        """Whether it was asked for or measured, and is not only another workload's hint."""
        return bool(self.demands or self.cells)

    def latest_mask(self, collective: Collective) -> Mask:
        """What jobs last allowed, or else the safe set. What was imported has no say."""
        return self.demands[-1].mask if self.demands else mask_of(collective)

    def tally(self, action: Action) -> Tally:
        return self.tallies.get(action) or self.tallies.setdefault(action, Tally())

    def fit_slope(self, guess: float, noise: float) -> None:
        """Pool the cells' slopes. Time grows little faster than size, and rarely falls."""
        prior = noise / SLOPE_SPREAD**2
        xx, xy = prior, prior * guess
        for cell in (*self.cells.values(), *self.former.values()):
            share = prior / (cell.xx + prior)
            xx, xy = xx + share * cell.xx, xy + share * cell.xy
        self.slope = min(max(xy / xx, 0.0), STEEPEST)


def slope_from_time(y: float) -> float:
    """A first guess at dy/dx: 0 for times well under 50 µs, where latency rules, and 1 for those well over."""
    return 1 / (1 + math.exp(1.5 * (math.log(50) - y)))


def moved(time_us: float, factor: float) -> float:
    """A guess at the time for a size `factor` times as large, within an octave."""
    return time_us * math.pow(factor, slope_from_time(math.log(time_us)))

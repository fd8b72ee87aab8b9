"""Running statistics for one octave of message sizes.

Throughout, y is the log of a time and x the log of a size over its bucket's power of two.
"""

import math
from dataclasses import dataclass, field

from tuner.vocabulary import Action, Mask

MEMORY = 100.0  # A mean rests on at most this many samples, so that it can follow a slow change.
WANDER = 0.001  # How far a log time is expected to move per √round.
SLOPE_SPREAD = 0.25  # How far an action's dy/dx is expected to be from its bucket's.
MASKS_KEPT = 4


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
    """The recent mean of residuals, in standard deviations: far from 0 after a shift too small to look wild."""

    def add(self, x: float, y: float, now: float, noise: float) -> None:
        kept = min(noise / self._variance(now, noise), MEMORY)
        dx, dy, fade = x - self.x, y - self.y, kept / self.weight
        self.weight = kept + 1
        self.x += dx / self.weight
        self.y += dy / self.weight
        self.xx = fade * self.xx + dx * (x - self.x)
        self.xy = fade * self.xy + dx * (y - self.y)
        self.seen = now
        self.runs += 1

    def at(self, x: float, slope: float, now: float, noise: float) -> tuple[float, float]:
        """The mean and variance of the expected y at x, given the bucket's slope as a prior."""
        dx, prior = x - self.x, noise / SLOPE_SPREAD**2
        own_slope = (self.xy + prior * slope) / (self.xx + prior)
        return self.y + own_slope * dx, self._variance(now, noise) + noise * dx * dx / (self.xx + prior)

    def _variance(self, now: float, noise: float) -> float:
        return noise / self.weight + WANDER**2 * (now - self.seen)


@dataclass(slots=True)
class Bucket:
    """Requests and measurements for the sizes nearest to one power of two."""

    x: float
    """Where in the octave recent requests lie."""
    born: float
    asked: float
    requests: int = 0
    masks: list[Mask] = field(default_factory=list)
    """The last few distinct masks, the latest at the end."""
    decisions: dict[Action, int] = field(default_factory=dict)
    rewards: dict[Action, int] = field(default_factory=dict)
    cells: dict[Action, Cell] = field(default_factory=dict)
    former: dict[Action, Cell] = field(default_factory=dict)
    """The cells of the other regime: how things were before the cluster changed, and may be again."""
    slope: float = 0.5
    noise: float = 0.0
    """The variance of one sample's y, as far as this bucket's residuals show it."""
    residuals: float = 0.0

    def request(self, x: float, mask: Mask, action: Action, now: float) -> None:
        self.requests += 1
        self.x += (x - self.x) / min(self.requests, 50)
        self.asked = now
        self.decisions[action] = self.decisions.get(action, 0) + 1
        if not self.masks or self.masks[-1] != mask:
            self.masks = [*(other for other in self.masks if other != mask), mask][-MASKS_KEPT:]

    def latest_mask(self) -> Mask:
        return self.masks[-1]

    def fit_slope(self, guess: float, noise: float) -> None:
        """Pool the cells' slopes. Time grows no faster than size, and rarely falls."""
        prior = noise / SLOPE_SPREAD**2
        shares = [(cell, prior / (cell.xx + prior)) for cell in (*self.cells.values(), *self.former.values())]
        xy = sum(cell.xy * share for cell, share in shares) + prior * guess
        xx = sum(cell.xx * share for cell, share in shares) + prior
        self.slope = min(max(xy / xx, 0.0), 1.2)


def slope_from_time(y: float) -> float:
    """dy/dx of latency + size/bandwidth, for a typical latency of 30 µs."""
    return 1 / (1 + 2 * math.exp(1.5 * (math.log(30) - y)))

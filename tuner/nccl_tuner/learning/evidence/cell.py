"""The running mean of one action's time at one size.

Throughout the evidence, y is the log of a time, x the log of a size over its site's, and `now` is in rounds.
"""

from dataclasses import dataclass
from typing import NamedTuple

MEMORY = 100.0  # A mean rests on at most this many samples, so that it can follow a slow change.
WANDER = 0.0008  # How far a log time is expected to move per √round.
IMPORT_FADE = 0.002  # Per round, the deviation added to a time that no job has confirmed: it may be stale.
STEEPEST = 1.2  # Of log time against log size.
SLOPE_SPREAD = 0.28  # How far an action's dy/dx is expected to be from its site's.


class Estimate(NamedTuple):
    """Of a log time."""

    mean: float
    variance: float


@dataclass(slots=True)
class Cell:
    """Samples as a weighted least-squares line, since the sizes that share a site may differ."""

    x: float
    y: float
    seen: float
    """The round of the latest sample."""
    weight: float = 1.0
    xx: float = 0.0
    xy: float = 0.0
    runs: int = 1
    lean: float = 0.0
    """The recent mean of residuals, in deviations: far from 0 after a shift too small to look wild."""
    level: float = 0.0
    """The cluster's usual level at the latest sample."""
    imported: bool = False
    """Whether it was measured elsewhere, and not yet by this workload's jobs."""

    def drift(self, now: float) -> float:
        """The variance that has built up since the last sample."""
        age = now - self.seen
        if self.imported:
            return min(IMPORT_FADE * age, 1) ** 2
        return WANDER**2 * age

    def add(self, x: float, y: float, now: float, noise: float, staleness: float = 0.0) -> None:
        """`staleness` is a variance by which the earlier samples may be out of date, besides their drift."""
        kept = min(noise / (noise / self.weight + self.drift(now) + staleness), MEMORY)
        fade = kept / self.weight
        self.weight = kept + 1
        dx = x - self.x
        self.x += dx / self.weight
        self.y += (y - self.y) / self.weight
        self.xx = fade * self.xx + dx * (x - self.x)
        self.xy = fade * self.xy + dx * (y - self.y)
        self.seen = now
        self.imported = False
        self.runs += 1

    def at(self, x: float, slope: float, now: float, noise: float) -> tuple[float, float]:
        """The mean and variance of the expected y at x, given the site's slope as a prior."""
        variance = noise / self.weight + self.drift(now)
        dx = x - self.x
        if not dx:
            return self.y, variance
        prior = noise / SLOPE_SPREAD**2
        own_slope = (self.xy + prior * slope) / (self.xx + prior)
        return self.y + own_slope * dx, variance + noise * dx * dx / (self.xx + prior)

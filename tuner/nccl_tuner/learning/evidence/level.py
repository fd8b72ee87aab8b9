"""The level: how slow the whole cluster is just now, as a log factor on every time.

It is taken out of each sample, so that a slow moment is not held against the action that happened to run in it.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

BAND = 3.0  # Deviations within which two residuals agree.
LEAST_JUMP = 0.03
INERTIA = 6.0  # Between jumps, the level moves by n / (n + INERTIA) of the mean of n residuals.
DISSENT = 1 / 8  # The share of sites that may stay as they were in a jump.
UNREST_STEP = 0.1


@dataclass(slots=True)
class Level:
    value: float = 0.0
    streak: list[float] = field(default_factory=list)
    """The latest residuals, while they all point to one jump but are too few to believe."""
    unrest: float = 0.0
    """The recent mean square of its jumps, per moment."""

    def jump(self, residuals: Sequence[float], noise: float, quorum: int) -> float:
        """Take one moment's residuals of actions that were already running. If `quorum` of them have moved together,
        and no others have stayed put, the level follows. Returns how far it moved."""
        centre = statistics.median(residuals)
        band = BAND * math.sqrt(noise)
        moved = 0.0
        if abs(centre) < max(band / math.sqrt(len(residuals)), LEAST_JUMP) or _dissent(residuals, centre, band):
            self.streak.clear()
        else:
            tolerance = band + 0.1 * abs(centre)
            self.streak = [residual for residual in (*self.streak, *residuals) if abs(residual - centre) < tolerance]
            if len(self.streak) >= quorum:
                moved = statistics.median(self.streak)
                self.streak.clear()
        self.value += moved
        self.unrest += UNREST_STEP * (min(moved * moved, 1) - self.unrest)
        return moved

    def follow(self, calm: Sequence[float]) -> None:
        """Follow a gradual change, from residuals that are not wild."""
        self.value += sum(calm) / (len(calm) + INERTIA)


def _dissent(residuals: Sequence[float], centre: float, band: float) -> bool:
    unmoved = sum(abs(residual) < band < abs(residual - centre) for residual in residuals)
    return unmoved > DISSENT * len(residuals)

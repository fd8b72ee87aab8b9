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
USUAL_STEP = 0.1
FIRST_UNSHARED = 0.5  # Of a lasting move, the share that actions which were not running are expected to have missed.
SHARING_PRIOR = 0.05  # That guess counts as one move whose square is this.
NOTABLE = 0.2  # A move of the level is reported if it is this large,
LASTING = 20  # and lasts this many moments.


@dataclass(slots=True)
class Level:
    value: float = 0.0
    usual: float = 0.0
    """Its recent mean, which a brief spell hardly moves."""
    streak: list[float] = field(default_factory=list)
    """The latest residuals, while they all point to one jump but are too few to believe."""
    unrest: float = 0.0
    """The recent mean square, per moment, of jumps that came hard upon another."""
    echo: float = 0.0
    """The square of its last jump, halved with each moment since."""
    reported: float = 0.0
    """Where it was at its last lasting move,"""
    last_move: float = 0.0
    """and how large that move was."""
    moves: int = 0
    moments_away: int = 0
    missed: float = FIRST_UNSHARED * SHARING_PRIOR
    tested: float = SHARING_PRIOR
    """The two sums of the least-squares fit in `learn_sharing`."""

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
        self.unrest += UNREST_STEP * (min(moved * moved, self.echo) - self.unrest)
        self.echo = min(moved * moved, 1) or self.echo / 2
        return moved

    def follow(self, calm: Sequence[float]) -> None:
        """Follow a gradual change, from residuals that are not wild."""
        self.value += sum(calm) / (len(calm) + INERTIA)
        self.usual += USUAL_STEP * (self.value - self.usual)
        self.moments_away = self.moments_away + 1 if abs(self.value - self.reported) > NOTABLE else 0
        if self.moments_away >= LASTING:
            self.last_move = self.value - self.reported
            self.reported = self.value
            self.moves += 1
            self.moments_away = 0

    def go_back(self, value: float) -> None:
        """Its rise from there was not the cluster's after all."""
        self.value = self.usual = self.reported = value

    def staleness(self, then: float) -> float:
        """The variance of a mean from when the level was usually `then`: its action may not have moved along."""
        return (min(max(self.missed / self.tested, 0), 1) * (self.usual - then)) ** 2

    def learn_sharing(self, then: float, residual: float) -> None:
        """Such an action has run again, and its residual shows how much of the move it missed."""
        move = self.usual - then
        self.missed -= residual * move
        self.tested += move * move


def _dissent(residuals: Sequence[float], centre: float, band: float) -> bool:
    unmoved = sum(abs(residual) < band < abs(residual - centre) for residual in residuals)
    return unmoved > DISSENT * len(residuals)

"""Stalls are kept out of the means, as noise. Those that keep following one action are charged to it."""

import math
from dataclasses import dataclass

SITE_MEMORY = 48.0  # Runs.
SERIES_MEMORY = 200.0
HALF_LIFE = 1000.0  # Rounds, so that an erratic action is given another chance.
LEAST_STALL = math.log(1.5)
LARGEST_STALL = math.log(20)  # So that one time in the wrong unit cannot condemn an action.
CHANCE_SHARE = 0.03  # Any action may stall in this share of its runs,
CHANCE_DEVIATIONS = 2.1  # and this many deviations more often, by chance alone.


@dataclass(slots=True)
class Stalls:
    """Fading sums over one action's latest runs, at one site or at all of them."""

    runs: float = 0.0
    count: float = 0.0
    excess: float = 0.0
    """Σ (a stall's time ÷ the usual time − 1)."""
    latest: float = 0.0
    """The round of the latest stall."""
    erratic: bool = False
    """Whether there have been more than chance explains. It holds until they are clearly rare again."""

    def ran(self, memory: float) -> None:
        kept = 1 - 1 / memory
        self.runs = self.runs * kept + 1
        if self.count:
            self.count *= kept
            self.excess *= kept
            self.erratic &= self.count > CHANCE_SHARE * self.runs

    def stalled(self, shift: float, now: float, sites: int = 1) -> None:
        """One of the runs had a log time that was `shift` over the usual. Among many `sites`, some are unlucky."""
        if shift > LEAST_STALL:
            kept = self._kept(now)
            self.count = self.count * kept + 1
            self.excess = self.excess * kept + math.expm1(min(shift, LARGEST_STALL))
            self.latest = now
            expected = CHANCE_SHARE * self.runs
            self.erratic |= self.count > expected + CHANCE_DEVIATIONS * math.sqrt(max(expected, 1)) + math.log(sites)

    def share(self) -> float:
        return self.count / self.runs if self.count else 0.0

    def penalty(self, now: float) -> float:
        """What they add to the log of the action's mean time."""
        return math.log1p(self.excess * self._kept(now) / self.runs) if self.erratic else 0.0

    def _kept(self, now: float) -> float:
        return math.pow(0.5, (now - self.latest) / HALF_LIFE)

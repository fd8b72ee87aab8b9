"""One collective's measurements: noise is learned, wild samples are held back, and changes are detected."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from tuner.context import Choice, locate
from tuner.evidence.bucket import Bucket, Cell, slope_from_time
from tuner.vocabulary import Action

FIRST_NOISE = 0.05  # The assumed deviation of a log time, until residuals say otherwise.
LEAST_NOISE = 0.005
WILD = 4.0  # A residual of this many deviations is not noise.
LEAST_CHANGE = 0.1  # Nor is a shift in log time below this worth calling wild.
WITNESSES = 4  # Wild samples that must agree on a change; one that repeats in its cell counts twice.
LEAN_STEP, LEAN_LIMIT = 0.12, 1.5


class Wild(NamedTuple):
    """A sample that was held back, and by how much it missed."""

    bucket: int
    action: Action
    x: float
    y: float
    shift: float
    variance: float
    seen: float

    def agrees(self, other: "Wild") -> bool:
        tolerance = 2.5 * math.sqrt(self.variance + other.variance) + 0.1 * abs(self.shift)
        return self.shift * other.shift > 0 and abs(self.shift - other.shift) < tolerance


@dataclass(slots=True)
class Series:
    """Time is counted in rounds: one round passes with as many decisions as there are buckets."""

    buckets: dict[int, Bucket] = field(default_factory=dict)
    now: float = 0.0
    noise: float = FIRST_NOISE**2
    residuals: float = 3.0
    held: list[Wild] = field(default_factory=list)
    changes: int = 0
    changed: float = 0.0
    """When the present regime began."""
    shift: float = 0.0
    """How far the log times that announced the present regime had moved."""
    returned: bool = False
    """Whether the present regime is an earlier one come back."""
    lost: float = 0.0
    """What earlier regimes add to `time_lost`."""

    def record(self, choice: Choice) -> None:
        index, x = locate(choice.context.size_bytes)
        bucket = self._bucket(index, x)
        self.now += 1 / len(self.buckets)
        bucket.request(x, choice.context.mask, choice.action, self.now)

    def measure(self, choice: Choice, time_us: float) -> bool:
        """Take in one sample. Returns whether it was news: a cell's first, or proof that a cell was wrong."""
        (index, x), y, action = locate(choice.context.size_bytes), math.log(time_us), choice.action
        bucket = self._bucket(index, x)
        bucket.rewards[action] = bucket.rewards.get(action, 0) + 1
        cell = bucket.cells.get(action)
        if cell is None:
            if not bucket.cells and not bucket.former:
                bucket.slope = slope_from_time(y)
            bucket.cells[action] = Cell(x, y, self.now)
            return True

        noise = self.noise_in(bucket)
        mean, variance = cell.at(x, bucket.slope, self.now, noise)
        shift, variance = y - mean, variance + noise
        z = shift / math.sqrt(variance)
        if abs(z) > WILD and abs(shift) > LEAST_CHANGE:
            self._learn_noise(bucket, 4 * noise)
            return self._weigh(Wild(index, action, x, y, shift, variance, self.now))

        if self.held:
            self.held = [wild for wild in self.held if wild.bucket != index or wild.action is not action]
        self._learn_noise(bucket, noise * min(z * z, 9))
        cell.add(x, y, self.now, noise)
        cell.lean += LEAN_STEP * (z - cell.lean)
        if abs(cell.lean) > LEAN_LIMIT:
            bucket.cells[action] = Cell(x, mean + cell.lean * math.sqrt(variance), self.now, 3.0, runs=cell.runs)
            return True
        return False

    def noise_in(self, bucket: Bucket) -> float:
        """A bucket's noise, which leans on the collective's until it has many residuals of its own."""
        return max((bucket.noise * bucket.residuals + self.noise * 30) / (bucket.residuals + 30), LEAST_NOISE**2)

    def estimates(self, bucket: Bucket, cells: dict[Action, Cell]) -> dict[Action, tuple[float, float]]:
        """The mean and variance of each cell's log time, at the size that its bucket is asked for."""
        noise = self.noise_in(bucket)
        return {action: cell.at(bucket.x, bucket.slope, self.now, noise) for action, cell in cells.items()}

    def time_lost(self) -> float:
        """Σ (time ÷ the best action's time − 1) over all measured runs, each against the best of its own regime."""
        lost = self.lost
        for bucket in self.buckets.values():
            if estimates := self.estimates(bucket, bucket.cells):
                best, _ = min(estimates.values(), key=lambda estimate: estimate[0] + 2 * math.sqrt(estimate[1]))
                lost += sum(bucket.cells[a].runs * math.expm1(max(y - best, 0)) for a, (y, _) in estimates.items())
        return lost

    def as_hint(self) -> Self:
        """These measurements as weak evidence for a similar workload: a former regime, which the first samples test."""
        hint = type(self)(shift=0.2)
        for index, bucket in self.buckets.items():
            former = {action: Cell(cell.x, cell.y, 0.0, min(cell.weight, 2)) for action, cell in bucket.cells.items()}
            hint.buckets[index] = Bucket(bucket.x, born=0.0, asked=0.0, former=former, slope=bucket.slope)
        return hint

    def _bucket(self, index: int, x: float) -> Bucket:
        if (bucket := self.buckets.get(index)) is None:
            bucket = self.buckets[index] = Bucket(x, born=self.now, asked=self.now)
        return bucket

    def _learn_noise(self, bucket: Bucket, square: float) -> None:
        self.residuals = min(self.residuals + 1, 300)
        self.noise += (square - self.noise) / self.residuals
        bucket.residuals = min(bucket.residuals + 1, 100)
        bucket.noise += (square - bucket.noise) / bucket.residuals

    def _weigh(self, wild: Wild) -> bool:
        """Decide whether a wild sample is a stall, a correction of a thin cell, or the sign of a change."""
        bucket = self.buckets[wild.bucket]
        cell = bucket.cells[wild.action]
        self.held = [other for other in self.held if self.now - other.seen < 10][-64:]
        repeats = [other for other in self.held if other[:2] == wild[:2] and other.agrees(wild)]

        if cell.runs < 2:
            # One sample against another. Stalls only slow things down, so the faster is believed.
            if wild.shift < 0 or repeats:
                bucket.cells[wild.action] = Cell(wild.x, wild.y, self.now)
                self.held = [other for other in self.held if other[:2] != wild[:2]]
                return True
            self.held.append(wild)
            return False

        witnesses = [*(other for other in self.held if other.agrees(wild)), wild]
        recovered = wild.shift < 0 and self._matches_former(wild)
        if recovered or len(witnesses) + len(repeats) >= WITNESSES:
            self._change_regime(witnesses)
            return True
        self.held.append(wild)
        return False

    def _matches_former(self, wild: Wild) -> bool:
        bucket = self.buckets[wild.bucket]
        if (former := bucket.former.get(wild.action)) is None:
            return False
        noise = self.noise_in(bucket)
        mean, variance = former.at(wild.x, bucket.slope, self.now, noise)
        return abs(wild.y - mean) < min(3 * math.sqrt(variance + noise), abs(wild.shift) / 2)

    def _change_regime(self, witnesses: list[Wild]) -> None:
        # A return that is contradicted at once was a third state, not the old one.
        contradicted = self.returned and self.now - self.changed < 5
        self.returned = not contradicted and 2 * sum(map(self._matches_former, witnesses)) > len(witnesses)
        self.lost = self.time_lost()
        buckets = self.buckets.values()
        present_is_richer = sum(len(bucket.cells) - len(bucket.former) for bucket in buckets) >= 0
        for bucket in buckets:
            present = {action: replace(cell, runs=2, lean=0.0) for action, cell in bucket.cells.items()}
            bucket.cells = bucket.former if self.returned else {}
            if self.returned or present_is_richer:
                bucket.former = present
        for wild in witnesses:
            self.buckets[wild.bucket].cells.setdefault(wild.action, Cell(wild.x, wild.y, self.now, runs=2))
        self.held, self.changed, self.shift = [], self.now, witnesses[-1].shift
        self.changes += 1

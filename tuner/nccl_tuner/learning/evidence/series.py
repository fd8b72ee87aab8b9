"""One collective's measurements: noise is learned, wild samples are held back, and changes are detected."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from nccl_tuner.learning.evidence.bucket import Bucket, Cell, Tally, slope_from_time
from nccl_tuner.vocabulary import Action, Mask

FIRST_NOISE = 0.05  # The assumed deviation of a log time, until residuals say otherwise.
LEAST_NOISE = 0.005
WILD = 4.0  # A residual of this many deviations is not noise,
LEAST_WILD = 0.1  # provided that it is this large in log time.
ABSURD = 2.5  # A shift this large, 12-fold, may be a wrong unit. It is believed only when it is repeated.
FALSE_ALARM = 3e-6  # Wild samples announce a change once stalls would explain them less often than this.
CHANCE_STALLS = 0.1  # An action may stall this much more often than the others by chance alone.
STALL_COST = 4.0  # A stall is taken to add this many times the usual time.
LEAN_STEP, LEAN_LIMIT = 0.12, 1.5
BRIEF = 5.0  # A regime that ends within this many rounds was a glitch, and is not worth remembering.
MOST_HELD = 64
HINT_SHIFT = 0.2  # How unlike a workload its hints are expected to be.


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
    """Time is counted in rounds: one round passes with as many decisions as there are buckets in use."""

    buckets: dict[int, Bucket] = field(default_factory=dict)
    in_use: int = 0
    now: float = 0.0
    samples: int = 0
    noise: float = FIRST_NOISE**2
    residuals: int = 3
    held: list[Wild] = field(default_factory=list)
    stall_share: float = 0.01
    changes: int = 0
    changed: float = 0.0
    """When the present regime began."""
    shift: float = 0.0
    """How far the log times that announced the present regime had moved."""
    returned: bool = False
    """Whether the present regime is an earlier one come back."""
    lost: float = 0.0
    """What earlier regimes add to `time_lost`."""

    def record(self, index: int, x: float, mask: Mask, action: Action) -> None:
        bucket = self.bucket(index, x)
        if not bucket.requests:
            self.in_use, bucket.born = self.in_use + 1, self.now
        self.now += 1 / self.in_use
        bucket.request(x, mask, action, self.now)

    def measure(self, index: int, x: float, action: Action, time_us: float) -> bool:
        """Take in one sample. Returns whether it was news: a cell's first, or a sign that a cell is wrong."""
        bucket, y = self.bucket(index, x), math.log(time_us)
        tally = bucket.tally(action)
        tally.rewards += 1
        tally.stalls *= 63 / 64
        self.samples += 1
        if (cell := bucket.cells.get(action)) is None:
            self._first_sample(index, x, action, y)
            return True

        noise = self.noise_in(bucket)
        mean, variance = cell.at(x, bucket.slope, self.now, noise)
        shift, variance = y - mean, variance + noise
        z = shift / math.sqrt(variance)
        if abs(z) > WILD and abs(shift) > LEAST_WILD:
            self._learn_noise(bucket, 3 * noise)
            return self._weigh(Wild(index, action, x, y, shift, variance, self.now))

        self.stall_share *= 1 - 1 / min(self.samples + 100, 1000)
        if self.held:
            self._dismiss(index, action)
        self._learn_noise(bucket, noise * min(z * z, 9))
        cell.add(x, y, self.now, noise)
        cell.lean += LEAN_STEP * (z - cell.lean)
        if abs(cell.lean) > LEAN_LIMIT:
            bucket.cells[action] = Cell(x, mean + cell.lean * math.sqrt(variance), self.now, weight=3.0, runs=3)
            return True
        return False

    def noise_in(self, bucket: Bucket) -> float:
        """A bucket's noise, which leans on the collective's until it has many residuals of its own."""
        return (bucket.noise * bucket.residuals + self.noise * 30) / (bucket.residuals + 30) + LEAST_NOISE**2

    def estimates(self, bucket: Bucket, cells: dict[Action, Cell]) -> dict[Action, tuple[float, float]]:
        """The mean and variance of each cell's log time, at the size that its bucket is asked for."""
        noise = self.noise_in(bucket)
        return {action: cell.at(bucket.x, bucket.slope, self.now, noise) for action, cell in cells.items()}

    def fit_slopes(self) -> None:
        """Where sizes vary within a bucket, so that a larger message is not taken for a slower action."""
        fastest = {i: min(c.y - b.slope * c.x for c in b.cells.values()) for i, b in self.buckets.items() if b.cells}
        for index, y in fastest.items():
            bucket = self.buckets[index]
            if any(cell.x != bucket.x for cell in bucket.cells.values()):
                low, high = (index + side if index + side in fastest else index for side in (-1, 1))
                guess = (
                    (fastest[high] - fastest[low]) / (high - low) / math.log(2) if high > low else slope_from_time(y)
                )
                bucket.fit_slope(min(max(guess, 0.0), 1.0), self.noise_in(bucket))

    def stall_penalties(self) -> dict[tuple[int, Action], float]:
        """Stalls are kept out of the means, but an action that stalls far more than the others really is slow."""
        tallies = [(i, a, t) for i, bucket in self.buckets.items() for a, t in bucket.tallies.items() if t.stalls]
        penalties = {}
        for index, action, tally in tallies:
            if tally.stalls > CHANCE_STALLS:
                others = [t.stall_share(self.now) for _, a, t in tallies if a is not action and t.rewards > 32]
                excess = tally.stall_share(self.now) - sum(others) / max(len(others), 1)
                penalties[index, action] = math.log1p(STALL_COST * excess) if excess > CHANCE_STALLS else 0.0
        return penalties

    def time_lost(self) -> float:
        """Σ (time ÷ the best action's time − 1) over all measured runs, each against the best of its own regime."""
        lost = self.lost
        for bucket in self.buckets.values():
            if estimates := self.estimates(bucket, bucket.cells):
                best, _ = min(estimates.values(), key=lambda estimate: estimate[0] + 2 * math.sqrt(estimate[1]))
                for action, (y, _) in estimates.items():
                    tally = bucket.tallies[action]
                    lost += (tally.rewards - tally.billed) * math.expm1(max(y - best, 0))
        return lost

    def as_hint(self) -> Self:
        """These measurements as weak evidence for a similar workload: a former regime, which the first samples test."""
        hint = type(self)(shift=HINT_SHIFT)
        for index, bucket in self.buckets.items():
            former = {
                a: Cell(c.x, c.y, 0.0, min(c.weight, 2), runs=c.runs, hearsay=True) for a, c in bucket.cells.items()
            }
            tallies = {action: Tally() for action in former}
            hint.buckets[index] = Bucket(bucket.x, tallies=tallies, former=former, slope=bucket.slope)
        return hint

    def bucket(self, index: int, x: float) -> Bucket:
        return self.buckets.get(index) or self.buckets.setdefault(index, Bucket(x))

    def _first_sample(self, index: int, x: float, action: Action, y: float) -> None:
        """A cell's first sample has only the bucket's best to be checked against."""
        bucket = self.buckets[index]
        if not bucket.cells and not bucket.former:
            bucket.slope = slope_from_time(y)
        shift = y - min((cell.y for cell in bucket.cells.values()), default=y)
        alike = [wild for wild in self.held if wild.action is action and wild.shift * shift > ABSURD**2]
        if abs(shift) > ABSURD and not any(wild.bucket == index or wild.seen < self.now for wild in alike):
            self.held.append(Wild(index, action, x, y, shift, self.noise, self.now))
        else:
            bucket.cells[action] = Cell(x, y, self.now)
            self._forget(index, action)

    def _forget(self, index: int, action: Action) -> None:
        self.held = [wild for wild in self.held if wild[:2] != (index, action)]

    def _learn_noise(self, bucket: Bucket, square: float) -> None:
        self.residuals += self.residuals < 300
        self.noise += (square - self.noise) / self.residuals
        bucket.residuals += bucket.residuals < 100
        bucket.noise += (square - bucket.noise) / bucket.residuals

    def _dismiss(self, index: int, action: Action) -> None:
        """The cell is as it was, so what it had held back were stalls."""
        for wild in [wild for wild in self.held if wild.bucket == index and wild.action is action]:
            self.held.remove(wild)
            self.stall_share += (1 - self.stall_share) / min(self.samples + 100, 1000)
            if wild.shift > 0:
                self.buckets[index].tallies[action].stall(self.now)

    def _weigh(self, wild: Wild) -> bool:
        """Decide whether a wild sample is a stall, a correction of a thin cell, or the sign of a change."""
        bucket = self.buckets[wild.bucket]
        del self.held[:-MOST_HELD]
        recent = (other for other in self.held if other[:2] == wild[:2] or self.now - other.seen < BRIEF)
        agreeing = [other for other in recent if other.agrees(wild)]
        repeats = sum(other[:2] == wild[:2] for other in agreeing)

        credible = repeats > 0 or abs(wild.shift) < ABSURD
        if bucket.cells[wild.action].runs < 2:
            # One sample against another. Stalls only slow things down, so the faster is believed.
            if repeats or (credible and wild.shift < 0):
                bucket.cells[wild.action] = Cell(wild.x, wild.y, self.now)
                self._forget(wild.bucket, wild.action)
                return True
        elif (wild.shift < 0 and self._matches_former(wild)) or (
            credible and self._rules_out_stalls(repeats, len(agreeing) - repeats)
        ):
            self._change_regime([*agreeing, wild])
            return True
        self.held.append(wild)
        return wild.shift < 0

    def _rules_out_stalls(self, repeats: int, elsewhere: int) -> bool:
        """The chance of a stall, of as many like it in a row, and of as many in other cells (by Poisson's law)."""
        share = max(self.stall_share, 0.004)
        alike = share / 2
        expected = alike * self.in_use
        return share * alike**repeats * expected**elsewhere / math.factorial(elsewhere) < FALSE_ALARM or repeats > 8

    def _matches_former(self, wild: Wild) -> bool:
        bucket = self.buckets[wild.bucket]
        if (former := bucket.former.get(wild.action)) is None:
            return False
        noise = self.noise_in(bucket)
        mean, variance = former.at(wild.x, bucket.slope, self.now, noise)
        return abs(wild.y - mean) < min(3 * math.sqrt(variance + noise), abs(wild.shift) / 2)

    def _change_regime(self, witnesses: list[Wild]) -> None:
        # A return that is contradicted at once was a third state, not the old one.
        brief = self.now - self.changed < BRIEF
        self.returned = not (brief and self.returned) and 2 * sum(map(self._matches_former, witnesses)) > len(witnesses)
        self.lost = self.time_lost()
        buckets = self.buckets.values()
        present_is_richer = sum(len(bucket.cells) - len(bucket.former) for bucket in buckets) >= 0
        for bucket in buckets:
            present, bucket.cells = bucket.cells, bucket.former if self.returned else {}
            if self.returned:
                bucket.former = {} if brief else present
            elif present_is_richer:
                bucket.former = present
            for tally in bucket.tallies.values():
                tally.billed = tally.rewards
        for wild in witnesses:
            self.buckets[wild.bucket].cells.setdefault(wild.action, Cell(wild.x, wild.y, self.now, runs=2))
        self.held, self.changed, self.shift = [], self.now, witnesses[-1].shift
        self.changes += 1

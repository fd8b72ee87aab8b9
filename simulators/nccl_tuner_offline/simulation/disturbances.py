"""What keeps a real cluster from matching its table. Any number of these compose."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from nccl_tuner.learning.arrays import Array
from nccl_tuner_offline.clusters.timings import Timings

_STALL_SLOWDOWN_RANGE = (2, 10)
_SPELL_SLOWDOWN_RANGE = (1.2, 2.5)
_SPELL_STREAM = 4  # Keeps these draws apart from those of a job with the same seed.


class Disturbance:
    """A round is an epoch, for a job on plans."""

    def truth(self, timings: Timings, step: int) -> Timings:
        """The cluster as it really is in this round."""
        return timings

    def measured(self, times_us: Array, rng: np.random.Generator) -> Array:
        """What the job reads for runs that really took these times."""
        return times_us


def true_timings(timings: Timings, disturbances: Iterable[Disturbance], step: int) -> Timings:
    for disturbance in disturbances:
        timings = disturbance.truth(timings, step)
    return timings


def measured_times(times_us: Array, disturbances: Iterable[Disturbance], rng: np.random.Generator) -> Array:
    for disturbance in disturbances:
        times_us = disturbance.measured(times_us, rng)
    return times_us


@dataclass(frozen=True)
class Noise(Disturbance):
    deviation: float
    """Of the log of the time: 0.02 is about 2%."""

    def measured(self, times_us: Array, rng: np.random.Generator) -> Array:
        return times_us * np.exp(self.deviation * rng.standard_normal(len(times_us)))


@dataclass(frozen=True)
class Stalls(Disturbance):
    """A share of the samples read 2 to 10 times too slow."""

    share: float

    def measured(self, times_us: Array, rng: np.random.Generator) -> Array:
        stalled = rng.random(len(times_us)) < self.share
        slowdowns = rng.uniform(*_STALL_SLOWDOWN_RANGE, len(times_us))
        return times_us * np.where(stalled, slowdowns, 1)


@dataclass(frozen=True)
class Spells(Disturbance):
    """The whole cluster takes 1.2 to 2.5 times as long in spells, at every size and under every action alike."""

    share: float
    """The chance that a stretch of `length` rounds is slow."""
    length: int = 3
    seed: int = 0

    def truth(self, timings: Timings, step: int) -> Timings:
        rng = np.random.default_rng([self.seed, _SPELL_STREAM, step // self.length])
        if rng.random() >= self.share:
            return timings
        return replace(timings, times_us=timings.times_us * rng.uniform(*_SPELL_SLOWDOWN_RANGE))


@dataclass(frozen=True)
class Drift(Disturbance):
    """An algorithm, a protocol or a pair slows for some rounds, and `default` with it wherever that is what it runs."""

    family: str
    rounds: range
    slowdown: float = 2.0

    def truth(self, timings: Timings, step: int) -> Timings:
        if step not in self.rounds:
            return timings
        named = np.array([self.family in (action, action.algorithm, action.protocol) for action in timings.actions])
        default_slowed = named[0] | named[timings.default_runs()]
        forced_slowed = np.tile(named[1:], (len(timings.sizes), 1))
        slowed = np.column_stack([default_slowed, forced_slowed])
        return replace(timings, times_us=timings.times_us * np.where(slowed, self.slowdown, 1))


def leading_family(timings: Timings) -> str:
    """The algorithm that wins at the most sizes or, if there is only one algorithm, the protocol."""
    forced = timings.actions[1:]
    winners = [forced[place] for place in timings.forced_us.argmin(axis=1)]
    if len({action.algorithm for action in forced}) > 1:
        families = [str(winner.algorithm) for winner in winners]
    else:
        families = [str(winner.protocol) for winner in winners]
    return max(families, key=families.count)


def congestion(timings: Timings, rounds: int) -> Drift:
    """The leading family runs at half its speed in the middle third of a job."""
    return Drift(leading_family(timings), range(rounds // 3, 2 * rounds // 3))

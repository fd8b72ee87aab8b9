"""What keeps a real cluster from matching its table. Any number of these compose."""

from dataclasses import dataclass, replace

import numpy as np

from nccl_tuner.learning.arrays import Array
from nccl_tuner_offline.clusters.timings import Timings


class Disturbance:
    def truth(self, timings: Timings, step: int) -> Timings:
        """The cluster as it really is in this round."""
        return timings

    def measured(self, times_us: Array, rng: np.random.Generator) -> Array:
        """What the job reads for runs that really took these times."""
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
        return times_us * np.where(rng.random(len(times_us)) < self.share, rng.uniform(2, 10, len(times_us)), 1)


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
        hit = np.tile(named, (len(timings.sizes), 1))
        hit[:, 0] |= named[timings.default_runs()]
        return replace(timings, times_us=timings.times_us * np.where(hit, self.slowdown, 1))


def leading_family(timings: Timings) -> str:
    """The algorithm that wins at the most sizes or, if there is only one algorithm, the protocol."""
    forced = timings.actions[1:]
    several = len({action.algorithm for action in forced}) > 1
    winners = [forced[i] for i in timings.times_us[:, 1:].argmin(axis=1)]
    families = [str(action.algorithm if several else action.protocol) for action in winners]
    return max(families, key=families.count)

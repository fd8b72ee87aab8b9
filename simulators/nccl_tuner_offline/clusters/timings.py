"""What every cluster comes down to: a time for each size and action."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning.arrays import Array
from nccl_tuner.vocabulary import Action, Collective, Mask
from nccl_tuner_offline.measurements import Shape


@dataclass(frozen=True, eq=False)
class Timings:
    """One collective on one cluster. `times_us` is indexed by [size, action], and the first action is `default`."""

    collective: Collective
    nodes: int
    ranks: int
    actions: Mask
    sizes: tuple[int, ...]
    times_us: Array

    @property
    def shape(self) -> Shape:
        return Shape(self.collective, self.nodes, self.ranks)

    @property
    def default_us(self) -> Array:
        """By size."""
        return self.times_us[:, 0]

    @property
    def forced_us(self) -> Array:
        """By [size, pair], without `default`."""
        return self.times_us[:, 1:]

    @property
    def best_us(self) -> Array:
        """By size."""
        fastest: Array = self.times_us.min(axis=1)
        return fastest

    def under(self, actions: Sequence[Action]) -> Array:
        """By size, given an action for each."""
        columns = [self.actions.index(action) for action in actions]
        return self.times_us[np.arange(len(self.sizes)), columns]

    def at(self, sizes: Sequence[int]) -> Self:
        """The same cluster at other sizes, interpolated on log scales."""
        smallest = self.sizes[0]
        largest = self.sizes[-1]
        for size in sizes:
            if not smallest <= size <= largest:
                raise InvalidInputError(f"size {size} is outside the cluster's range of {smallest} to {largest} bytes")
        wanted = np.log(sizes)
        known = np.log(self.sizes)
        log_times = [np.interp(wanted, known, column) for column in np.log(self.times_us).T]
        return replace(self, sizes=tuple(sizes), times_us=np.exp(log_times).T)

    def default_runs(self) -> NDArray[np.intp]:
        """At each size, the place in `actions` of the pair that `default` appears to be: the one nearest in time."""
        distances = np.abs(np.log(self.forced_us / self.default_us[:, np.newaxis]))
        nearest: NDArray[np.intp] = distances.argmin(axis=1)
        return nearest + 1

    def over_best(self, times_us: Array) -> float:
        """The geometric mean over sizes of time ÷ the best action's time, less 1."""
        return float(np.expm1(np.log(times_us / self.best_us).mean()))

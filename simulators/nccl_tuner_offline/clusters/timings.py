"""What every cluster comes down to: a time for each size and action."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning.evidence.prior import Array
from nccl_tuner.vocabulary import Collective, Mask


@dataclass(frozen=True, eq=False)
class Timings:
    """One collective on one cluster. `times_us` is indexed by [size, action], and the first action is `default`."""

    collective: Collective
    nodes: int
    ranks: int
    actions: Mask
    sizes: tuple[int, ...]
    times_us: Array

    def at(self, sizes: Sequence[int]) -> Self:
        """The same cluster at other sizes, interpolated on log scales."""
        if outside := [size for size in sizes if not self.sizes[0] <= size <= self.sizes[-1]]:
            raise InvalidInputError(
                f"size {outside[0]} is outside the cluster's range of {self.sizes[0]} to {self.sizes[-1]} bytes"
            )
        wanted, known = np.log(sizes), np.log(self.sizes)
        times = np.exp([np.interp(wanted, known, column) for column in np.log(self.times_us).T]).T
        return replace(self, sizes=tuple(sizes), times_us=times)

    def default_runs(self) -> NDArray[np.intp]:
        """At each size, the forced action that `default` appears to be: the one with the nearest time."""
        nearest: NDArray[np.intp] = np.abs(np.log(self.times_us[:, 1:] / self.times_us[:, :1])).argmin(axis=1)
        return nearest + 1

    def over_best(self, times_us: Array) -> float:
        """The geometric mean over sizes of time ÷ the best action's time, less 1."""
        return float(np.expm1(np.log(times_us / self.times_us.min(axis=1)).mean()))

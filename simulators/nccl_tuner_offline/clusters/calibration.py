"""A simulated cluster made from a user's measurements, and how well it predicts those that it has not seen."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning.evidence.prior import Array
from nccl_tuner.vocabulary import Action, mask_of
from nccl_tuner_offline.clusters.cost_model import Topology
from nccl_tuner_offline.clusters.curves import fit
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.measurements import Shape

Medians = Mapping[str, Mapping[int, float]]
"""By action, and then by size in rising order."""

NEAR_BEST = 1.05


class Calibration:
    """A curve for each action, times its misses interpolated between the measured sizes.

    So it gives the measurement where there is one, keeps cliffs, and follows the curve beyond both ends.
    """

    def __init__(self, shape: Shape, medians: Medians, need_choice: bool = True) -> None:
        if Action.DEFAULT not in medians:
            raise InvalidInputError(f"{shape}: nothing was measured with NCCL's own choice, so there is no default")
        if need_choice and len(medians) < 2:
            raise InvalidInputError(
                f"{shape}: no run is known to be of a single algorithm/protocol, so there is no choice"
            )
        self.shape, self.actions = shape, mask_of(shape.collective, medians)
        self.points = {a: np.array(list(medians[a].items()), dtype=float).T for a in self.actions}
        self.curves = {action: fit(*self.points[action]) for action in self.actions}

    def spanned(self) -> list[int]:
        """The measured sizes that lie within every action's measurements."""
        low, high = max(p[0, 0] for p in self.points.values()), min(p[0, -1] for p in self.points.values())
        return sorted({int(size) for sizes, _ in self.points.values() for size in sizes if low <= size <= high})

    def misses(self, action: Action) -> Array:
        """The log of measured ÷ curve, at the measured sizes."""
        sizes, times = self.points[action]
        misses: Array = np.log(times / self.curves[action].times(sizes))
        return misses

    def timings(self, sizes: Sequence[int]) -> Timings:
        wanted = np.array(sizes, dtype=float)
        columns = [
            curve.times(wanted) * np.exp(np.interp(np.log(wanted), np.log(self.points[a][0]), self.misses(a)))
            for a, curve in self.curves.items()
        ]
        return Timings(*self.shape, self.actions, tuple(sizes), np.column_stack(columns))


class Score(NamedTuple):
    errors: list[float]
    """Of each predicted time, as a share of the measured one."""
    hits: list[bool]
    """For each size, whether the pair that was predicted to be fastest is within 5% of the best."""


def held_out(shape: Shape, medians: Medians) -> Score | None:
    """Fit on every other size and predict the rest, both ways round. None if there are too few sizes for that."""
    if len(sizes := _complete(medians)) < 6:
        return None
    predictions = []
    for hidden in (dict.fromkeys(sizes[0::2]), dict.fromkeys(sizes[1::2])):
        seen = {action: {s: time for s, time in row.items() if s not in hidden} for action, row in medians.items()}
        predictions.append(Calibration(shape, seen).timings(list(hidden)))
    times = np.vstack([predicted.times_us[:, 1:] for predicted in predictions])
    return _score(medians, predictions[0].actions[1:], sizes[0::2] + sizes[1::2], times)


def nccl_model(shape: Shape, medians: Medians, topology: Topology) -> Score | None:
    """The same score for NCCL's cost model, which has seen none of the measurements."""
    pairs, sizes = [a for a in topology.actions(shape.collective)[1:] if a in medians], _complete(medians)
    return _score(medians, pairs, sizes, topology.times(shape.collective, pairs, sizes)) if pairs and sizes else None


def default_hits(medians: Medians) -> list[bool]:
    """For each size, whether what NCCL really chose was within 5% of the best."""
    return [medians[Action.DEFAULT][size] <= NEAR_BEST * _best(medians, size) for size in _complete(medians)]


def _score(medians: Medians, pairs: Sequence[Action], sizes: Sequence[int], predicted: Array) -> Score:
    true = np.array([[medians[pair][size] for pair in pairs] for size in sizes])
    chosen = true[np.arange(len(sizes)), predicted.argmin(axis=1)].tolist()
    hits = [time <= NEAR_BEST * _best(medians, size) for time, size in zip(chosen, sizes, strict=True)]
    return Score(np.abs(predicted / true - 1).ravel().tolist(), hits)


def _best(medians: Medians, size: int) -> float:
    return min(row[size] for row in medians.values())


def _complete(medians: Medians) -> list[int]:
    return sorted(set.intersection(*map(set, medians.values())))

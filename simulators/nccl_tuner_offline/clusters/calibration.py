"""A simulated cluster made from a user's measurements, and how well it predicts those that it has not seen."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning.arrays import Array
from nccl_tuner.vocabulary import Action, mask_of
from nccl_tuner_offline.clusters.cost_model import Topology
from nccl_tuner_offline.clusters.curves import fit
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.measurements import Shape

Medians = Mapping[str, Mapping[int, float]]
"""By action, and then by size in rising order."""

NEAR_BEST = 1.05
_FEWEST_SIZES_TO_HOLD_OUT = 6


class _MeasuredPoints(NamedTuple):
    sizes: Array
    times_us: Array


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
        self.shape = shape
        self.actions = mask_of(shape.collective, medians)
        self._points = {action: _as_points(medians[action]) for action in self.actions}
        self.curves = {action: fit(points.sizes, points.times_us) for action, points in self._points.items()}

    def spanned(self) -> list[int]:
        """The measured sizes that lie within every action's measurements."""
        sizes_by_action = [points.sizes for points in self._points.values()]
        smallest = max(sizes.min() for sizes in sizes_by_action)
        largest = min(sizes.max() for sizes in sizes_by_action)
        return sorted({int(size) for sizes in sizes_by_action for size in sizes if smallest <= size <= largest})

    def misses(self, action: Action) -> Array:
        """The log of measured ÷ curve, at the measured sizes."""
        points = self._points[action]
        misses: Array = np.log(points.times_us / self.curves[action].times(points.sizes))
        return misses

    def timings(self, sizes: Sequence[int]) -> Timings:
        size_bytes = np.array(sizes, dtype=float)
        times_us = np.column_stack([self._times(action, size_bytes) for action in self.actions])
        shape = self.shape
        return Timings(shape.collective, shape.nodes, shape.ranks, self.actions, tuple(sizes), times_us)

    def _times(self, action: Action, sizes: Array) -> Array:
        misses = np.interp(np.log(sizes), np.log(self._points[action].sizes), self.misses(action))
        times: Array = self.curves[action].times(sizes) * np.exp(misses)
        return times


def _as_points(times_by_size: Mapping[int, float]) -> _MeasuredPoints:
    sizes, times_us = np.array(list(times_by_size.items()), dtype=float).T
    return _MeasuredPoints(sizes, times_us)


class Score(NamedTuple):
    errors: list[float]
    """Of each predicted time, as a share of the measured one."""
    hits: list[bool]
    """For each size, whether the pair that was predicted to be fastest is within 5% of the best."""


def held_out(shape: Shape, medians: Medians) -> Score | None:
    """Fit on every other size and predict the rest, both ways round. None if there are too few sizes for that."""
    sizes = _common_sizes(medians)
    if len(sizes) < _FEWEST_SIZES_TO_HOLD_OUT:
        return None
    score = Score(errors=[], hits=[])
    for hidden in (sizes[0::2], sizes[1::2]):
        predicted = Calibration(shape, _without(medians, set(hidden))).timings(hidden)
        pairs = [action for action in predicted.actions if action is not Action.DEFAULT]
        half = _score(medians, pairs, hidden, predicted.forced_us)
        score.errors.extend(half.errors)
        score.hits.extend(half.hits)
    return score


def nccl_model(shape: Shape, medians: Medians, topology: Topology) -> Score | None:
    """The same score for NCCL's cost model, which has seen none of the measurements."""
    pairs = [pair for pair in topology.pairs(shape.collective) if pair in medians]
    sizes = _common_sizes(medians)
    if not pairs or not sizes:
        return None
    return _score(medians, pairs, sizes, topology.times(shape.collective, pairs, sizes))


def default_hits(medians: Medians) -> list[bool]:
    """For each size, whether what NCCL really chose was within 5% of the best."""
    return [_is_near_best(medians, Action.DEFAULT, size) for size in _common_sizes(medians)]


def _score(medians: Medians, pairs: Sequence[Action], sizes: Sequence[int], predicted_us: Array) -> Score:
    """`predicted_us` is by [size, pair]."""
    measured_us = np.array([[medians[pair][size] for pair in pairs] for size in sizes])
    errors = np.abs(predicted_us / measured_us - 1)
    favourites = [pairs[place] for place in predicted_us.argmin(axis=1)]
    hits = [_is_near_best(medians, pair, size) for pair, size in zip(favourites, sizes, strict=True)]
    return Score(errors.ravel().tolist(), hits)


def _is_near_best(medians: Medians, action: Action, size: int) -> bool:
    best_us = min(times[size] for times in medians.values())
    return medians[action][size] <= NEAR_BEST * best_us


def _common_sizes(medians: Medians) -> list[int]:
    """Those that were measured with every action."""
    return sorted(set.intersection(*map(set, medians.values())))


def _without(medians: Medians, hidden: set[int]) -> Medians:
    return {
        action: {size: time_us for size, time_us in times.items() if size not in hidden}
        for action, times in medians.items()
    }

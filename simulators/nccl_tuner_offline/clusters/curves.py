"""Time against size: a latency, a bandwidth, and the sharpness of the knee between them."""

from typing import NamedTuple

import numpy as np

from nccl_tuner.learning.arrays import Array
from nccl_tuner_offline.units import BYTES_PER_US_AT_1_GBPS

_ZOOMS = 7
_POINTS_PER_AXIS = 9
_FIRST_REACH = (2.5, 2.5, 1.4)  # To either side, in the logs of a curve's three figures.
_LOG_KNEE_RANGE = np.log([0.55, 4])
_RIDGE = 0.05  # A factor of e from the expected figure costs as much as a 5% miss at one size.


class Curve(NamedTuple):
    """t = (latency^k + (size / bandwidth)^k)^(1/k). With k = 1 the two add, and as k grows they overlap."""

    latency_us: float
    algbw: float
    knee: float = 1.0

    def times(self, sizes: Array) -> Array:
        times: Array = np.exp(_log_times(np.log(sizes), np.log(self)))
        return times


def fit(sizes: Array, times_us: Array, expected: Curve | None = None) -> Curve:
    """The least absolute error in log time, which a stall or a cliff cannot drag far, on an ever finer grid.

    Where the sizes cannot tell a figure, as with latency from large ones alone, it stays near `expected`.
    """
    log_sizes = np.log(sizes)
    log_times = np.log(times_us)
    prior = np.log(expected or _rough_curve(log_sizes, log_times))

    axis = np.linspace(-1, 1, _POINTS_PER_AXIS)
    unit_grid = np.stack(np.meshgrid(axis, axis, axis), axis=-1).reshape(-1, 3)
    best = prior
    reach = np.array(_FIRST_REACH)
    for _ in range(_ZOOMS):
        candidates = best + reach * unit_grid
        _, _, log_knees = candidates.T
        log_knees.clip(*_LOG_KNEE_RANGE, out=log_knees)

        predicted = _log_times(log_sizes, candidates.T[:, :, np.newaxis])  # By [candidate, size].
        misses = np.abs(predicted - log_times).sum(axis=1)
        penalties = _RIDGE * np.abs(candidates - prior).sum(axis=1)
        best = candidates[(misses + penalties).argmin()]
        reach = reach / 2
    return Curve(*np.exp(best).tolist())


def _rough_curve(log_sizes: Array, log_times: Array) -> Curve:
    """From the shortest time and the highest bandwidth."""
    bytes_per_us = np.exp((log_sizes - log_times).max())
    return Curve(latency_us=np.exp(log_times.min()), algbw=bytes_per_us / BYTES_PER_US_AT_1_GBPS)


def _log_times(log_sizes: Array, log_curve: Array) -> Array:
    """The equation of `Curve`, in logs. Each of the three figures may be a column, for many curves at once."""
    log_latency, log_algbw, log_knee = log_curve
    knee = np.exp(log_knee)
    log_transfer = log_sizes - log_algbw - np.log(BYTES_PER_US_AT_1_GBPS)
    log_times: Array = np.logaddexp(knee * log_latency, knee * log_transfer) / knee
    return log_times

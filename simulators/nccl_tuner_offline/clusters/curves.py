"""Time against size: a latency, a bandwidth, and the sharpness of the knee between them."""

from typing import NamedTuple

import numpy as np

from nccl_tuner.learning.evidence.prior import Array

_ZOOMS, _POINTS = 7, 9
_LOG_KNEES = np.log([0.55, 4])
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
    x, y = np.log(sizes), np.log(times_us)
    prior = np.log(expected or (np.exp(y.min()), np.exp((x - y).max()) / 1e3, 1))
    best, reach = prior, np.array([2.5, 2.5, 1.4])
    offsets = np.stack(np.meshgrid(*[np.linspace(-1, 1, _POINTS)] * 3), axis=-1).reshape(-1, 3)
    for _ in range(_ZOOMS):
        grid = best + reach * offsets
        grid[:, 2] = grid[:, 2].clip(*_LOG_KNEES)
        misses = np.abs(_log_times(x, grid.T[:, :, None]) - y).sum(axis=1)
        best, reach = grid[(misses + _RIDGE * np.abs(grid - prior).sum(axis=1)).argmin()], reach / 2
    return Curve(*np.exp(best).tolist())


def _log_times(log_sizes: Array, logs: Array) -> Array:
    latency, algbw, knee = logs[0], logs[1], np.exp(logs[2])
    log_times: Array = np.logaddexp(knee * latency, knee * (log_sizes - algbw - np.log(1e3))) / knee
    return log_times

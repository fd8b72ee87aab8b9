"""The sections that every report has: what each action achieves, and how quickly each policy finds the best."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nccl_tuner.bandwidth import algbw_from_time, bus_factor
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning import policies
from nccl_tuner.learning.arrays import Array
from nccl_tuner_offline.clusters.calibration import Calibration, Medians
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.measurements import Measurement, Shape, by_shape, medians
from nccl_tuner_offline.reports.blocks import Block, Chart, Heading, Table, percent
from nccl_tuner_offline.simulation.job import Job, run
from nccl_tuner_offline.simulation.scenarios import QUIET
from nccl_tuner_offline.simulation.tuners import LocalTuner
from nccl_tuner_offline.units import size

RIVALS = ("default", "thompson", "ucb1", "sweep", "textbook", "always_default")

_MOST_SIZES = 48
_LEAST_HEADROOM = 0.03

_RACE_ROUNDS = 150
_RACE_SEEDS = 3

_POINTS_PER_CURVE = 300
_LEAST_LOSS_PERCENT = 0.01  # A log scale cannot show 0.
_DEFAULT_POLICY = "default policy"  # In a chart, `default` alone is NCCL's choice.


def measured(measurements: Sequence[Measurement], learning: bool) -> Iterator[Block]:
    """Runs keep their labels here, also those that forced only an algorithm or only a protocol."""
    for shape, alike in by_shape(measurements).items():
        times = medians(alike, by_label=True)
        if times:
            yield Heading(f"Measured: {shape}")
            yield bandwidths(shape, times)
            yield from winners(times)
        job = _job_on(shape, alike) if learning else None
        if job:
            yield race(job)


def modelled(timings: Timings) -> Iterator[Block]:
    times = {}
    for action, times_us in zip(timings.actions, timings.times_us.T.tolist(), strict=True):
        times[str(action)] = dict(zip(timings.sizes, times_us, strict=True))
    yield Heading(f"The cluster: {timings.shape}")
    yield bandwidths(timings.shape, times)
    yield from winners(times)


def bandwidths(shape: Shape, times: Medians) -> Chart:
    factor = bus_factor(shape.collective, shape.ranks)
    lines = {
        str(name): {size_bytes: factor * algbw_from_time(size_bytes, time_us) for size_bytes, time_us in row.items()}
        for name, row in times.items()
    }
    return Chart(f"Bus bandwidth of {shape}", x="size", y="GB/s", lines=lines)


def winners(times: Medians) -> Iterator[Block]:
    """The fastest at each size, and how far the default is behind it."""
    rows = []
    slowdowns = []
    for size_bytes in sorted({size_bytes for row in times.values() for size_bytes in row}):
        times_us = {name: row[size_bytes] for name, row in times.items() if size_bytes in row}
        winner = _fastest(times_us)
        default_cell = gain_cell = ""
        if "default" in times_us and len(times_us) > 1:
            slowdown = times_us["default"] / times_us[winner]
            slowdowns.append(slowdown)
            default_cell = f"{times_us['default']:.1f}"
            gain_cell = percent(slowdown - 1, signed=True)
        rows.append([size(size_bytes), winner, f"{times_us[winner]:.1f}", default_cell, gain_cell])

    stride = _stride(len(rows))
    yield Table([">size", "fastest", ">µs", ">default µs", ">gain"], rows[::stride])
    if stride > 1:
        yield f"The table shows one size in {stride}."
    yield _headroom(slowdowns)


def race(job: Job, known: Mapping[str, Array] | None = None) -> Chart:
    """The rivals' learning curves, over three seeds, beside those that are known already."""
    losses = dict(known or {})
    for name in RIVALS:
        if name not in losses:
            losses[name] = np.mean([_losses(job, name, seed) for seed in range(_RACE_SEEDS)], axis=0)
    return learning_curves(losses)


def learning_curves(losses: Mapping[str, Array], x: str = "round", stride: int = 1) -> Chart:
    """From each policy's time over the best action, in each `stride` rounds."""
    lines = {}
    for policy, loss in losses.items():
        counts = np.arange(1, len(loss) + 1)
        percent_so_far = (100 * loss.cumsum() / counts).clip(_LEAST_LOSS_PERCENT)
        shown = np.unique(np.linspace(0, len(loss) - 1, _POINTS_PER_CURVE).astype(int))
        name = _DEFAULT_POLICY if policy == "default" else policy
        lines[name] = {stride * (place + 1): percent_so_far[place] for place in shown.tolist()}
    title = "Time lost while learning (simulated)"
    return Chart(title, x=x, y="% over the best action, so far", lines=lines, bold=_DEFAULT_POLICY)


def _fastest(times_us: Mapping[str, float]) -> str:
    """The default wins a tie."""
    return min(times_us, key=lambda name: (times_us[name], name != "default"))


def _headroom(slowdowns: Sequence[float]) -> str:
    """From the default's time ÷ the fastest, at each size."""
    if not slowdowns:
        return "No size has both a default and a forced run, so the headroom is not known."
    if max(slowdowns) < 1 + _LEAST_HEADROOM:
        return f"NCCL's default is already the best, to within {_LEAST_HEADROOM:.0%} at every size."
    mean = percent(statistics.geometric_mean(slowdowns) - 1)
    worst = percent(max(slowdowns) - 1)
    return f"The default takes {mean} longer than the fastest (geometric mean over sizes), and at worst {worst}."


def _stride(size_count: int) -> int:
    return math.ceil(size_count / _MOST_SIZES)


def _job_on(shape: Shape, measurements: Sequence[Measurement]) -> Job | None:
    """A simulated job at the measured sizes, or None if they leave nothing to choose from."""
    try:
        calibration = Calibration(shape, medians(measurements))
    except InvalidInputError:
        return None
    spanned = calibration.spanned()
    if not spanned:
        return None
    sizes = spanned[:: _stride(len(spanned))]
    return Job(calibration.timings(sizes), sizes, _RACE_ROUNDS, QUIET)


def _losses(job: Job, policy_name: str, seed: int) -> Array:
    policy = policies.create(policies.SETTINGS.validate_python({"name": policy_name}))
    return run(job, LocalTuner(policy, seed), seed).losses

"""The sections that every report has: what each action achieves, and how quickly each policy finds the best."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from nccl_tuner.bandwidth import algbw_from_time, bus_factor
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning import policies
from nccl_tuner.learning.evidence.prior import Array
from nccl_tuner_offline.clusters.calibration import Calibration, Medians
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.measurements import Measurement, Shape, by_shape, medians
from nccl_tuner_offline.reports.blocks import Block, Chart, Heading, Table, percent
from nccl_tuner_offline.simulation.disturbances import Noise, Stalls
from nccl_tuner_offline.simulation.job import Job, run
from nccl_tuner_offline.simulation.tuners import LocalTuner
from nccl_tuner_offline.units import size

RIVALS = ("default", "thompson", "ucb1", "sweep", "textbook", "always_default")
_MOST_SIZES = 48


def bandwidths(shape: Shape, times: Medians) -> Chart:
    factor = bus_factor(shape.collective, shape.ranks)
    lines = {
        str(name): {s: factor * algbw_from_time(s, time) for s, time in row.items()} for name, row in times.items()
    }
    return Chart(f"Bus bandwidth of {shape}", "size", "GB/s", lines)


def winners(times: Medians) -> Iterator[Block]:
    rows, ratios, default = [], [], times.get("default", {})
    for size_bytes in sorted({size_bytes for row in times.values() for size_bytes in row}):
        here = {name: row[size_bytes] for name, row in times.items() if size_bytes in row}
        winner, against = min(here, key=lambda name: (here[name], name != "default")), ["", ""]
        if size_bytes in default and len(here) > 1:
            ratios.append(default[size_bytes] / here[winner])
            against = [f"{default[size_bytes]:.1f}", percent(ratios[-1] - 1, signed=True)]
        rows.append([size(size_bytes), winner, f"{here[winner]:.1f}", *against])
    yield Table([">size", "fastest", ">µs", ">default µs", ">gain"], rows[:: math.ceil(len(rows) / _MOST_SIZES)])
    if len(rows) > _MOST_SIZES:
        yield f"The table shows one size in {math.ceil(len(rows) / _MOST_SIZES)}."
    if not ratios:
        yield "No size has both a default and a forced run, so the headroom is not known."
    elif max(ratios) < 1.03:
        yield "NCCL's default is already the best, to within 3% at every size."
    else:
        mean, most = percent(statistics.geometric_mean(ratios) - 1), percent(max(ratios) - 1)
        yield f"The default takes {mean} longer than the fastest (geometric mean over sizes), and at worst {most}."


def measured(measurements: Sequence[Measurement], learning: bool) -> Iterator[Block]:
    """Runs keep their labels here, also those that forced only an algorithm or only a protocol."""
    for shape, alike in by_shape(measurements).items():
        if times := medians(alike, by_label=True):
            yield from (Heading(f"Measured: {shape}"), bandwidths(shape, times), *winners(times))
        with suppress(InvalidInputError):  # There may be nothing to choose from.
            if learning and (sizes := (calibration := Calibration(shape, medians(alike))).spanned()):
                sizes = sizes[:: math.ceil(len(sizes) / _MOST_SIZES)]
                yield race(Job(calibration.timings(sizes), sizes, 150, (Noise(0.02), Stalls(0.002))))


def modelled(timings: Timings) -> Iterator[Block]:
    shape = Shape(timings.collective, timings.nodes, timings.ranks)
    columns = zip(timings.actions, timings.times_us.T.tolist(), strict=True)
    times = {str(action): dict(zip(timings.sizes, column, strict=True)) for action, column in columns}
    yield from (Heading(f"The cluster: {shape}"), bandwidths(shape, times), *winners(times))


def race(job: Job, known: Mapping[str, Array] | None = None) -> Chart:
    """The rivals' learning curves, over three seeds, beside those that are known already."""

    def losses(name: str, seed: int) -> Array:
        policy = policies.create(policies.SETTINGS.validate_python({"name": name}))
        return run(job, LocalTuner(policy, seed), seed).losses

    rivals = [name for name in RIVALS if name not in (known or ())]
    curves = {name: np.mean([losses(name, seed) for seed in range(3)], axis=0) for name in rivals}
    return learning_curves({**(known or {}), **curves})


def learning_curves(losses: Mapping[str, Array], x: str = "round", stride: int = 1) -> Chart:
    """From each policy's time over the best action, in each `stride` rounds."""
    lines = {}
    for name, loss in losses.items():
        so_far = (100 * loss.cumsum() / np.arange(1, len(loss) + 1)).clip(0.01)
        shown = np.unique(np.linspace(0, len(loss) - 1, 300).astype(int))
        lines["default policy" if name == "default" else name] = {stride * (i + 1): so_far[i] for i in shown.tolist()}
    return Chart("Time lost while learning (simulated)", x, "% over the best action, so far", lines, "default policy")

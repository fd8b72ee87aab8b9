"""Fits the built-in clusters to measured tables: python -m benchmarks.fit_clusters FOLDER

A run that left part of the choice to NCCL is credited to the pair that NCCL's cost model would have picked.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.clusters.curves import Curve, fit
from nccl_tuner_offline.formats.measured import read_files
from nccl_tuner_offline.measurements import only

TABLES = {
    "pcie": "a6000-4gpu",
    "nvswitch": "h100-nvswitch",
    "infiniband": "mi355x-2node",
    "collnet": "b200-sharp-2node",
}
ALLREDUCE = Collective.ALLREDUCE


def likeliest_pair(topology, measurement):
    pairs = [pair for pair in topology.pairs(ALLREDUCE) if measurement.label.admits(pair)]
    if measurement.action is Action.DEFAULT:  # These ran with CollNet off.
        pairs = [pair for pair in pairs if not pair.startswith("collnet")]
    if not pairs:
        return None
    return pairs[topology.times(ALLREDUCE, pairs, [measurement.size_bytes]).argmin()]


def times_by_pair(topology, path):
    """By pair, and then by size. A pair that was itself forced takes no other run's times."""
    measurements = only(read_files([path]).measurements, collective=ALLREDUCE, ranks=topology.ranks)
    forced = {measurement.action for measurement in measurements}
    times = defaultdict(lambda: defaultdict(list))
    for measurement in measurements:
        pair = likeliest_pair(topology, measurement)
        if pair and (measurement.action is pair or pair not in forced):
            times[pair][measurement.size_bytes].append(measurement.time_us)
    return times


def print_surprises(topology, path):
    errors = []
    for pair, times_by_size in sorted(times_by_pair(topology, path).items()):
        sizes = np.array(list(times_by_size), dtype=float)
        medians = np.array([np.median(times) for times in times_by_size.values()])
        expected = topology.expected(ALLREDUCE, pair)
        curve = fit(sizes, medians, Curve(expected.latency_us, expected.algbw))
        latency_factor = curve.latency_us / expected.latency_us
        bandwidth_factor = curve.algbw / expected.algbw
        print(f"    Action.{pair.name}: Surprise({latency_factor:.3g}, {bandwidth_factor:.3g}, {curve.knee:.3g}),")
        errors.extend(np.abs(curve.times(sizes) / medians - 1))
    print(f"    median error {np.median(errors):.1%} over {len(errors)} times")


def main(folder):
    for name, table in TABLES.items():
        print(name)
        print_surprises(CLUSTERS[name].topology, folder / f"{table}.csv")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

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


def points_by_pair(topology, path):
    measurements = only(read_files([path]).measurements, collective=ALLREDUCE, ranks=topology.ranks)
    forced = {m.action for m in measurements}
    points = defaultdict(lambda: defaultdict(list))
    for m in measurements:
        pairs = [pair for pair in topology.actions(ALLREDUCE)[1:] if m.label.admits(pair)]
        if m.action is Action.DEFAULT:  # These ran with CollNet off.
            pairs = [pair for pair in pairs if not pair.startswith("collnet")]
        if not pairs:
            continue
        pair = pairs[topology.times(ALLREDUCE, pairs, [m.size_bytes]).argmin()]
        if m.action is pair or pair not in forced:
            points[pair][m.size_bytes].append(m.time_us)
    return {pair: np.array([(s, np.median(t)) for s, t in points[pair].items()]).T for pair in sorted(points)}


def main(folder):
    for name, table in TABLES.items():
        topology, errors = CLUSTERS[name].topology, []
        print(name)
        for pair, (sizes, times) in points_by_pair(topology, folder / f"{table}.csv").items():
            latency, bandwidth = topology.expected(ALLREDUCE, pair)
            curve = fit(sizes, times, Curve(latency, bandwidth))
            print(f'    "{pair}": ({curve.latency_us / latency:.3g}, {curve.algbw / bandwidth:.3g}, {curve.knee:.3g}),')
            errors += np.abs(curve.times(sizes) / times - 1).tolist()
        print(f"    median error {np.median(errors):.1%} over {len(errors)} times")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

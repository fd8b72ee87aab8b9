"""Where a replay gets its times: a built-in cluster, or a user's measurements.

Called with a call and some sizes, each gives the times of such calls, or None if it has none. Its `notes` then say
where it had to extrapolate, and `survey` gives a shape's times over a range of sizes, for a report.
"""

import math
from collections.abc import Sequence

from nccl_tuner.errors import InvalidInputError
from nccl_tuner_offline.clusters.builtin import SIZES, Cluster
from nccl_tuner_offline.clusters.calibration import Calibration
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.measurements import Measurement, Shape, by_shape, medians
from nccl_tuner_offline.trace import Call
from nccl_tuner_offline.units import size


class _TimeSource:
    def __init__(self, description: str, ranks_per_node: int | None) -> None:
        self.description = description
        self.ranks_per_node = ranks_per_node
        self.notes: list[str] = []

    def _note_once(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


class Modelled(_TimeSource):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(f"a model of {cluster.description}", cluster.topology.ranks // cluster.topology.nodes)
        self._cluster = cluster

    def __call__(self, call: Call, sizes: Sequence[int]) -> Timings | None:
        whole = self._cluster.topology
        ranks = call.ranks or whole.ranks
        nodes = call.nodes or math.ceil(ranks * whole.nodes / whole.ranks)
        if nodes != whole.nodes or ranks != whole.ranks:
            self._note_once(f"times for {ranks} ranks on {nodes} nodes are extrapolated with NCCL's cost model")
        if ranks == 1:
            return None
        return self._cluster.resized(nodes, ranks).timings(call.collective, sizes)

    def survey(self, shape: Shape) -> Timings:
        return self._cluster.resized(shape.nodes, shape.ranks).timings(shape.collective, SIZES)


class Measured(_TimeSource):
    """It never lends one shape's times to another: NCCL's model can be right at three ranks and wrong at two."""

    def __init__(self, measurements: Sequence[Measurement], nodes: int | None, ranks: int | None) -> None:
        """`nodes` and `ranks` are the whole cluster's, for the calls that do not give their own."""
        super().__init__("measured times", ranks_per_node=None)
        self._by_shape = by_shape(measurements)
        self._nodes = nodes
        self._ranks = ranks
        self._calibrations: dict[Shape, Calibration] = {}

    def __call__(self, call: Call, sizes: Sequence[int]) -> Timings | None:
        shape = self._measured_shape(call)
        if shape is None:
            return None
        calibration = Calibration(shape, medians(self._by_shape[shape]), need_choice=False)
        self._calibrations[shape] = calibration

        spanned = calibration.spanned()
        for size_bytes in sizes:
            if not spanned or not spanned[0] <= size_bytes <= spanned[-1]:
                self._note_once(f"{shape} at {size(size_bytes)} is beyond the measured sizes, and extrapolated")
                break
        return calibration.timings(sizes)

    def survey(self, shape: Shape) -> Timings:
        calibration = self._calibrations[shape]
        return calibration.timings(calibration.spanned() or SIZES)

    def _measured_shape(self, call: Call) -> Shape | None:
        nodes = call.nodes if call.ranks else self._nodes
        ranks = call.ranks or self._ranks
        shapes = [shape for shape in self._by_shape if shape.matches(call.collective, nodes, ranks)]
        if len(shapes) > 1:
            listed = " and for ".join(map(str, shapes))
            raise InvalidInputError(f"the times are for {listed}: choose with --nodes and --ranks")
        return shapes[0] if shapes else None

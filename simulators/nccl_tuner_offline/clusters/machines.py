"""Where a replay gets its times: a built-in cluster, or a user's measurements."""

import math
from collections.abc import Sequence

from nccl_tuner.errors import InvalidInputError
from nccl_tuner_offline.clusters.builtin import SIZES, Cluster
from nccl_tuner_offline.clusters.calibration import Calibration
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.measurements import Measurement, Shape, by_shape, medians
from nccl_tuner_offline.trace import Call
from nccl_tuner_offline.units import size


class Modelled:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self.description = cluster, f"a model of {cluster.description}"
        self.ranks_per_node: int | None = cluster.topology.ranks // cluster.topology.nodes
        self.notes: dict[str, None] = {}

    def __call__(self, call: Call, sizes: Sequence[int]) -> Timings | None:
        own = self._cluster.topology
        ranks = call.ranks or own.ranks
        nodes = call.nodes or math.ceil(ranks * own.nodes / own.ranks)
        if (nodes, ranks) != (own.nodes, own.ranks):
            self.notes[f"times for {ranks} ranks on {nodes} nodes are extrapolated with NCCL's cost model"] = None
        return self._cluster.resized(nodes, ranks).timings(call.collective, sizes) if ranks > 1 else None

    def survey(self, shape: Shape) -> Timings:
        return self._cluster.resized(shape.nodes, shape.ranks).timings(shape.collective, SIZES)


class Measured:
    """It never lends one shape's times to another: NCCL's model can be right at three ranks and wrong at two."""

    def __init__(self, measurements: Sequence[Measurement], nodes: int | None, ranks: int | None) -> None:
        self.description, self._groups = "measured times", by_shape(measurements)
        self._whole = nodes, ranks
        self._fitted: dict[Shape, Calibration] = {}
        self.ranks_per_node: int | None = None
        self.notes: dict[str, None] = {}

    def __call__(self, call: Call, sizes: Sequence[int]) -> Timings | None:
        nodes, ranks = (call.nodes, call.ranks) if call.ranks else self._whole
        shapes = [s for s in self._groups if s.matches(call.collective, nodes, ranks)]
        if len(shapes) > 1:
            raise InvalidInputError(
                f"the times are for {' and for '.join(map(str, shapes))}: choose with --nodes and --ranks"
            )
        for shape in shapes:
            fitted = self._fitted[shape] = Calibration(shape, medians(self._groups[shape]), need_choice=False)
            known = fitted.spanned()
            if outside := [s for s in sizes if not known or not known[0] <= s <= known[-1]]:
                self.notes[f"{shape} at {size(outside[0])} is beyond the measured sizes, and extrapolated"] = None
            return fitted.timings(sizes)
        return None

    def survey(self, shape: Shape) -> Timings:
        return self._fitted[shape].timings(self._fitted[shape].spanned() or SIZES)

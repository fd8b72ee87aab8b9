"""Merges the ranks' reports: which communicators can be tuned, with which actions, and what was measured."""

import hashlib
import logging
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from nccl_tuner.context import locate, moved
from nccl_tuner.plugin.live import Cell, Communicator, Sample
from nccl_tuner.torch.epoch import Report
from nccl_tuner.vocabulary import TUNED, Action, Algorithm, Collective

logger = logging.getLogger("nccl-tuner")


class Shape(NamedTuple):
    nodes: int
    ranks: int
    layout: str
    """The distances between the members' global ranks. Equal sizes of group can use different links."""


class Pace(NamedTuple):
    calls: int
    per_step: float


@dataclass
class Family:
    """The communicators of one shape, such as all tensor-parallel groups.

    They share one table. The slowest sets the step's time, so exploring in all at once costs no more than in one.
    """

    paces: dict[int, Pace] = field(default_factory=dict)
    """By id, for those that are in use and have been watched since the last meeting."""
    offered: dict[Cell, frozenset[Action]] = field(default_factory=dict)
    connected: frozenset[Algorithm] = frozenset(Algorithm)
    samples: dict[Cell, list[Sample]] = field(default_factory=dict)

    def add(self, member: Communicator) -> None:
        self.connected &= member.connected
        for cell, pairs in member.offered.items():
            if member.fp8 and member.ranks > 8 and cell[0] is not Collective.ALLGATHER:
                # A ring rounds at every hop, which NCCL avoids for fp8. The tuner is not told the type.
                pairs = frozenset(pair for pair in pairs if pair.algorithm is not Algorithm.RING)
            if cell[0] in TUNED:
                self.offered[cell] = self.offered.get(cell, pairs) & pairs


def typical_time(samples: Sequence[Sample], size_bytes: int) -> float:
    """The median time, with each sample moved to this size from its own."""
    return statistics.median(moved(s.time_us, size_bytes / s.size_bytes) for s in samples)


class Surveyor:
    def __init__(self) -> None:
        self._before: dict[int, tuple[int, int]] = {}
        self._unfit: set[int] = set()
        self.strays: dict[int, int] = {}
        """The highest call count of each communicator that the last survey found to be unfit."""

    def survey(self, reports: Sequence[Report]) -> dict[Shape, Family]:
        members: dict[int, list[tuple[int, Communicator]]] = defaultdict(list)
        for rank, report in enumerate(reports):
            for communicator in report.communicators:
                members[communicator.id].append((rank, communicator))
        samples, step = _shortest(reports), reports[0].step
        before, self._before, self.strays = self._before, {}, {}

        families: dict[Shape, Family] = defaultdict(Family)
        for id_, found in members.items():
            ranks, views = zip(*sorted(found, key=lambda member: member[1].rank), strict=True)
            if not self._fit(views):
                continue
            family, calls = families[Shape(views[0].nodes, len(views), _layout(ranks))], views[0].calls
            for view in views:
                family.add(view)
            for sample in samples[id_]:
                if (cell := (sample.collective, locate(sample.size_bytes)[0])) in family.offered:
                    family.samples.setdefault(cell, []).append(sample)
            self._before[id_] = step, calls
            then, calls_then = before.get(id_, (step, calls))
            if calls > calls_then:
                family.paces[id_] = Pace(calls, (calls - calls_then) / (step - then))
        return dict(families)

    def _fit(self, views: Sequence[Communicator]) -> bool:
        first = views[0]
        if [view.rank for view in views] != list(range(first.ranks)) or not any(view.offered for view in views):
            return False
        if first.id not in self._unfit and (flaw := next(_flaws(views), None)):
            self._unfit.add(first.id)
            self.strays[first.id] = max(view.calls for view in views)
            logger.info("not tuning communicator %x of %d ranks: %s", first.id, first.ranks, flaw)
        return first.id not in self._unfit


def _flaws(views: Sequence[Communicator]) -> Iterator[str]:
    if any(view.captured for view in views):
        yield "it is captured in a CUDA graph"
    if len({(view.calls, view.rhythm) for view in views}) > 1:
        yield "its ranks have made different numbers of calls at step()"


def _shortest(reports: Sequence[Report]) -> dict[int, list[Sample]]:
    """By communicator, the runs that every rank timed. The last rank to arrive is the one that waited for nobody."""
    runs: dict[tuple[int, int, Collective, int], list[Sample]] = defaultdict(list)
    for report in reports:
        known = {communicator.serial: communicator for communicator in report.communicators}
        for sample in report.samples:
            if communicator := known.get(sample.serial):
                runs[communicator.id, communicator.ranks, sample.collective, sample.sequence].append(sample)
    shortest = defaultdict(list)
    for (id_, ranks, *_), views in runs.items():
        if len(views) == ranks and len({(view.size_bytes, view.action) for view in views}) == 1:
            shortest[id_].append(min(views, key=lambda view: view.time_us))
    return shortest


def _layout(ranks: Sequence[int]) -> str:
    strides = [after - before for before, after in pairwise(ranks)]
    if len(set(strides)) == 1:
        return f"stride {strides[0]}"
    return f"mixed {hashlib.blake2b(repr(strides).encode(), digest_size=4).hexdigest()}"

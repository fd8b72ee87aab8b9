"""Runs a trace on a cluster as the hook would: a table for each epoch, fetched an epoch before it is used."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nccl_tuner.context import Choice, Context, locate
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning import policies
from nccl_tuner.learning.arrays import Array
from nccl_tuner.learning.observations import Observation
from nccl_tuner.learning.policies import Policy, PolicySettings
from nccl_tuner.vocabulary import ACTIONS, TUNED, Action
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.measurements import Shape
from nccl_tuner_offline.trace import Call, Trace

Machine = Callable[[Call, Sequence[int]], Timings | None]
"""The times for calls like this one at these sizes, or None if the cluster has none."""


class Cell(NamedTuple):
    """An epoch's calls of one shape in one bucket. Times are by the action's place in the mask."""

    key: tuple[Shape, int]
    context: Context
    each_us: list[float]
    total_us: list[float]


@dataclass(frozen=True)
class Outcome:
    """True microseconds of communication per step, for each epoch."""

    step_us: Array
    default_us: Array
    best_us: Array


class Replay:
    def __init__(self, trace: Trace, machine: Machine, calls_per_step: int, epoch_steps: int) -> None:
        self.trace, self.epoch_steps, self._epoch_calls = trace, epoch_steps, calls_per_step * epoch_steps
        self.timings: dict[Shape, Timings] = {}
        self.left_out = Counter[str]()
        self._times = np.zeros((len(trace.kinds), len(ACTIONS)))
        self._keys: dict[tuple[Shape, int], int] = {}
        self._cell_of = np.full(len(trace.kinds), -1)

        counts, alike = np.bincount(trace.order), defaultdict(list)
        for number, call in enumerate(trace.kinds):
            alike[call._replace(size_bytes=0)].append(number)
        for call, numbers in alike.items():
            if (timings := machine(call, [trace.kinds[number].size_bytes for number in numbers])) is None:
                self.left_out[f"{call.collective} on {call.ranks or 'all'} ranks"] += int(counts[numbers].sum())
                continue
            self.timings[shape := Shape(timings.collective, timings.nodes, timings.ranks)] = timings
            self._times[numbers, : len(timings.actions)] = timings.times_us
            self._cell_of[numbers] = [
                self._keys.setdefault((shape, locate(s)[0]), len(self._keys)) for s in timings.sizes
            ]
        if not self.timings:
            raise InvalidInputError(f"the cluster has no times for {', '.join(self.left_out)}")
        self._cells = lru_cache(maxsize=4096)(self._cells_from)

    def run(
        self, settings: PolicySettings, epochs: int, noise: float, seed: int, on_epoch: Callable[[], object]
    ) -> Outcome:
        rng = np.random.default_rng(seed)
        tuners: dict[tuple[int, int], Policy] = defaultdict(lambda: policies.create(settings))
        table: dict[tuple[Shape, int], Choice] = {}
        fetched: dict[tuple[Shape, int], Choice] = {}
        totals = np.zeros((3, epochs))
        for epoch in range(epochs):
            cells = self._cells(epoch * self._epoch_calls % len(self.trace.order))
            for key, context, each_us, total_us in cells:
                choice, policy = table.get(key), tuners[key[0][1:]]
                column = context.mask.index(choice.action) if choice else 0
                totals[:, epoch] += total_us[column], total_us[0], min(total_us)
                if choice:
                    time_us = each_us[column] * rng.lognormal(0, noise)
                    policy.learn([Observation(choice._replace(context=context), time_us)])
            table, fetched = (
                fetched,
                {
                    cell.key: tuners[cell.key[0][1:]].decide([cell.context], rng)[0]
                    for cell in cells
                    if len(cell.context.mask) > 1
                },
            )
            on_epoch()
        if not totals.any():
            raise InvalidInputError("the cluster has no times for any call in these steps: raise --steps")
        return Outcome(*totals / self.epoch_steps)

    def _cells_from(self, start: int) -> list[Cell]:
        """The trace is a loop, so that a short one can be run for long."""
        order, keys = self.trace.order, list(self._keys)
        laps, rest = divmod(self._epoch_calls, len(order))
        calls = order.take(np.arange(start, start + (len(order) if laps else rest)), mode="wrap")
        repeats = laps + (np.arange(len(calls)) < rest)
        cell_of, cells = self._cell_of[calls], []
        for number in np.unique(cell_of[cell_of >= 0]).tolist():
            here, shape = cell_of == number, keys[number][0]
            mask = self.timings[shape].actions if shape.collective in TUNED else (Action.DEFAULT,)
            times, typical = self._times[calls[here], : len(mask)], self.trace.kinds[calls[here][0]]
            context = Context(shape.collective, typical.size_bytes, mask)
            cells.append(Cell(keys[number], context, times[0].tolist(), (repeats[here] @ times).tolist()))
        return cells

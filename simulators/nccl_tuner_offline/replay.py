"""Runs a trace on a cluster as a job on plans: each epoch's plans are fetched an epoch before they are used."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nccl_tuner.context import Context, octave_of
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning import policies
from nccl_tuner.learning.arrays import Array
from nccl_tuner.learning.policies import PolicySettings
from nccl_tuner.vocabulary import ACTIONS, Action
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.measurements import Shape
from nccl_tuner_offline.simulation.disturbances import Noise
from nccl_tuner_offline.simulation.planned_job import measure_probes, probes_cost_us, true_probe_times
from nccl_tuner_offline.simulation.tuners import LocalTuner, Planner, ProbeTimes, ReportProbes
from nccl_tuner_offline.trace import Call, Trace

Machine = Callable[[Call, Sequence[int]], Timings | None]
"""The times for calls like this one at these sizes, or None if the cluster has none."""

_EPOCHS_CACHED = 4096
_NO_BUCKET = -1


class Group(NamedTuple):
    """The ranks that a collective runs on. Each shape of group is a workload, with a policy of its own."""

    nodes: int
    ranks: int


class Bucket(NamedTuple):
    """The calls that share a plan."""

    shape: Shape
    octave: int


class Traffic(NamedTuple):
    """An epoch's calls in one bucket."""

    bucket: Bucket
    context: Context
    """The request for them, at their commonest size."""
    one_call_us: dict[Action, float]
    """At that size."""
    all_calls_us: dict[Action, float]


class GroupProbes(NamedTuple):
    true_times: list[ProbeTimes]
    report: ReportProbes


@dataclass
class EpochPlans:
    runs: dict[Bucket, Action] = field(default_factory=dict)
    probes: list[GroupProbes] = field(default_factory=list)


@dataclass(frozen=True)
class StepTimes:
    """True microseconds of communication per step, for each epoch."""

    step_us: Array
    """Probes included."""
    probing_us: Array
    default_us: Array
    best_us: Array


class Replay:
    def __init__(self, trace: Trace, machine: Machine, calls_per_step: int, epoch_steps: int) -> None:
        self.trace = trace
        self.epoch_steps = epoch_steps
        self.timings: dict[Shape, Timings] = {}
        self.left_out = Counter[str]()
        self._epoch_calls = calls_per_step * epoch_steps
        self._bucket_numbers: dict[Bucket, int] = {}
        # By the kind of call: its bucket's number, and its time under each action in its mask.
        self._bucket_of = np.full(len(trace.kinds), _NO_BUCKET)
        self._times_us = np.zeros((len(trace.kinds), len(ACTIONS)))

        self._look_up_times(machine)
        if not self.timings:
            raise InvalidInputError(f"the cluster has no times for {', '.join(self.left_out)}")
        self._cached_traffic = lru_cache(_EPOCHS_CACHED)(self._traffic_from)

    def run(
        self, settings: PolicySettings, epochs: int, noise: float, seed: int, on_epoch: Callable[[], object]
    ) -> StepTimes:
        rng = np.random.default_rng([seed, 0])
        disturbances = [Noise(noise)]
        planners: dict[Group, Planner] = defaultdict(lambda: LocalTuner(policies.create(settings), seed))
        running_us = np.zeros(epochs)
        probing_us = np.zeros(epochs)
        default_us = np.zeros(epochs)
        best_us = np.zeros(epochs)

        in_force = EpochPlans()
        fetched = EpochPlans()
        for epoch in range(epochs):
            epoch_traffic = self._cached_traffic(epoch * self._epoch_calls % len(self.trace.order))
            for traffic in epoch_traffic:
                action = in_force.runs.get(traffic.bucket, Action.DEFAULT)
                running_us[epoch] += traffic.all_calls_us[action]
                default_us[epoch] += traffic.all_calls_us[Action.DEFAULT]
                best_us[epoch] += min(traffic.all_calls_us.values())
            for probes in in_force.probes:
                probing_us[epoch] += probes_cost_us(probes.true_times)
                probes.report(measure_probes(probes.true_times, disturbances, rng))
            in_force = fetched
            fetched = _fetch(planners, epoch_traffic)
            on_epoch()

        if not default_us.any():
            raise InvalidInputError("the cluster has no times for any call in these steps: raise --steps")
        return StepTimes(
            step_us=(running_us + probing_us) / self.epoch_steps,
            probing_us=probing_us / self.epoch_steps,
            default_us=default_us / self.epoch_steps,
            best_us=best_us / self.epoch_steps,
        )

    def _look_up_times(self, machine: Machine) -> None:
        """The machine is asked once for all the kinds of call that differ only in size."""
        counts = np.bincount(self.trace.order, minlength=len(self.trace.kinds))
        alike: dict[Call, list[int]] = defaultdict(list)
        for kind, call in enumerate(self.trace.kinds):
            alike[call._replace(size_bytes=0)].append(kind)

        for call, kinds in alike.items():
            timings = machine(call, [self.trace.kinds[kind].size_bytes for kind in kinds])
            if timings is None:
                self.left_out[f"{call.collective} on {call.ranks or 'all'} ranks"] += int(counts[kinds].sum())
                continue
            self.timings[timings.shape] = timings
            self._times_us[kinds, : len(timings.actions)] = timings.times_us
            for kind, size_bytes in zip(kinds, timings.sizes, strict=True):
                bucket = Bucket(timings.shape, octave_of(size_bytes))
                self._bucket_of[kind] = self._bucket_numbers.setdefault(bucket, len(self._bucket_numbers))

    def _traffic_from(self, start: int) -> list[Traffic]:
        """That of the epoch which begins at this place in the trace."""
        kinds, counts = self._count_calls(start)
        epoch_traffic = []
        for bucket, number in self._bucket_numbers.items():
            here = self._bucket_of[kinds] == number
            if here.any():
                epoch_traffic.append(self._traffic(bucket, kinds[here], counts[here]))
        return epoch_traffic

    def _count_calls(self, start: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """An epoch's kinds of call, and how many of each. The trace is a loop, so that a short one can run for long."""
        order = self.trace.order
        laps, rest = divmod(self._epoch_calls, len(order))
        last_lap = order.take(np.arange(start, start + rest), mode="wrap")
        counts = np.bincount(last_lap, minlength=len(self.trace.kinds))
        if laps:
            counts += laps * np.bincount(order, minlength=len(self.trace.kinds))
        kinds = np.flatnonzero(counts)
        return kinds, counts[kinds]

    def _traffic(self, bucket: Bucket, kinds: NDArray[np.intp], counts: NDArray[np.intp]) -> Traffic:
        mask = self.timings[bucket.shape].actions
        commonest = int(kinds[counts.argmax()])
        one_call_us = self._times_us[commonest, : len(mask)]
        all_calls_us = counts @ self._times_us[kinds, : len(mask)]
        return Traffic(
            bucket=bucket,
            context=Context(bucket.shape.collective, self.trace.kinds[commonest].size_bytes, mask, int(counts.sum())),
            one_call_us=dict(zip(mask, one_call_us.tolist(), strict=True)),
            all_calls_us=dict(zip(mask, all_calls_us.tolist(), strict=True)),
        )


def _fetch(planners: Mapping[Group, Planner], epoch_traffic: Sequence[Traffic]) -> EpochPlans:
    """Plans for another epoch like this one. Each group asks for all of its sizes in one call."""
    by_group: dict[Group, list[Traffic]] = defaultdict(list)
    for traffic in epoch_traffic:
        shape = traffic.bucket.shape
        if len(traffic.context.mask) > 1:
            by_group[Group(shape.nodes, shape.ranks)].append(traffic)

    fetched = EpochPlans()
    for group, group_traffic in by_group.items():
        plans, report = planners[group].plan([traffic.context for traffic in group_traffic])
        true_times = []
        for traffic, plan in zip(group_traffic, plans, strict=True):
            fetched.runs[traffic.bucket] = plan.run
            true_times += true_probe_times(plan, traffic.one_call_us)
        fetched.probes.append(GroupProbes(true_times, report))
    return fetched

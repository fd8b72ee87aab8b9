"""A simulated job on plans: its own collectives run each plan's `run`, and its probes are timed on the side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nccl_tuner.context import Context
from nccl_tuner.learning.arrays import Array
from nccl_tuner.learning.observations import PROBE_CALLS
from nccl_tuner.vocabulary import Action
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.simulation.disturbances import Disturbance, measured_times, true_timings
from nccl_tuner_offline.simulation.tuners import Planner, ProbeTimes, SizePlan


@dataclass(frozen=True)
class PlannedJob:
    """Each epoch asks for one plan for each size."""

    cluster: Timings
    calls: Mapping[int, int]
    """In each epoch, by size."""
    epochs: int = 200
    disturbances: Sequence[Disturbance] = ()

    def contexts(self) -> list[Context]:
        cluster = self.cluster
        return [Context(cluster.collective, size, cluster.actions, calls) for size, calls in self.calls.items()]


@dataclass(frozen=True)
class PlannedRun:
    """True times, without noise. Each array has a total for each epoch."""

    spent_us: Array
    """On the job's own collectives and on probes."""
    probing_us: Array
    default_us: Array
    best_us: Array
    probes: int
    final: Timings
    """The cluster as it was in the last epoch."""

    @property
    def time_lost(self) -> float:
        """All that was spent ÷ the time under the best actions − 1."""
        return float(self.spent_us.sum() / self.best_us.sum() - 1)


def run_on_plans(
    job: PlannedJob, planner: Planner, seed: int, on_epoch: Callable[[], object] = lambda: None
) -> PlannedRun:
    rng = np.random.default_rng([seed, 0])
    steady = job.cluster.at(list(job.calls))
    calls = np.array(list(job.calls.values()))
    contexts = job.contexts()
    running_us = np.empty(job.epochs)
    probing_us = np.empty(job.epochs)
    default_us = np.empty(job.epochs)
    best_us = np.empty(job.epochs)
    probe_count = 0

    for epoch in range(job.epochs):
        now = true_timings(steady, job.disturbances, epoch)
        plans, report = planner.plan(contexts)
        running_us[epoch] = calls @ now.under([plan.run for plan in plans])
        default_us[epoch] = calls @ now.default_us
        best_us[epoch] = calls @ now.best_us

        probes = []
        for plan, row in zip(plans, now.times_us.tolist(), strict=True):
            probes += true_probe_times(plan, dict(zip(now.actions, row, strict=True)))
        probing_us[epoch] = probes_cost_us(probes)
        probe_count += len(probes)
        report(measure_probes(probes, job.disturbances, rng))
        on_epoch()

    final = true_timings(steady, job.disturbances, job.epochs - 1)
    return PlannedRun(running_us + probing_us, probing_us, default_us, best_us, probe_count, final)


def true_probe_times(plan: SizePlan, times_us: Mapping[Action, float]) -> list[ProbeTimes]:
    return [ProbeTimes(times_us[action], times_us[Action.DEFAULT]) for action in plan.probes]


def probes_cost_us(probes: Sequence[ProbeTimes]) -> float:
    return PROBE_CALLS * sum(probe.time_us + probe.default_us for probe in probes)


def measure_probes(
    probes: Sequence[ProbeTimes], disturbances: Sequence[Disturbance], rng: np.random.Generator
) -> list[ProbeTimes]:
    """What a job reports for probes with these true times: for each side, the median of its calls."""
    if not probes:
        return []
    each_call_us = np.repeat(probes, PROBE_CALLS)
    measured_us = measured_times(each_call_us, disturbances, rng).reshape(len(probes), -1, PROBE_CALLS)
    return [ProbeTimes(*sides) for sides in np.median(measured_us, axis=-1).tolist()]
